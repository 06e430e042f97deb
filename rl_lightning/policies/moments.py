"""Running statistics."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning import ranks
from rl_lightning.tracing import traceable
from rl_lightning.transfers import fill

# Standardised values are cut here.
CLIP = 10.0
# The steps that `auto` looks at before it decides.
FIRST_LOOK = 256
EPSILON, _SMALLEST_VALUE_STD = 1e-8, 0.1


class Digest(NamedTuple):
    """What the host learns of a column that stays on a device."""

    rows: int
    mean: np.ndarray
    variance: np.ndarray

    def stand_ins(self) -> np.ndarray:
        """Two rows with the column's mean and variance."""
        deviation = np.sqrt(self.variance, dtype=np.float64)
        return np.stack([self.mean - deviation, self.mean + deviation])


class RunningMoments:
    """Mean and variance of everything that every rank has seen (Chan et al., 1979).

    They are kept in float64 and on the host: float32 stops moving after a few thousand batches.
    """

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count, self.mean, self.variance = 0.0, np.zeros(shape), np.ones(shape)

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.variance + EPSILON)

    def update(self, values: np.ndarray, weight: float = 1) -> None:
        """Add values [batch, *shape], each `weight` times."""
        offsets = values - self.mean
        local = np.full(self.mean.shape, len(values)), offsets.sum(0), np.square(offsets).sum(0)
        counts, total, squares = ranks.total(local if weight == 1 else np.multiply(local, weight))
        count = self.count + counts.flat[0]
        if count > self.count:
            shift = total / count
            self.variance = np.maximum((self.variance * self.count + squares) / count - np.square(shift), 0)
            self.count, self.mean = count, self.mean + shift

    def state_dict(self) -> Tensor:
        return torch.from_numpy(np.stack([np.full(self.mean.shape, self.count), self.mean, self.variance]))

    def load_state_dict(self, state: Tensor) -> None:
        counts, self.mean, self.variance = state.cpu().numpy().copy()
        self.count = float(counts.flat[0])


class RunningScale(nn.Module):
    """Running moments that are saved with the weights, and their `mean` and `std` on the module's device."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.moments = RunningMoments(shape)
        self.mean = nn.Buffer(torch.zeros(shape), persistent=False)
        self.std = nn.Buffer(torch.ones(shape), persistent=False)

    def refresh(self) -> None:
        fill(self.mean, self.moments.mean)
        fill(self.std, self.moments.std)

    def get_extra_state(self) -> Tensor:
        return self.moments.state_dict()

    def set_extra_state(self, state: Tensor) -> None:
        self.moments.load_state_dict(state)
        self.refresh()


@traceable
class ValueScale(RunningScale):
    """Lets a critic learn standardised targets (Yu et al., 2022, arXiv:2103.01955)."""

    def refresh(self) -> None:
        super().refresh()
        self.std.clamp_(min=_SMALLEST_VALUE_STD)

    def update(self, targets: Tensor) -> None:
        self.moments.update(targets.cpu().double().numpy())
        self.refresh()

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std

    def restore(self, outputs: Tensor) -> Tensor:
        return self.mean + self.std * outputs
