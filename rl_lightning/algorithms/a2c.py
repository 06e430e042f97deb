"""Synchronous advantage actor-critic (Mnih et al., 2016, arXiv:1602.01783)."""

from typing import Any

from torch import Tensor

from rl_lightning.algorithms.on_policy import OnPolicyAlgorithm, acted
from rl_lightning.data.rounds import Round
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.encoders import PIECE, WORTH_RECOMPUTING, Tensors
from rl_lightning.networks.weighing import FLOAT_BYTES, input_bytes
from rl_lightning.objectives.losses import masked_mean, standardize
from rl_lightning.tracing import traceable


@traceable
class A2C(OnPolicyAlgorithm):
    """One policy-gradient update per rollout, for any action space.

    Args:
        lr: RMSprop's learning rate.
        rollout_steps: Steps per env between updates.
        gae_lambda: The λ of generalised advantage estimation. At 1, advantages are n-step returns less the value.
        normalize_advantages: Standardise advantages over each rollout.
        max_grad_norm: Scale gradients down to this norm.
    """

    def __init__(
        self,
        *,
        lr: float = 7e-4,
        rollout_steps: int = 5,
        gae_lambda: float = 1.0,
        normalize_advantages: bool = False,
        max_grad_norm: float | None = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            lr=lr, rollout_steps=rollout_steps, gae_lambda=gae_lambda, max_grad_norm=max_grad_norm, **kwargs
        )
        self.normalize_advantages = normalize_advantages

    def build(self, spaces: Spaces) -> None:
        super().build(spaces)
        # The batch is the whole rollout, however long that is.
        self.policy.network.actor.encoder.recomputes = self.policy.network.critic.encoder.recomputes = True

    def configure_optimizers(self) -> Any:
        return self.rmsprop(self)

    def compiling_pays(self, rows: int) -> bool:
        """A compiled update would hold all of a large rollout as floats, so `auto` does not choose one."""
        return rows * input_bytes(self.policy.spaces) <= WORTH_RECOMPUTING * PIECE * FLOAT_BYTES

    def learn(self, round: Round) -> None:
        for rollout in round:
            self.updates["total"](self.with_advantages(rollout))

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """−log π(a|s)·A, with the critic's loss and the entropy bonus, on columns [env, time]."""
        output, advantage, valid = self.unroll(batch), batch["advantage"], acted(batch)
        if self.normalize_advantages:
            advantage = standardize(advantage, valid)
        log_prob = output.distribution.log_probs(batch["action"]).sum(-1)
        return self.combined_loss(masked_mean(-log_prob * advantage, valid), output, batch)
