"""Running statistics."""

import numpy as np
import torch
from torch import Tensor

from rl_lightning import ranks

# Standardised values are cut here.
CLIP = 10.0
# The steps that `auto` looks at before it decides.
FIRST_LOOK = 256
_EPSILON = 1e-8


class RunningMoments:
    """Mean and variance of everything that every rank has seen (Chan et al., 1979).

    They are kept in float64 and on the host: float32 stops moving after a few thousand batches.
    """

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count, self.mean, self.variance = 0.0, np.zeros(shape), np.ones(shape)

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.variance + _EPSILON)

    def update(self, values: np.ndarray) -> None:
        """Add values [batch, *shape]."""
        offsets = values - self.mean
        local = np.full(self.mean.shape, len(values)), offsets.sum(0), np.square(offsets).sum(0)
        counts, total, squares = ranks.total(local)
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
