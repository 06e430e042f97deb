"""Implicit Q-learning (Kostrikov et al., 2021, arXiv:2110.06169)."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.algorithms.arguments import idle_if
from rl_lightning.algorithms.off_policy import at
from rl_lightning.algorithms.off_policy_actor_critic import OffPolicyActorCritic
from rl_lightning.algorithms.requirements import is_one_choice, require_one_agent
from rl_lightning.algorithms.schedules import Shape
from rl_lightning.data.demonstrations.returns import LoggedReturns
from rl_lightning.data.rounds import Round
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.networks.action_range import ActionInput, cover_actions
from rl_lightning.networks.critics import DiscreteQEnsemble, QEnsemble
from rl_lightning.networks.encoders import ObservationEncoder, Tensors
from rl_lightning.objectives import losses
from rl_lightning.optim.optimization import unscheduled
from rl_lightning.optim.update import Loss
from rl_lightning.policies.cloned import ClonedPolicy, cloning_spaces
from rl_lightning.tracing import traceable

MAX_WEIGHT = 100.0
_STEP = ("action", "reward", "first", "terminated")


@traceable
class IQL(OffPolicyActorCritic):
    """Clones the recorded actions that turned out best, and never values one that was not recorded.

    It takes any action space, and learns from logs alone or goes on in an env.

    Args:
        expectile: How optimistic the state's value is among its recorded actions. At 0.5 it is their mean.
        beta: An action's weight is e to the power of this times its advantage, in scaled rewards. At 0 it clones.
        lr_schedule: How the policy's learning rate falls to zero. A run that collects steps holds `cosine` still.
        warmup_steps: Steps of random actions before the first update.
        bound_mean: Keep continuous actions' mean within their bounds, or the recorded range where they have none.
        orthogonal_init: Start layers orthogonal, rather than as torch's do.
    """

    policy: ClonedPolicy
    target: Any
    bound_arguments = ("activation", "bound_mean")
    live_arguments = OffPolicyActorCritic.live_arguments | {"expectile", "beta"}
    held_out_loss_ranks = False

    def __init__(
        self,
        *,
        expectile: float = 0.7,
        beta: float = 3.0,
        lr_schedule: Shape = "cosine",
        warmup_steps: int = 0,
        bound_mean: bool = True,
        orthogonal_init: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr_schedule=lr_schedule, warmup_steps=warmup_steps, orthogonal_init=orthogonal_init, **kwargs)
        if not 0 < checks.number("expectile", expectile) < 1:
            raise ConfigError(f"expectile must lie between 0 and 1, such as 0.7, not {expectile}.")
        self.expectile, self.beta, self._bound_mean = expectile, checks.number("beta", beta, 0), bound_mean
        self.is_calibrated = nn.Buffer(torch.tensor(False))

    def adapt_spaces(self, spaces: Spaces) -> Spaces:
        return cloning_spaces(self, super().adapt_spaces(spaces))

    def check_actions(self, spaces: Spaces) -> None:
        require_one_agent(self, spaces)

    def build_policy(self, spaces: Spaces, encoder: ObservationEncoder) -> ClonedPolicy:
        """Its network has encoders of its own, and its critic is V."""
        sizes = {"hidden_sizes": self.hidden_sizes, "critic_hidden_sizes": self._critic_sizes}
        form = {"bound_mean": self._bound_mean, "orthogonal_init": self.orthogonal_init, "share_encoder": False}
        return ClonedPolicy(spaces, has_values=True, **self.encoder_arguments, **sizes, **form)

    def build_critic(self, spaces: Spaces, encoder: ObservationEncoder) -> nn.Module:
        if is_one_choice(spaces):
            self.action_input: nn.Module = nn.Identity()
            return self.make_ensemble(DiscreteQEnsemble, encoder, spaces.action.mask_size)
        self.action_input = ActionInput(spaces.action)
        return self.make_ensemble(QEnsemble, encoder, self.action_input.size)

    def initialize(self, demonstrations: Iterable[Tensors]) -> None:
        """The logs give the rewards' unit, and the level that values start from. Learned values keep both."""
        batches = [{name: each[name] for name in _STEP} for each in demonstrations]
        cover_actions(self, [batch["action"][:, 0] for batch in batches])
        if batches and not self.is_calibrated and self.trainer.datamodule.normalize_rewards is not True:  # type: ignore[attr-defined]
            logs, rewards = LoggedReturns.of(batches, self.gamma), self.policy.reward_unit
            if not rewards.is_fixed:
                rewards.fix(logs.unit)
            outputs: Any = self.policy.network.critic.head, self.critic.critics.layers, self.target.critics.layers
            for layers in outputs:
                layers[-1].bias.data += logs.typical_value / rewards.unit
        self.is_calibrated.fill_(True)

    def idle_arguments(self) -> dict[str, str]:
        is_discrete = not self.policy.spaces.action.num_continuous
        return super().idle_arguments() | idle_if(is_discrete, "with no continuous action", "bound_mean")

    def losses(self) -> dict[str, Loss]:
        return {"actor": self.actor_loss, "value": self.value_loss, "critic": self.critic_loss}

    def configure_optimizers(self) -> Any:
        network = self.policy.network
        return [self.adam(network.actor), *(unscheduled(self.adam(each)) for each in (network.critic, self.critic))]

    def lr_share(self, progress: float) -> float:
        holds = self.trainer.datamodule.training_episodes and self.lr_schedule == "cosine"  # type: ignore[attr-defined]
        return super().lr_share(0 if holds else progress)

    def learn(self, round: Round) -> None:
        for batch in round:
            # Nothing moves the target critics until the end, so both steps use one pass.
            batch = batch | {"q": self.updates["value"](batch)["q"]}
            if self.updates["critic"].steps_taken % self.actor_delay == 0:
                self.updates["actor"](batch)
                self.policy.floor_deviation()
            round.write_back(batch, priority=self.updates["critic"](batch)["td_error"])
            self.move_targets(True)

    def value(self, rows: Tensors) -> Tensor:
        return self.policy.network.compute_critic(rows).value

    def action_values(self, critic: nn.Module, rows: Tensors) -> Tensor:
        return critic(rows, self.action_input(rows["action"]))

    def value_loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """|τ − 1(u < 0)|·u², where u = min Q̄(s, a) − V(s)."""
        now = at(batch, 0)
        q, value = self.action_values(self.target, now).amin(0), self.value(now)
        return losses.expectile(q - value, self.expectile).mean(), {"q": q, "train/value": value.mean()}

    def actor_loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """−min(e^(β·u), 100)·log π(a|s), with the new V in u."""
        now, cap = at(batch, 0), math.log(MAX_WEIGHT)
        with torch.no_grad():
            exponent = self.beta * (batch["q"] - self.value(now))
            weight = exponent.clamp(max=cap).exp()
        loss = -(weight * self.policy.log_likelihood(now, now["action"])).mean()
        return loss, {"train/weight": weight.mean(), "train/capped_share": (exponent > cap).to(weight.dtype).mean()}

    @torch.no_grad()
    def critic_target(self, batch: Tensors) -> Tensor:
        """y [batch]: the n-step return that bootstraps from V(s′)."""
        return self.td_target(batch, self.value(at(batch, -1)))

    def held_out_loss(self, batch: Tensors) -> Tensor:
        """The critics' absolute error [batch]. It shows whether they overfit, but not how good the policy is."""
        return self.critic_loss(batch)[1]["td_error"]
