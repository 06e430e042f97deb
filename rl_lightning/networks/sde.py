"""Generalised state-dependent exploration (Raffin et al., 2021, arXiv:2005.05719).

An env acts with μ(s) + φ(s)ᵀW, where φ is the actor's last hidden layer, and keeps its W_ij ~ N(0, σ_ij²) for some
steps. So its noise changes as smoothly as its state does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.networks.custom import ModuleSpec
from rl_lightning.networks.distributions import Gaussian, full_precision
from rl_lightning.networks.layers import MLP
from rl_lightning.tracing import traceable

# In a policy's memory: W in units of σ, which learning goes on changing, and the steps for which it still holds.
SDE_MEMORY = _WEIGHTS, _STEPS_LEFT = "sde_weights", "sde_steps_left"
MAX_SQUASHED_MEAN = 2.0
# The steps are counted in a float32.
MAX_SDE_PERIOD = 2**24
_LEAST_VARIANCE = 1e-6


@traceable
@dataclass
class StateDependentGaussian(Gaussian):
    """The action's distribution over all W. Until `hold` is called, a sample is as if each row drew a new one.

    Attributes:
        features: φ [..., width].
        weight_std: σ [width, size].
    """

    features: Tensor
    weight_std: Tensor
    period: int
    weights: Tensor | None = None

    def hold(self, memory: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sample with each env's own W from now on, which is redrawn where it is due. Returns the new memory."""
        weights, steps_left = memory[_WEIGHTS], memory[_STEPS_LEFT].clamp(max=self.period - 1)
        is_due = steps_left < 1
        self.weights = torch.where(is_due, torch.randn_like(weights), weights)
        return memory | {_WEIGHTS: self.weights, _STEPS_LEFT: steps_left.masked_fill(is_due, self.period) - 1}

    def sample(self) -> Tensor:
        if self.weights is None:
            return super().sample()
        return self.mean + (self.features.unsqueeze(-1) * self.weight_std * self.weights).sum(-2)


@traceable
class StateDependentHead(nn.Module):
    """Features [..., inputs] to a `StateDependentGaussian` over [..., size].

    Args:
        period: The steps for which an env keeps its W. An episode starts with a new one.
        initial_std: Where each σ starts. By default 1, or e⁻³ if `squashed`.
        squashed: For SAC, whose samples pass through tanh: μ is clipped to ±2, and φ learns from the noise too.
        bound_mean: Pass μ through tanh.
    """

    def __init__(
        self,
        inputs: int,
        size: int,
        hidden_sizes: Sequence[int],
        activation: ModuleSpec,
        period: int,
        initial_std: float | None = None,
        squashed: bool = False,
        bound_mean: bool = False,
    ) -> None:
        super().__init__()
        self.period, self.squashed, self.bound_mean = period, squashed, bound_mean
        self.mlp = MLP(inputs, hidden_sizes, activation, size)
        start = -3.0 * squashed if initial_std is None else math.log(checks.positive("initial_std", initial_std))
        self.log_std = nn.Parameter(torch.full(([inputs, *hidden_sizes][-1], size), start))

    def forward(self, features: Tensor) -> StateDependentGaussian:
        *hidden, output = self.mlp
        for layer in hidden:
            features = layer(features)
        mean, weight_std = full_precision(output(features)), self.log_std.exp()
        if self.squashed:
            mean = mean.clamp(-MAX_SQUASHED_MEAN, MAX_SQUASHED_MEAN)
        features = full_precision(features if self.squashed else features.detach())
        log_std = 0.5 * (full_precision(features.square() @ weight_std.square()) + _LEAST_VARIANCE).log()
        mean = mean.tanh() if self.bound_mean else mean
        return StateDependentGaussian(mean, log_std, features, weight_std, self.period)


def check_period(period: int | None) -> int | None:
    return None if period is None else checks.count("sde_period", period, maximum=MAX_SDE_PERIOD)


def sde_shapes(network: nn.Module, agent_axes: tuple[int, ...] = ()) -> dict[str, tuple[int, ...]]:
    """The memory that a policy needs for the network's `StateDependentHead`, if it has one."""
    head = next((each for each in network.modules() if isinstance(each, StateDependentHead)), None)
    return {_WEIGHTS: (*agent_axes, *head.log_std.shape), _STEPS_LEFT: (*agent_axes, 1, 1)} if head else {}


def hold_noise(gaussian: Gaussian | None, memory: dict[str, Tensor]) -> dict[str, Tensor]:
    """Call it before an exploring policy samples. Returns the new memory."""
    return gaussian.hold(memory) if isinstance(gaussian, StateDependentGaussian) else memory
