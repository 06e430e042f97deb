"""Observation columns of any space to one feature vector."""

import base64
import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rl_lightning import checks
from rl_lightning.envs.observations import Entry, has_channels_last
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.naming import call_checked, describe_factory, resolve_factory
from rl_lightning.networks.layers import MLP, orthogonal
from rl_lightning.networks.vision import ConvEncoder, ImpalaEncoder
from rl_lightning.tracing import traceable

Tensors = dict[str, Tensor]
# A built-in name, an import path, `{class_path, init_args}`, a module, or a callable that makes one.
EncoderSpec = str | dict[str, Any] | Callable[..., Any]

ENCODERS = ("auto", "mlp", "conv", "impala")
# The most input values that are worth holding as floats at once: about 150 stacks of Atari frames.
PIECE = 2**22
# Up to so many pieces, a second forward pass costs more than their memory does.
WORTH_RECOMPUTING = 4


@traceable
class EntryInput(nn.Module):
    """One entry as floats: images as [..., channels, height, width] in [0, 1], the rest as [..., size].

    Categorical entries become one-hot, and stacked frames become more channels or a longer vector.

    Args:
        interleaved: Lay an image's channels side by side in memory, which a CPU convolves 1.6 times as fast.
    """

    offsets: Tensor
    like: Tensor

    def __init__(self, entry: Entry, frame_stack: int, flat: bool, interleaved: bool = False) -> None:
        super().__init__()
        self.entry, self._interleaved = entry, interleaved
        self.is_image = entry.is_image and not flat
        stored = (frame_stack, *entry.shape) if frame_stack > 1 else entry.shape
        self.axes = len(stored)
        self.register_buffer("offsets", torch.tensor((0, *entry.sizes[:-1])).cumsum(0), persistent=False)
        self.register_buffer("like", torch.zeros(()), persistent=False)
        self.example = torch.zeros(1, *stored, dtype=torch.int64 if entry.sizes else torch.uint8)
        self.shape = tuple(self.forward(self.example).shape[1:])

    def forward(self, value: Tensor) -> Tensor:
        entry, leading = self.entry, value.shape[: value.ndim - self.axes]
        if entry.sizes:
            index = value.reshape(*leading, -1, len(entry.sizes)) + self.offsets
            return self.like.new_zeros(*index.shape[:-1], sum(entry.sizes)).scatter(-1, index, 1).flatten(-2)
        if self.is_image:
            if len(entry.shape) > 2 and has_channels_last(entry.shape):
                value = value.movedim(-1, -3)
            value = value.reshape(*leading, -1, *value.shape[-2:])
            if self._interleaved and value.is_cpu:
                value = value.movedim(-3, -1).contiguous().movedim(-1, -3)
        elif self.axes != 1:
            value = value.reshape(*leading, -1)
        if entry.kind == "pixels":
            return value.to(self.like.dtype, copy=True).div_(255)
        if entry.kind == "depth":
            return value.to(self.like.dtype) / entry.per_metre
        return value.to(self.like.dtype)


@traceable
class ObservationEncoder(nn.Module):
    """Observation columns [..., *entry shape] to features [..., size].

    Each image gets a convolutional network. If there are other entries, they and the images' features pass
    through an MLP together.

    Args:
        spaces: What is observed.
        encoder: `auto` or `conv` as above, `impala` for residual image networks, `mlp` to flatten images too,
            or a user's own module. That gets a batch of floats (a dict of them by key, if the space has several
            entries) and returns [batch, features]. A factory is passed `observation_shape` if it takes it.
        hidden_sizes: Widths of the MLP.
        activation: The MLP's activation.
        channels: Widths of the convolutions. By default, those of the image network's paper.
        image_features: Size of each image's features. By default, that of the image network's paper.

    Attributes:
        recomputes: A large batch is encoded piece by piece with gradients too, and each piece again
            for the backward pass. That suits a batch whose size nobody chose.
    """

    recomputes = False

    def __init__(
        self,
        spaces: Spaces,
        encoder: EncoderSpec = "auto",
        hidden_sizes: Sequence[int] = (64, 64),
        activation: str = "relu",
        channels: Sequence[int] | None = None,
        image_features: int | None = None,
    ) -> None:
        super().__init__()
        hidden_sizes = checks.widths("hidden_sizes", hidden_sizes)
        sizes: dict[str, Any] = {}
        if channels is not None:
            sizes["channels"] = checks.widths("channels", channels)
        if image_features is not None:
            sizes["features"] = checks.count("image_features", image_features, maximum=checks.MAX_LAYER_WIDTH)
        entries = spaces.observation.entries
        self.is_custom = not (isinstance(encoder, str) and encoder in ENCODERS)
        # A user's module may `view` its features, which needs the usual layout.
        self._inputs = [
            EntryInput(entry, spaces.frame_stack, encoder == "mlp", not self.is_custom) for entry in entries
        ]
        self.inputs = nn.ModuleList(self._inputs)
        self.has_images = any(reader.is_image for reader in self._inputs)
        if self.is_custom:
            self.custom = _custom_module(encoder, self._by_key([reader.shape for reader in self._inputs]))
            self.size = self._measure_custom()
            return
        if encoder in ("conv", "impala") and not self.has_images:
            raise ConfigError(
                f"The {encoder} encoder needs an image or a grid, but the env gives "
                f"{'; '.join(map(str, entries))}. Use encoder auto."
            )
        network = ImpalaEncoder if encoder == "impala" else ConvEncoder
        self.images = nn.ModuleDict(
            {str(i): network(reader.shape, **sizes) for i, reader in enumerate(self._inputs) if reader.is_image}
        )
        width = sum(image[-2].out_features for image in self.images.values())  # type: ignore[index]
        flat = sum(reader.shape[0] for reader in self._inputs if not reader.is_image)
        self.mlp = MLP(width + flat, hidden_sizes if flat else (), activation)
        self.size = self.mlp.size

    @property
    def convolves(self) -> bool:
        """Whether `channels` and `image_features` shape anything."""
        return self.has_images and not self.is_custom

    def start_orthogonal(self) -> "ObservationEncoder":
        """A user's module keeps its own weights, which may be pretrained."""
        return self if self.is_custom else orthogonal(self)

    def forward(self, observation: Tensors) -> Tensor:
        if torch.compiler.is_compiling() or (torch.is_grad_enabled() and not self.recomputes):
            return self._encode(observation)
        leading = self.leading_shape(observation)
        rows = max(1, PIECE // sum(math.prod(reader.shape) for reader in self._inputs))
        if (
            leading.numel() <= rows * (WORTH_RECOMPUTING if torch.is_grad_enabled() else 1)
            or self._uses_batch_statistics()
        ):
            return self._encode(observation)
        names = [reader.entry.name for reader in self._inputs]
        columns = [observation[name].flatten(0, len(leading) - 1).split(rows) for name in names]
        encode = partial(checkpoint, self._encode, use_reentrant=False) if torch.is_grad_enabled() else self._encode
        pieces = [encode(dict(zip(names, piece, strict=True))) for piece in zip(*columns, strict=True)]
        return torch.cat(pieces).unflatten(0, leading)

    def _uses_batch_statistics(self) -> bool:
        return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in self.modules())

    def _encode(self, observation: Tensors) -> Tensor:
        values = [reader.forward(observation[reader.entry.name]) for reader in self._inputs]
        if self.is_custom or self.has_images:
            leading = self.leading_shape(observation)
            values = [value.flatten(0, len(leading) - 1) for value in values]
            if self.is_custom:
                return self.custom(self._by_key(values)).unflatten(0, leading)
            for index, network in self.images.items():
                values[int(index)] = network(values[int(index)])
            values = [value.unflatten(0, leading) for value in values]
        return self.mlp(values[0] if len(values) == 1 else torch.cat(values, -1))

    def leading_shape(self, observation: Tensors) -> torch.Size:
        value = observation[self._inputs[0].entry.name]
        return value.shape[: value.ndim - self._inputs[0].axes]

    def _by_key(self, values: list[Any]) -> Any:
        keys = [reader.entry.name.removeprefix("observation.") for reader in self._inputs]
        return values[0] if len(values) == 1 else dict(zip(keys, values, strict=True))

    def _measure_custom(self) -> int:
        shapes = self._by_key([("batch", *reader.shape) for reader in self._inputs])
        modes = {module: module.training for module in self.custom.modules()}
        self.custom.to(self._inputs[0].like).eval()
        try:
            with torch.no_grad():
                features = self.custom(self._by_key([reader(reader.example) for reader in self._inputs]))
        except (RuntimeError, TypeError, KeyError, AttributeError, ValueError) as error:
            raise ConfigError(f"The encoder fails on observations shaped {shapes}: {error}") from error
        for module, mode in modes.items():
            module.training = mode
        if not isinstance(features, Tensor) or features.ndim != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ConfigError(f"The encoder must return a tensor [batch, features], not {found}. Flatten it.")
        return features.shape[1]


def _custom_module(spec: Any, observation_shape: Any) -> nn.Module:
    if isinstance(spec, Mapping) and "pickle" in spec:
        spec = cloudpickle.loads(base64.b64decode(spec["pickle"]))
    if isinstance(spec, nn.Module):
        return copy.deepcopy(spec)
    if isinstance(spec, str) and not {".", ":"} & set(spec):
        checks.one_of("encoder", spec, (*ENCODERS, "an import path"))
    factory = resolve_factory(spec, "encoder")
    wanted = "observation_shape" in inspect.signature(factory).parameters
    module = call_checked(factory, "The encoder", **({"observation_shape": observation_shape} if wanted else {}))
    if not isinstance(module, nn.Module):
        raise ConfigError(f"The encoder must be a torch.nn.Module, not a {type(module).__name__}.")
    return module


def describe_encoder(spec: EncoderSpec) -> Any:
    """The encoder as a config holds it. An object with no name is pickled, and opens only when trusted."""
    try:
        return describe_factory(spec)
    except TypeError:
        return {"pickle": base64.b64encode(cloudpickle.dumps(spec)).decode()}
