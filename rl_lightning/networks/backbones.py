"""Pretrained image models as layers: images in [0, 1] to feature maps."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.errors import ConfigError, first_line
from rl_lightning.networks.pretrained import Source, make_model, own_settings

ARGUMENT = "pretrained"
_CLASSES = {"resnet": "ResNetModel", "convnext": "ConvNextModel", "convnextv2": "ConvNextV2Model"}
_CLASSES |= {"dinov2": "Dinov2Model", "dinov2_with_registers": "Dinov2WithRegistersModel"}
_CLASSES |= {"dinov3_vit": "DINOv3ViTModel"}
# These take only the size that they were trained at, unless they are asked to stretch their positions.
_FIXED_IN_SIZE = {"vit": "ViTModel", "clip_vision_model": "CLIPVisionModel", "siglip_vision_model": "SiglipVisionModel"}
_CLASSES |= _FIXED_IN_SIZE
_OFFERED: ContextVar["Backbone | None"] = ContextVar("offered_backbone", default=None)


class FrozenBatchNorm(nn.Module):
    """Pretrained statistics that stay as they are. Moving ones would not match averaged weights, or other ranks'."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.running_mean, self.running_var = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))

    def forward(self, inputs: Tensor) -> Tensor:
        return F.batch_norm(inputs, self.running_mean, self.running_var, self.weight, self.bias)


class Backbone(nn.Module):
    """Images [batch, depth, height, width] in [0, 1] to maps [batch, channels, rows, columns].

    It computes alike in training and in acting. It is made with random weights, which `load` replaces.
    Planes that do not come in threes are each taken as a grey image, and all their maps are joined.

    Attributes:
        is_frozen: Nothing trains it, so every network and every target copy holds this same one.
    """

    is_frozen = False

    def scale_by(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = (nn.Buffer(torch.tensor(each).view(-1, 1, 1), persistent=False) for each in (mean, std))

    def load(self, source: Source) -> None:
        raise NotImplementedError

    def encode(self, scaled: Tensor) -> Tensor:
        """As `forward`, for RGB images in the model's own scale."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        colours = 1 if images.shape[1] % 3 else 3
        planes = images.unflatten(1, (-1, colours))
        maps = self.encode((planes.flatten(0, 1).expand(-1, 3, -1, -1) - self.mean) / self.std)
        return maps.unflatten(0, planes.shape[:2]).flatten(1, 2)

    def map_shape(self, image_shape: Sequence[int]) -> tuple[int, ...]:
        try:
            with torch.no_grad():
                return tuple(self(self.mean.new_zeros(1, *image_shape)).shape[1:])
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"The pretrained model fails on images of {list(image_shape)}: {first_line(error)}. "
                "Give a larger image_size."
            ) from error


class TransformersBackbone(Backbone):
    """A convolutional network's last map, or a vision transformer's patches, at the image's own size.

    Args:
        description: What `describe` gave.
        channels: The widths of a ResNet's first stages, to keep just those and their finer map.
    """

    def __init__(self, description: Mapping[str, Any], channels: Sequence[int] | None = None) -> None:
        super().__init__()
        self._config = config = dict(description["config"])
        if channels and config.get("model_type") == "resnet":
            if list(channels) != (widths := config["hidden_sizes"])[: len(channels)]:
                raise ConfigError(f"The pretrained ResNet has the channels {widths}. Give the first of those, or none.")
            config |= {"hidden_sizes": list(channels), "depths": config["depths"][: len(channels)]}
        self.model = _with_frozen_statistics(make_model(self._config, _CLASSES, ARGUMENT))
        self.scale_by(description["mean"], description["std"])
        self._options = {"interpolate_pos_encoding": True} if self._config["model_type"] in _FIXED_IN_SIZE else {}
        sizes: Any = self.model.config
        self._patch = 0 if hasattr(sizes, "depths") else sizes.patch_size

    @staticmethod
    def describe(source: Source, config: dict[str, Any]) -> dict[str, Any]:
        """All but the weights, as primitives."""
        if config["model_type"] in ("clip", "siglip"):
            config = config["vision_config"] | {"model_type": f"{config['model_type']}_vision_model"}
        config, settings = own_settings(config, _CLASSES, ARGUMENT), source.settings("preprocessor_config.json")
        full = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
        with source.reading():
            mean, std = (
                (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)
            )
            mean, std = ((torch.tensor(each, dtype=torch.float64).expand(3) / full).tolist() for each in (mean, std))
        return {"config": config, "mean": mean, "std": std}

    def load(self, source: Source) -> None:
        with source.reading():
            weights = make_model(self._config, _CLASSES, ARGUMENT, source.weights()).state_dict()
        self.model.load_state_dict({name: weights[name] for name in self.model.state_dict()})

    def encode(self, scaled: Tensor) -> Tensor:
        if not self._patch:
            return self.model(scaled).last_hidden_state
        rows, columns = (max(1, round(side / self._patch)) for side in scaled.shape[2:])
        if (size := (rows * self._patch, columns * self._patch)) != scaled.shape[2:]:
            scaled = F.interpolate(scaled, size, mode="bilinear")
        # Any class token and registers come first.
        patches = self.model(scaled, **self._options).last_hidden_state[:, -rows * columns :]
        return patches.mT.unflatten(2, (rows, columns))


def _with_frozen_statistics(model: nn.Module) -> nn.Module:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            model.set_submodule(name, FrozenBatchNorm(layer.num_features))
    return model


@contextmanager
def offering(backbone: Backbone | None) -> Iterator[None]:
    """Every image encoder that is made within the block is built on it, so no algorithm has to pass it down."""
    token = _OFFERED.set(backbone)
    try:
        yield
    finally:
        _OFFERED.reset(token)


def offered_backbone() -> Backbone | None:
    """The offered one if it is frozen, and otherwise a copy."""
    offered = _OFFERED.get()
    return offered if offered is None or offered.is_frozen else copy.deepcopy(offered)


def backbones_in(module: nn.Module) -> list[Backbone]:
    return [each for each in module.modules() if isinstance(each, Backbone)]
