"""What `ObservationCodec` and `ActionCodec` do for arrays, done for tensors on any device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rl_lightning.envs import trees
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.envs.observations import ObservationCodec
from rl_lightning.errors import EnvError


def torch_dtype(dtype: Any) -> torch.dtype:
    """Networks compute in float32, whatever floats a space declares."""
    return torch.float32 if np.dtype(dtype).kind == "f" else getattr(torch, np.dtype(dtype).name)


class TensorActions:
    """Decodes action vectors [batch, size] on one device, where it keeps its constants."""

    def __init__(self, codec: ActionCodec, device: torch.device) -> None:
        def constant(values: np.ndarray) -> Tensor:
            return torch.tensor(values.tolist(), dtype=torch.float32, device=device)

        self._codec = codec
        self._constants = [[*map(constant, _scaling(part))] for part in codec.parts]
        self._is_plain = codec.space == Box(-np.inf, np.inf, (codec.size,))

    def leaves(self, vectors: Tensor) -> Iterator[Tensor]:
        """For each leaf of the space, [batch, *its shape]."""
        for part, (offset, *box) in zip(self._codec.parts, self._constants, strict=True):
            values, dtype = vectors[:, part.place].float(), torch_dtype(part.space.dtype)
            values = (offset + box[0] * values).maximum(box[1]).minimum(box[2]) if box else offset + values
            values = values if dtype.is_floating_point else values.round().to(dtype)
            yield values.reshape(values.shape[0], *part.space.shape)

    def __call__(self, vectors: Tensor) -> Any:
        return vectors.clone() if self._is_plain else trees.assemble(self._codec.space, self.leaves(vectors))


def _scaling(part: Any) -> list[np.ndarray]:
    """A leaf's first choices, or a Box's centre, radius and bounds.

    The bounds are rounded inwards, so that a clipped action is still in a float64 space.
    """
    if hasattr(part, "start"):
        return [part.start]
    with np.errstate(over="ignore"):
        low, high = part.low.astype(np.float32), part.high.astype(np.float32)
    inner_low = np.where(low < part.low, np.nextafter(low, high), low)
    return [part.centre, part.radius, inner_low, np.where(high > part.high, np.nextafter(high, low), high)]


class TensorObservations:
    """Copies batched observations into columns [count, *entry shape], since simulators overwrite their own."""

    def __init__(self, codec: ObservationCodec, count: int, device: torch.device) -> None:
        self._entries, self._count, self._device = codec.entries, count, device
        self._dtypes = {entry.name: getattr(torch, entry.dtype.name) for entry in codec.entries}
        self._starts = {each.name: torch.tensor(each.start, device=device) for each in codec.entries if each.sizes}

    def __call__(self, observation: Any, copy: bool = True) -> dict[str, Tensor]:
        columns = {}
        for entry in self._entries:
            try:
                value = trees.at(observation, entry.path)
            except (KeyError, IndexError, TypeError):
                raise EnvError(f"{entry.name} is missing, though the observation space has it") from None
            dtype = self._dtypes[entry.name]
            if entry.is_image and not dtype.is_floating_point and torch.is_floating_point(value):
                raise EnvError(f"{entry.name} holds floats, but its space is of {entry.dtype}. Correct the space")
            if entry.is_image and isinstance(value, Tensor):
                # ManiSkill renders on a GPU, even for physics on the CPU.
                value = value.to(self._device)
            column = self.read(entry.name, value, dtype, entry.shape, copy)
            columns[entry.name] = column - self._starts[entry.name] if entry.sizes else column
        return columns

    def read(self, name: str, value: Any, dtype: torch.dtype, shape: tuple[int, ...] = (), copy: bool = True) -> Tensor:
        """Any one value by env."""
        if not isinstance(value, Tensor) or value.device != self._device:
            found = f"on {value.device}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise EnvError(f"{name} is {found}, but the env's device is {self._device}. Return a tensor on that device")
        shape = (self._count, *shape)
        if value.shape != shape and value.squeeze().shape != tuple(size for size in shape if size != 1):
            raise EnvError(f"{name} has shape {tuple(value.shape)}, where {shape} belongs")
        return value.detach().reshape(shape).to(dtype, copy=copy)
