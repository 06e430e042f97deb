"""Flow matching (Lipman et al., 2023, arXiv:2210.02747), with the conventions of π₀ (Black et al., 2024)."""

from collections.abc import Callable

import torch
from torch import Tensor

# The U-Net's level embedding has frequencies of at most 1, which could hardly tell times in (0, 1] apart.
LEVELS = 100


class Flow:
    """Time t holds x_t = (1 − t)·x₀ + t·ε, for sequences [batch, time, size]. The network learns the slope ε − x₀."""

    def corrupt(self, clean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A noisy copy at a random time, that time as a level [batch], and what the network should predict."""
        # Beta(1.5, 1), which favours the noisy times at which few steps are taken.
        time = 0.001 + 0.999 * torch.rand(len(clean), device=clean.device, dtype=clean.dtype) ** (1 / 1.5)
        slope = torch.randn_like(clean) - clean
        return clean + time.view(-1, 1, 1) * slope, LEVELS * time, slope

    def sample(
        self,
        network: Callable[[Tensor, Tensor], Tensor],
        noise: Callable[[], Tensor],
        clip: Callable[[Tensor], Tensor],
        steps: int,
    ) -> Tensor:
        """Euler steps from pure noise at t = 1. Only the result is clipped, since x_t is meant to leave the range."""
        values = noise()
        for step in range(steps):
            values = values - network(values, values.new_full(values.shape[:1], LEVELS * (1 - step / steps))) / steps
        return clip(values)
