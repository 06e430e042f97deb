"""Noise for policies that cannot act without it."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.errors import ConfigError
from rl_lightning.randomness import derive_seed

# From a shape to standard normal values [env, *shape].
Noise = Callable[..., Tensor]

# Primes, so that a stream never falls into step with itself.
_BANK_SIZE = 131_071
_STRIDE = 7_919
_START = "noise_start"


def check_seed_count(seeds: int, observations: int) -> None:
    if seeds not in (1, observations):
        raise ConfigError(f"reset had {seeds} seeds for {observations} observations. Give one, or one for each.")


def noise_column(seeds: Iterable[int]) -> dict[str, np.ndarray]:
    """What a `NoiseSource` needs beside the observations of episodes with these seeds."""
    return {_START: np.array([derive_seed("noise", seed) for seed in seeds], np.int64)}


class NoiseSource(nn.Module):
    """Fresh noise, or for a deterministic policy a repeatable stream for each of an episode's predictions.

    The same seed and observations then give the same actions, in any process and beside any other envs. Episodes
    with no seed, such as an exported policy's, all have one stream.
    """

    def __init__(self) -> None:
        super().__init__()
        # The legacy generator, whose stream NumPy never changes.
        values = np.random.RandomState(0).standard_normal(_BANK_SIZE)
        self.bank = nn.Buffer(torch.tensor(values, dtype=torch.get_default_dtype()), persistent=False)

    def stream(self, observation: dict[str, Tensor], predictions: Tensor, deterministic: bool) -> Noise:
        """`observation` may hold a `noise_column`. `predictions` [env] counts those that each episode has had."""
        position = predictions.long() * _STRIDE + observation.get(_START, 0)

        def draw(*shape: int) -> Tensor:
            nonlocal position
            if not deterministic:
                return torch.randn(position.shape[0], *shape, device=self.bank.device, dtype=self.bank.dtype)
            places = position[:, None] + torch.arange(math.prod(shape), device=position.device)
            position = position + math.prod(shape)
            return self.bank[places % _BANK_SIZE].view(position.shape[0], *shape)

        return draw
