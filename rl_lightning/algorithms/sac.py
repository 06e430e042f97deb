"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905).

For a Discrete action, its expectations are exact (Christodoulou, 2019, arXiv:1910.07207).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.algorithms.arguments import idle_if
from rl_lightning.algorithms.off_policy import at
from rl_lightning.algorithms.off_policy_actor_critic import OffPolicyActorCritic
from rl_lightning.algorithms.requirements import is_one_choice, require_actions, require_bounded
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.critics import DiscreteQEnsemble
from rl_lightning.networks.encoders import ObservationEncoder, Tensors
from rl_lightning.networks.heads import GaussianHead
from rl_lightning.networks.layers import MLP
from rl_lightning.networks.sde import StateDependentHead, check_period
from rl_lightning.policies.base import Policy
from rl_lightning.policies.model_free import CategoricalPolicy, SquashedGaussianPolicy
from rl_lightning.tracing import traceable


@traceable
class SAC(OffPolicyActorCritic):
    """Maximises return plus entropy, for bounded continuous actions or one Discrete action.

    Args:
        entropy_coef: A fixed temperature. By default it is learned, starting from `initial_entropy_coef`.
        initial_entropy_coef: Where the learned temperature starts.
        target_entropy: The entropy that it aims for in a Box. By default, minus the number of action dimensions.
        target_entropy_scale: For a Discrete action, it aims for this share of a uniform legal choice's entropy.
        sde_period: Explore with state-dependent noise (gSDE), whose weights each env redraws after this many steps.
        initial_std: Where the deviation of each of those weights starts. By default e⁻³, about 0.05.
    """

    policy: Any
    live_arguments = OffPolicyActorCritic.live_arguments | {"entropy_coef", "target_entropy", "target_entropy_scale"}

    def __init__(
        self,
        *,
        entropy_coef: float | None = None,
        initial_entropy_coef: float = 1.0,
        target_entropy: float | None = None,
        target_entropy_scale: float = 0.89,
        sde_period: int | None = None,
        initial_std: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.entropy_coef = None if entropy_coef is None else checks.number("entropy_coef", entropy_coef, 0)
        self.target_entropy = None if target_entropy is None else checks.number("target_entropy", target_entropy)
        self.target_entropy_scale = checks.fraction("target_entropy_scale", target_entropy_scale)
        self._sde_period, self._initial_std = check_period(sde_period), initial_std
        initial = checks.positive("initial_entropy_coef", initial_entropy_coef)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(initial)))

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.policy, CategoricalPolicy)

    def check_actions(self, spaces: Spaces) -> None:
        fits = is_one_choice(spaces) or not spaces.action.sizes
        require_actions(self, spaces, fits, "continuous actions or one Discrete action")
        require_bounded(self, spaces)

    def build_policy(self, spaces: Spaces, encoder: ObservationEncoder) -> Policy:
        if spaces.action.sizes:
            logits = MLP(encoder.size, self.hidden_sizes, self.activation, spaces.action.mask_size)
            self.start_weights(actor := nn.Sequential(encoder, logits), logits[-1], gain=0.01)
            return CategoricalPolicy(spaces, actor)
        network = encoder.size, spaces.action.size, self.hidden_sizes, self.activation
        head = (
            StateDependentHead(*network, self._sde_period, self._initial_std, squashed=True)
            if self._sde_period
            else GaussianHead(*network, "conditioned")
        )
        self.start_weights(actor := nn.Sequential(encoder, head), head.mlp[-1], gain=0.01)
        return SquashedGaussianPolicy(spaces, actor)

    def build_critic(self, spaces: Spaces, encoder: ObservationEncoder) -> nn.Module:
        if self.is_discrete:
            return self.make_ensemble(DiscreteQEnsemble, encoder, spaces.action.mask_size)
        return super().build_critic(spaces, encoder)

    def idle_arguments(self) -> dict[str, str]:
        learned = "initial_entropy_coef", "target_entropy", "target_entropy_scale"
        return (
            super().idle_arguments()
            | idle_if(self.is_discrete, "for a Discrete action, which has target_entropy_scale", "target_entropy")
            | idle_if(not self.is_discrete, "for continuous actions, which have target_entropy", "target_entropy_scale")
            | idle_if(self.is_discrete, "for a Discrete action", "sde_period")
            | idle_if(not self._sde_period, "without sde_period", "initial_std")
            | idle_if(self.entropy_coef is not None, "with a fixed entropy_coef", *learned)
        )

    def configure_optimizers(self) -> Any:
        actor = self.adam(self.policy, self.log_temperature)
        if self.weight_decay:
            actor.register_step_pre_hook(self._spare_temperature)
        return [self.adam(self.critic), actor]

    def _spare_temperature(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Cancel its decay. With a group of its own, a run could not resume with decay switched on or off."""
        group = optimizer.param_groups[0]
        self.log_temperature.data /= 1 - group["lr"] * group["weight_decay"]

    def temperature(self) -> Tensor:
        learned = self.log_temperature.detach().exp()
        return learned if self.entropy_coef is None else torch.full_like(learned, self.entropy_coef)

    def policy_value(self, critic: Any, rows: Tensors) -> tuple[Tensor, Tensor]:
        """min Q(s, a) and log π(a|s), both [batch]: at a sampled action, or averaged over a Discrete's legal ones."""
        if self.is_discrete:
            log_probs = self.policy.choices(rows).flat()
            chances = log_probs.exp()
            return (chances * critic.of_all(rows).amin(0)).sum(-1), (chances * log_probs).sum(-1)
        action, log_prob = self.policy.actor(rows).sample_squashed()
        return critic(rows, action).amin(0), log_prob

    @torch.no_grad()
    def critic_target(self, batch: Tensors) -> Any:
        """y [batch]: the n-step return that bootstraps from min Q̄(s′, a′) − α·log π(a′|s′)."""
        value, log_prob = self.policy_value(self.target, at(batch, -1))
        return self.td_target(batch, value - self.temperature() * log_prob)

    def actor_loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """α·log π(a|s) − min Q(s, a), and the temperature's loss."""
        now = at(batch, 0)
        return self.soft_loss(now, *self.policy_value(self.critic, now))

    def soft_loss(self, rows: Tensors, value: Tensor, log_prob: Tensor) -> tuple[Tensor, Tensors]:
        """The actor's and the temperature's loss, from the value and the log-probability [batch] of its actions."""
        loss, entropy = (self.temperature() * log_prob - value).mean(), -log_prob.detach().mean()
        if self.entropy_coef is None:
            loss = loss + self.temperature_loss(entropy - self.wanted_entropy(rows))
        return loss, {"train/entropy": entropy, "train/entropy_coef": self.temperature()}

    def temperature_loss(self, excess_entropy: Tensor) -> Tensor:
        return (self.log_temperature.exp() if self.is_discrete else self.log_temperature) * excess_entropy

    def wanted_entropy(self, rows: Tensors) -> Tensor | float:
        actions = self.policy.spaces.action
        if not self.is_discrete:
            return -actions.size if self.target_entropy is None else self.target_entropy
        if (mask := rows.get("action_mask")) is None:
            return self.target_entropy_scale * math.log(actions.mask_size)
        # More than a row's legal choices can give would raise the temperature without limit.
        return self.target_entropy_scale * mask.to(self.log_temperature.dtype).sum(-1).clamp_min(1).log().mean()
