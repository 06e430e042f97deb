"""The conditional 1-D U-Net of Diffusion Policy (Chi et al., 2023, arXiv:2303.04137)."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.networks.custom import ModuleSpec
from rl_lightning.networks.distributions import full_precision
from rl_lightning.networks.layers import activation_layer, is_eager_on_cpu

_GROUPS = 8
_FEW_STEPS = 8


class _Convolution(nn.Conv1d):
    """Keeps the length. For one robot's few steps, a CPU does it up to twice as fast as a linear layer."""

    def __init__(self, inputs: int, width: int, kernel: int) -> None:
        super().__init__(inputs, width, kernel, padding=kernel // 2)

    def forward(self, inputs: Tensor) -> Tensor:
        if not is_eager_on_cpu(inputs) or inputs.shape[0] * inputs.shape[2] > _FEW_STEPS:
            return super().forward(inputs)
        (kernel,) = self.kernel_size
        patches = F.pad(inputs, (kernel // 2, kernel // 2)).unfold(2, kernel, 1).transpose(1, 2)
        return F.linear(patches.flatten(2), self.weight.flatten(1), self.bias).mT


class _Unit(nn.Sequential):
    def __init__(self, inputs: int, width: int, kernel: int, activation: ModuleSpec) -> None:
        norm = nn.GroupNorm(math.gcd(_GROUPS, width), width)
        super().__init__(_Convolution(inputs, width, kernel), norm, activation_layer(activation))


class _Block(nn.Module):
    """A residual block, whose channels the condition scales and shifts (FiLM)."""

    def __init__(self, inputs: int, width: int, condition_size: int, kernel: int, activation: ModuleSpec) -> None:
        super().__init__()
        self.first, self.second = _Unit(inputs, width, kernel, activation), _Unit(width, width, kernel, activation)
        self.film = nn.Linear(condition_size, 2 * width)
        self.shortcut = nn.Identity() if inputs == width else nn.Conv1d(inputs, width, 1)

    def forward(self, inputs: Tensor, condition: Tensor) -> Tensor:
        scale, bias = self.film(condition).unsqueeze(-1).chunk(2, 1)
        return self.second(torch.addcmul(bias, scale, self.first(inputs))) + self.shortcut(inputs)


class _Stage(nn.Module):
    """Two blocks, and the change of resolution that follows them."""

    def __init__(self, inputs: int, width: int, resample: nn.Module, *settings: object) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(each, width, *settings) for each in (inputs, width))  # type: ignore[arg-type]
        self.resample = resample

    def forward(self, values: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            values = block(values, condition)
        return values


class ConditionalUNet(nn.Module):
    """Sequences [batch, time, size], their noise level [batch] and features [batch, features] to the same shape.

    Each width after the first halves the time axis, which must divide evenly.
    """

    def __init__(
        self, size: int, features: int, widths: Sequence[int], level_size: int, kernel: int, activation: ModuleSpec
    ) -> None:
        super().__init__()
        half = level_size // 2
        self.frequencies = nn.Buffer(torch.logspace(0, -4, half), persistent=False)
        self.level = nn.Sequential(
            nn.Linear(2 * half, 4 * level_size), activation_layer(activation), nn.Linear(4 * level_size, level_size)
        )
        self.activation = activation_layer(activation)
        settings = level_size + features, kernel, activation
        halvings = [*(nn.Conv1d(width, width, 3, 2, 1) for width in widths[:-1]), nn.Identity()]
        self.down = nn.ModuleList(
            _Stage(*pair, halving, *settings) for pair, halving in zip(pairwise([size, *widths]), halvings, strict=True)
        )
        self.middle = _Stage(widths[-1], widths[-1], nn.Identity(), *settings)
        self.up = nn.ModuleList(
            _Stage(2 * deep, width, nn.ConvTranspose1d(width, width, 4, 2, 1), *settings)
            for deep, width in pairwise(reversed(widths))
        )
        self.head = nn.Sequential(_Unit(widths[0], widths[0], kernel, activation), nn.Conv1d(widths[0], size, 1))

    def forward(self, sequences: Tensor, level: Tensor, features: Tensor) -> Tensor:
        angles = level.unsqueeze(-1) * self.frequencies
        condition = self.activation(torch.cat([self.level(torch.cat([angles.sin(), angles.cos()], -1)), features], -1))
        values, skips = sequences.transpose(1, 2), []
        for stage in self.down:
            skips.append(stage(values, condition))
            values = stage.resample(skips[-1])  # type: ignore[operator]
        values = self.middle(values, condition)
        # As in the authors' code, the shallowest skip is left unused.
        for stage in self.up:
            values = stage.resample(stage(torch.cat([values, skips.pop()], 1), condition))  # type: ignore[operator]
        return full_precision(self.head(values)).transpose(1, 2)
