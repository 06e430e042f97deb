"""Scaling by fixed statistics, which are saved with the weights."""

from typing import Literal

import torch
from torch import Tensor, nn

Scaling = Literal["range", "standard"]

# Relative to a value's size, anything less is float32 rounding.
_STILL = 1e-6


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
        if not values.numel():
            return
        # Apple's GPUs have no float64.
        values = values.flatten(0, -2).cpu().double()
        low, high = values.aminmax(dim=0)
        is_range = self.scaling == "range"
        centre, radius = ((low + high) / 2, (high - low) / 2) if is_range else (values.mean(0), values.std(0, False))
        radius = torch.where(high - low > _STILL * centre.abs().clamp(min=1e-2), radius, 1)
        centre, radius = centre.to(self.centre.dtype), radius.to(self.radius.dtype)
        fitted = centre, radius, (low - centre) / radius, (high - centre) / radius
        for buffer, value in zip((self.centre, self.radius, self.low, self.high), fitted, strict=True):
            buffer.copy_(value.to(buffer.dtype))

    def widen(self, values: Tensor) -> None:
        """Keep the scale, which weights have been learned for, and let `clip` pass these values too."""
        if values.numel():
            low, high = self(values).flatten(0, -2).aminmax(dim=0)
            self.low.copy_(self.low.minimum(low))
            self.high.copy_(self.high.maximum(high))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.radius

    def clip(self, scaled: Tensor) -> Tensor:
        """Keep scaled values within the extremes that were seen."""
        return scaled.clamp(self.low, self.high)

    def restore(self, scaled: Tensor) -> Tensor:
        return self.centre + self.radius * self.clip(scaled)
