"""A game's moves, drawn with noise that is given, so that they can be repeated and exported."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rl_lightning.networks.distributions import ActionDistribution
from rl_lightning.policies.noise import check_seed_count
from rl_lightning.randomness import derive_seed

# A column of standard normal values, one for each entry of the action vector of each agent that may move.
NOISE = "normal_noise"
# A share of 0 would draw the first choice even if it is illegal.
_LEAST_SHARE = 1e-7


class NoiseStreams:
    """One for each seed. They owe nothing to the global generators, nor to an env that has the same seed."""

    def __init__(self, seeds: Sequence[int], shape: tuple[int, ...]) -> None:
        self._generators, self._shape = [np.random.default_rng(derive_seed("moves", seed)) for seed in seeds], shape

    def draw(self, count: int) -> np.ndarray:
        """[count, *shape]."""
        check_seed_count(seeds := len(self._generators), count)
        shape = (count // seeds, *self._shape)
        return np.concatenate([each.standard_normal(shape, np.float32) for each in self._generators])


def drawn(distribution: ActionDistribution, noise: Tensor) -> Tensor:
    """Action vectors [..., size], from `noise` that broadcasts to them."""
    parts = []
    for index, logits in enumerate(distribution.discrete.logits if distribution.discrete else ()):
        share = (0.5 + 0.5 * torch.erf(noise[..., index : index + 1] / math.sqrt(2))).clamp_min(_LEAST_SHARE)
        bounds = logits.softmax(-1).cumsum(-1)
        parts.append((bounds < share * bounds[..., -1:]).to(logits.dtype).sum(-1, keepdim=True))
    if gaussian := distribution.continuous:
        parts.append(gaussian.mean + gaussian.std * noise[..., len(parts) :])
    return torch.cat(parts, -1)
