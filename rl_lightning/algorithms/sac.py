"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.algorithms.arguments import idle_if
from rl_lightning.algorithms.groups import ObservationGroups
from rl_lightning.algorithms.off_policy import NStepAlgorithm, at, weighted_mean
from rl_lightning.algorithms.requirements import require_bounded, require_continuous
from rl_lightning.data.rounds import Round
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.critics import QEnsemble
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.heads import GaussianHead
from rl_lightning.networks.targets import follow, target_copy
from rl_lightning.optim.update import Loss
from rl_lightning.policies.model_free import SquashedGaussianPolicy
from rl_lightning.tracing import traceable


@traceable
class SAC(ObservationGroups, NStepAlgorithm):
    """Maximises return plus entropy, for bounded continuous actions.

    Args:
        batch_size: Transitions in an update.
        replay_ratio: Updates per step, for any number of envs.
        round_steps: Steps to collect before making their updates, rounded up to one step of every env.
        hidden_sizes: Widths of the actor's MLP.
        critic_hidden_sizes: Those of each critic's, by default the same.
        tau: How far the target critics move towards the online ones at each update.
        num_critics: Critics in the ensemble, whose minimum is used.
        entropy_coef: A fixed temperature. By default it is learned, starting from `initial_entropy_coef`.
        initial_entropy_coef: Where the learned temperature starts.
        target_entropy: The entropy that it aims for. By default, minus the number of action dimensions.
    """

    policy: SquashedGaussianPolicy
    live_arguments = NStepAlgorithm.live_arguments | {"tau", "entropy_coef", "target_entropy"}

    def __init__(
        self,
        *,
        batch_size: int = 256,
        replay_ratio: float = 1.0,
        round_steps: int = 1,
        hidden_sizes: Sequence[int] = (256, 256),
        critic_hidden_sizes: Sequence[int] | None = None,
        tau: float = 0.005,
        num_critics: int = 2,
        entropy_coef: float | None = None,
        initial_entropy_coef: float = 1.0,
        target_entropy: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            batch_size=batch_size,
            replay_ratio=replay_ratio,
            round_steps=round_steps,
            hidden_sizes=hidden_sizes,
            **kwargs,
        )
        widths = hidden_sizes if critic_hidden_sizes is None else critic_hidden_sizes
        self._critic_sizes = checks.widths("critic_hidden_sizes", widths)
        self.tau = checks.positive_fraction("tau", tau)
        self.num_critics = checks.count("num_critics", num_critics, maximum=256)
        self.entropy_coef = None if entropy_coef is None else checks.number("entropy_coef", entropy_coef, 0)
        self.target_entropy = None if target_entropy is None else checks.number("target_entropy", target_entropy)
        initial = checks.positive("initial_entropy_coef", initial_entropy_coef)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(initial)))

    def build(self, spaces: Spaces) -> None:
        require_continuous(self, spaces)
        require_bounded(self, spaces)
        actions = spaces.action
        encoder = self.make_encoder(spaces.actor)
        head = GaussianHead(encoder.size, actions.size, self.hidden_sizes, self.activation, "conditioned")
        self.policy = SquashedGaussianPolicy(spaces, nn.Sequential(encoder, head))
        self.critic = QEnsemble(
            self.make_encoder(spaces.critic), actions.size, self.num_critics, self._critic_sizes, self.activation
        )
        self.start_weights(self.policy.actor, head.mlp[-1], gain=0.01)
        self.start_weights(self.critic, self.critic.critics.layers[-1])
        self.target = target_copy(self.critic)

    def idle_arguments(self) -> dict[str, str]:
        learned = "initial_entropy_coef", "target_entropy"
        return super().idle_arguments() | idle_if(self.entropy_coef is not None, "with a fixed entropy_coef", *learned)

    def losses(self) -> dict[str, Loss]:
        return {"critic": self.critic_loss, "actor": self.actor_loss}

    def configure_optimizers(self) -> Any:
        actor = self.adam(self.policy, self.log_temperature)
        if self.weight_decay:
            actor.register_step_pre_hook(self._spare_temperature)
        return [self.adam(self.critic), actor]

    def _spare_temperature(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Cancel its decay. With a group of its own, a run could not resume with decay switched on or off."""
        group = optimizer.param_groups[0]
        self.log_temperature.data /= 1 - group["lr"] * group["weight_decay"]

    def learn(self, round: Round) -> None:
        for batch in round:
            round.write_back(batch, priority=self.updates["critic"](batch)["td_error"])
            self.updates["actor"](batch)
            follow(self.target, self.critic, self.tau)

    def temperature(self) -> Tensor:
        learned = self.log_temperature.detach().exp()
        return learned if self.entropy_coef is None else torch.full_like(learned, self.entropy_coef)

    @torch.no_grad()
    def critic_target(self, batch: Tensors) -> Tensor:
        """y [batch]: the n-step return that bootstraps from min Q̄(s′, a′) − α·log π(a′|s′)."""
        later = at(batch, -1)
        action, log_prob = self.policy.actor(later).sample_squashed()
        return self.td_target(batch, self.target(later, action).amin(0) - self.temperature() * log_prob)

    def critic_loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """½·Σ_i (Q_i(s, a) − y)²."""
        now, target = at(batch, 0), self.critic_target(batch)
        values = self.critic(now, now["action"])
        errors = values - target
        loss = weighted_mean(0.5 * errors.square().sum(0), batch)
        return loss, {"td_error": errors.abs().mean(0), "train/q": values.mean()}

    def actor_loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """α·log π(a|s) − min Q(s, a), and the temperature's loss, log α·(entropy − target entropy)."""
        now = at(batch, 0)
        action, log_prob = self.policy.actor(now).sample_squashed()
        loss = (self.temperature() * log_prob - self.critic(now, action).amin(0)).mean()
        entropy = -log_prob.detach().mean()
        if self.entropy_coef is None:
            wanted = -action.shape[-1] if self.target_entropy is None else self.target_entropy
            loss = loss + self.log_temperature * (entropy - wanted)
        return loss, {"train/entropy": entropy, "train/entropy_coef": self.temperature()}
