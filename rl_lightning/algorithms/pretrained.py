"""An algorithm's `pretrained` image model: what it is made from, its first weights, and its learning rate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from rl_lightning import ALGORITHMS, checks
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.networks.backbones import ARGUMENT, Backbone, TransformersBackbone, backbones_in, offering
from rl_lightning.networks.encoders import PretrainedInput, Tensors
from rl_lightning.networks.pretrained import WEIGHT_FILES, Source
from rl_lightning.networks.resnet import RESNET18, PretrainedResNet
from rl_lightning.runtime.checkpoint import KEY
from rl_lightning.runtime.config import class_path

# At the full rate, a model's features are lost before the rest has learned to use them.
_USUAL_LR_SCALE = 0.1


class PretrainedImages:
    """A model of the `transformers` library, or else ResNet-18 weights under timm's and torchvision's names.

    Args:
        name: A hub id, a folder or a file.
        lr_scale: Its share of the learning rate, if one was chosen. 0 freezes it.
        is_tuned: Whether it learns unless one was.

    Attributes:
        description: What rebuilds it with no source. A checkpoint holds that, and the weights among all the others.
    """

    def __init__(self, name: str, lr_scale: float | None, is_tuned: bool) -> None:
        self._source, self._is_tuned = Source(name, ARGUMENT), is_tuned
        self._chosen_scale = None if lr_scale is None else checks.fraction("pretrained_lr_scale", lr_scale)
        self.description: dict[str, Any] = {}

    @property
    def _lr_scale(self) -> float:
        """Saved runs with plain ResNet weights learned at the full rate, and must resume so."""
        usual = (_USUAL_LR_SCALE if "config" in self.description else 1.0) if self._is_tuned else 0.0
        return usual if self._chosen_scale is None else self._chosen_scale

    def recall(self, checkpoint: Mapping[str, Any]) -> None:
        # An earlier checkpoint has no description, and ResNet-18 weights need none.
        saved = checkpoint[KEY].get(ARGUMENT) or {"name": checkpoint["hyper_parameters"].get(ARGUMENT)}
        if saved["name"] == self._source.name:
            self.description = saved

    def _describe(self) -> dict[str, Any]:
        source = self._source
        is_plain = source.path.suffix in WEIGHT_FILES or source.name.startswith("timm/")
        config = {} if is_plain else source.settings("config.json", is_needed=False)
        return {"name": source.name} | (TransformersBackbone.describe(source, config) if "model_type" in config else {})

    @contextmanager
    def building(self, model: Any, spaces: Spaces) -> Iterator[None]:
        """The block makes the model's networks. A ResNet keeps as many stages as there are `channels`."""
        if not any(entry.is_picture for each in spaces.learned for entry in each.observation.entries):
            raise ConfigError("pretrained is for images, and the observation has none. Leave it out.")
        self.description = self.description or self._describe()
        channels = checks.widths("channels", model.arguments.get("channels") or ())
        backbone: Backbone
        if "config" in self.description:
            backbone = TransformersBackbone(self.description, channels)
        else:
            backbone = PretrainedResNet(channels or RESNET18)
        backbone.is_frozen = not self._lr_scale
        with offering(backbone.requires_grad_(not backbone.is_frozen)):
            yield
        if not backbones_in(model):
            raise ConfigError(
                f"pretrained would do nothing, since this {type(model).__name__} reads images in its own way, or with "
                "an mlp or your own encoder. Leave it out."
            )

    def idle_arguments(self) -> dict[str, str]:
        is_resnet = self.description.get("config", {}).get("model_type", "resnet") == "resnet"
        names = ["encoder", "conv_size"] + ["channels"] * (not is_resnet)
        return dict.fromkeys(names, "with a pretrained model, which has its own layers")

    def load(self, model: nn.Module) -> None:
        """Into every network and target copy."""
        first, *others = backbones_in(model)
        first.load(self._source)
        for other in others:
            other.load_state_dict(first.state_dict())

    def precompute(self, model: Any) -> Callable[[Tensors], Tensors] | None:
        """What runs a frozen model once on a batch's pictures, for all the networks and epochs that will read them.

        A subclass's loss may read or change the pictures themselves, so it keeps them.
        """
        inputs = [each for each in model.modules() if isinstance(each, PretrainedInput)]
        # A target's copy would not shift its images.
        readers = {each.entry.name: each for each in inputs if each.training}
        if self._lr_scale or not readers or class_path(type(model)) not in ALGORITHMS.values():
            return None
        if (team := model.policy.spaces.team) and not team.is_alike:
            # A game's sides have columns of one name and unlike content.
            return None
        return lambda batch: batch | {name: reader.precomputed(batch[name]) for name, reader in readers.items()}

    def lower_rates(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Move its weights into parameter groups of their own, whose rates a schedule then scales as any other."""
        own = {weight for backbone in backbones_in(model) for weight in backbone.parameters()}
        for optimizer in optimizers if self._lr_scale not in (0, 1) else ():
            for group in list(optimizer.param_groups):
                lower = {"lr": group["lr"] * self._lr_scale, "lr_scale": self._lr_scale}
                moved, kept = ([each for each in group["params"] if (each in own) is side] for side in (True, False))
                if moved and kept:
                    group["params"] = kept
                    optimizer.add_param_group(group | lower | {"params": moved})
                elif moved:
                    group |= lower
