"""Scaling by fixed statistics, which are saved with the weights."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

Scaling = Literal["range", "standard"]

# Relative to a value's size, anything less is float32 rounding.
_STILL = 1e-6


def summarize(values: Tensor) -> Tensor:
    """The count, least, greatest, mean and variance [5, size] of values [..., size]."""
    # Apple's GPUs have no float64.
    values = values.flatten(0, -2).cpu().double()
    mean = values.mean(0)
    variance = (values - mean).square().mean(0)
    return torch.stack([torch.full_like(mean, len(values)), *values.aminmax(dim=0), mean, variance])


class Scaler(nn.Module):
    """Maps values [..., size] so that their `range` is [-1, 1], or to a `standard` mean and deviation.

    A dimension that never moved becomes 0, and comes back as its constant.
    """

    def __init__(self, size: int, scaling: Scaling = "range") -> None:
        super().__init__()
        self.scaling = scaling
        self.centre, self.radius = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))
        self.low, self.high = nn.Buffer(-torch.ones(size)), nn.Buffer(torch.ones(size))

    def fit(self, values: Tensor) -> None:
        if values.numel():
            self.fit_summaries([summarize(values)])

    def fit_summaries(self, summaries: Sequence[Tensor]) -> None:
        """As `fit`, for values that came in parts."""
        counts, lows, highs, means, variances = torch.stack(list(summaries), 1)
        low, high, shares = lows.amin(0), highs.amax(0), counts / counts.sum(0)
        mean = (shares * means).sum(0)
        deviation = (shares * (variances + (means - mean).square())).sum(0).sqrt()
        centre, radius = ((low + high) / 2, (high - low) / 2) if self.scaling == "range" else (mean, deviation)
        radius = torch.where(high - low > _STILL * centre.abs().clamp(min=1e-2), radius, 1)
        centre, radius = centre.to(self.centre.dtype), radius.to(self.radius.dtype)
        fitted = centre, radius, (low - centre) / radius, (high - centre) / radius
        for buffer, value in zip((self.centre, self.radius, self.low, self.high), fitted, strict=True):
            buffer.copy_(value.to(buffer.dtype))

    def widen(self, summaries: Sequence[Tensor]) -> None:
        """Keep the scale, which weights have been learned for, and let `clip` pass these values too."""
        _, lows, highs, *_ = torch.stack(list(summaries), 1).to(self.centre.dtype).to(self.centre.device)
        self.low.copy_(self.low.minimum(self(lows.amin(0))))
        self.high.copy_(self.high.maximum(self(highs.amax(0))))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.radius

    def clip(self, scaled: Tensor) -> Tensor:
        """Keep scaled values within the extremes that were seen."""
        return scaled.clamp(self.low, self.high)

    def restore(self, scaled: Tensor) -> Tensor:
        return self.centre + self.radius * self.clip(scaled)
