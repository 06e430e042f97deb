"""Denoising diffusion: DDPM (Ho et al., 2020) and DDIM (Song et al., 2021), on a cosine schedule.

diffusers' schedulers do the same, and the tests compare with them. They take seconds to import, and would add a
dependency to the base install for thirty lines.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

Prediction = Literal["noise", "velocity", "sample"]
Sampler = Literal["ddpm", "ddim"]


class NoiseSchedule(nn.Module):
    """Level k holds x_k = √ᾱ_k·x₀ + √(1 − ᾱ_k)·ε, for sequences [batch, time, size].

    Args:
        levels: How many there are.
        prediction: What the network learns: ε, x₀, or the velocity √ᾱ·ε − √(1 − ᾱ)·x₀ (Salimans and Ho, 2022).
    """

    def __init__(self, levels: int, prediction: Prediction) -> None:
        super().__init__()
        self.levels, self.prediction = levels, prediction
        curve = [math.cos(math.pi / 2 * (level / levels + 0.008) / 1.008) ** 2 for level in range(levels + 1)]
        kept = torch.tensor([max(0.001, after / before) for before, after in pairwise(curve)], dtype=torch.float64)
        self._kept = kept.cumprod(0).tolist()
        self.kept = nn.Buffer(torch.tensor(self._kept), persistent=False)

    def corrupt(self, clean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A noisy copy at a uniformly random level, that level [batch], and what the network should predict."""
        level, noise = torch.randint(self.levels, (len(clean),), device=clean.device), torch.randn_like(clean)
        kept = self.kept[level].view(-1, 1, 1)
        signal, spread = kept.sqrt(), (1 - kept).sqrt()
        targets = {"noise": noise, "sample": clean, "velocity": signal * noise - spread * clean}
        return signal * clean + spread * noise, level, targets[self.prediction]

    def sample(
        self,
        network: Callable[[Tensor, Tensor], Tensor],
        noise: Callable[[], Tensor],
        clip: Callable[[Tensor], Tensor],
        sampler: Sampler,
        steps: int,
    ) -> Tensor:
        """Denoise pure noise over `steps` evenly spaced levels, the first of which is the noisiest."""
        levels = [round(self.levels * (steps - step) / steps) - 1 for step in range(steps)]
        values = noise()
        for level, following in pairwise([*levels, -1]):
            now, then = self._kept[level], 1.0 if following < 0 else self._kept[following]
            output = network(values, torch.full(values.shape[:1], level, device=values.device))
            clean = clip(self._clean(values, output, now))
            # DDPM is DDIM with the posterior's variance added back as fresh noise.
            variance = (1 - now / then) * (1 - then) / (1 - now) if sampler == "ddpm" else 0.0
            implied_noise = (values - math.sqrt(now) * clean) / math.sqrt(1 - now)
            values = math.sqrt(then) * clean + math.sqrt(max(0.0, 1 - then - variance)) * implied_noise
            if variance:
                values = values + math.sqrt(variance) * noise()
        return values

    def _clean(self, noisy: Tensor, output: Tensor, kept: float) -> Tensor:
        signal, spread = math.sqrt(kept), math.sqrt(1 - kept)
        if self.prediction == "noise":
            return (noisy - spread * output) / signal
        return signal * noisy - spread * output if self.prediction == "velocity" else output
