"""Features to action distributions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.networks.action_range import ActionRange
from rl_lightning.networks.custom import ModuleSpec
from rl_lightning.networks.distributions import ActionDistribution, Categoricals, Gaussian, full_precision
from rl_lightning.networks.layers import MLP
from rl_lightning.networks.sde import StateDependentHead
from rl_lightning.tracing import traceable

StdMode = Literal["independent", "conditioned", "fixed"]


@traceable
class GaussianHead(nn.Module):
    """Features [..., inputs] to a Gaussian over [..., size].

    Args:
        std_mode: The deviation is learned for all states at once, predicted from the features, or fixed.
        initial_std: Where it starts. By default 1, or 0.3 if it is fixed.
        bound_mean: Pass the mean through tanh.
    """

    def __init__(
        self,
        inputs: int,
        size: int,
        hidden_sizes: Sequence[int],
        activation: ModuleSpec,
        std_mode: StdMode = "independent",
        initial_std: float | None = None,
        bound_mean: bool = False,
    ) -> None:
        super().__init__()
        self.conditioned = checks.one_of("std_mode", std_mode, get_args(StdMode)) == "conditioned"
        self.bound_mean = bound_mean
        self.mlp = MLP(inputs, hidden_sizes, activation, 2 * size if self.conditioned else size)
        if initial_std is None:
            initial_std = 0.3 if std_mode == "fixed" else 1.0
        log_std = torch.full((size,), math.log(checks.positive("initial_std", initial_std)))
        self.log_std: Tensor = nn.Parameter(log_std) if std_mode == "independent" else nn.Buffer(log_std)

    def forward(self, features: Tensor) -> Gaussian:
        mean, log_std = full_precision(self.mlp(features)), self.log_std
        if self.conditioned:
            mean, change = mean.chunk(2, -1)
            log_std = (log_std + change).clamp(-20, 2)
        return Gaussian(mean.tanh() if self.bound_mean else mean, log_std.expand_as(mean))


@traceable
class RangedGaussianHead(GaussianHead):
    """With `bound_mean` for values that have no bounds. Its tanh and its deviation are in units of their `range`."""

    def __init__(self, actions: ActionCodec, *args: Any) -> None:
        super().__init__(*args)
        self.range = ActionRange(actions)

    def forward(self, features: Tensor) -> Gaussian:
        scaled = super().forward(features)
        return Gaussian(self.range.restore(scaled.mean), scaled.log_std + self.range.radius.log())


@traceable
class TanhHead(MLP):
    """Features [..., inputs] to actions [..., outputs] between −1 and 1."""

    def forward(self, features: Tensor) -> Tensor:
        return full_precision(super().forward(features)).tanh()


@traceable
class ActionHead(nn.Module):
    """Features [..., inputs] to a distribution over any action space, with a network for each part."""

    def __init__(
        self,
        inputs: int,
        actions: ActionCodec,
        hidden_sizes: Sequence[int],
        activation: ModuleSpec,
        std_mode: StdMode = "independent",
        initial_std: float | None = None,
        bound_mean: bool = False,
        sde_period: int | None = None,
    ) -> None:
        super().__init__()
        self.sizes = actions.sizes
        self.discrete = MLP(inputs, hidden_sizes, activation, actions.mask_size) if actions.sizes else None
        self.continuous: GaussianHead | StateDependentHead | None = None
        if actions.num_continuous:
            network = inputs, actions.num_continuous, hidden_sizes, activation
            gaussian = partial(RangedGaussianHead, actions) if bound_mean and actions.unbounded else GaussianHead
            self.continuous = (
                StateDependentHead(*network, sde_period, initial_std, bound_mean=bound_mean)
                if sde_period
                else gaussian(*network, std_mode, initial_std, bound_mean)
            )

    @property
    def output_layers(self) -> list[nn.Module]:
        networks = self.discrete, self.continuous and self.continuous.mlp
        return [network[-1] for network in networks if network is not None]  # type: ignore[index]

    def forward(self, features: Tensor, mask: Tensor | None = None) -> ActionDistribution:
        discrete, continuous = self.discrete, self.continuous
        return ActionDistribution(
            None if discrete is None else Categoricals(discrete(features), self.sizes, mask),
            None if continuous is None else continuous(features),
        )
