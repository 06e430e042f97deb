"""Noise for policies that cannot act without it."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

# From a shape to standard normal values [env, *shape].
Noise = Callable[..., Tensor]

# Primes, so that a stream never falls into step with itself.
_BANK_SIZE = 131_071
_STRIDE = 7_919


class NoiseSource(nn.Module):
    """Fresh noise, or for a deterministic policy a fixed stream for each of an episode's predictions.

    The same observations then give the same actions, in any process and beside any other envs.
    """

    def __init__(self) -> None:
        super().__init__()
        # The legacy generator, whose stream NumPy never changes.
        values = np.random.RandomState(0).standard_normal(_BANK_SIZE)
        self.bank = nn.Buffer(torch.tensor(values, dtype=torch.get_default_dtype()), persistent=False)

    def stream(self, predictions: Tensor, deterministic: bool) -> Noise:
        """`predictions` [env] counts those that each env's episode has had."""
        position = predictions.long() * _STRIDE

        def draw(*shape: int) -> Tensor:
            nonlocal position
            if not deterministic:
                return torch.randn(position.shape[0], *shape, device=self.bank.device, dtype=self.bank.dtype)
            places = position[:, None] + torch.arange(math.prod(shape), device=position.device)
            position = position + math.prod(shape)
            return self.bank[places % _BANK_SIZE].view(position.shape[0], *shape)

        return draw
