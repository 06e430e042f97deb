"""The policy that BC and IQL fit to recorded actions. Its network is PPO's, so that PPO can go on from it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.actor_critic import ActorCritic
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Appraisal
from rl_lightning.policies.model_free import ActorCriticPolicy
from rl_lightning.tracing import traceable

# An expert who never varies would otherwise drive the likelihood to infinity.
MIN_LOG_STD = -5.0


@traceable
class ClonedPolicy(ActorCriticPolicy):
    """Continuous actions are an unsquashed Gaussian, since a squashed density is infinite on the bounds.

    Args:
        has_values: Whether anything trains the network's critic. If not, it is frozen, and waits for PPO.
        network: `ActorCritic`'s arguments.
    """

    def __init__(self, spaces: Spaces, has_values: bool, **network: Any) -> None:
        super().__init__(spaces, ActorCritic(spaces, head_sizes=(), **network))
        self._has_values = has_values
        for weight in () if has_values else self.network.critic_weights():
            weight.requires_grad_(False)

    def log_likelihood(self, rows: Tensors, action: Tensor) -> Tensor:
        """log π(a|s) [batch], of action vectors [batch, size]."""
        return self.network.compute_actor(rows).distribution.log_probs(action).sum(-1)

    @torch.no_grad()
    def floor_deviation(self) -> None:
        head: Any = self.network.actor.head.continuous
        if head is not None:
            head.log_std.clamp_(min=MIN_LOG_STD)

    def appraise(self, observation: Tensors, memory: Tensors) -> Appraisal:
        appraisal = super().appraise(observation, memory)
        return appraisal if self._has_values else appraisal._replace(value=None)


def standardized(spaces: Spaces) -> Spaces:
    """Logs are all there before the first update, so they can scale every vector. Grids stay on `auto`."""
    entries = spaces.observation.entries
    if not any(entry.kind == "grid" for entry in entries):
        return replace(spaces, normalize_observations=True)
    vectors = [entry.name for entry in entries if entry.kind == "vector" and entry.dtype != bool]
    by_key = {name.removeprefix("observation."): True for name in vectors}
    return replace(spaces, normalize_observations=by_key or "auto")


def cloning_spaces(model: object, spaces: Spaces) -> Spaces:
    """`auto` standardises for a new model. Weights that come from elsewhere keep their own scaling."""
    return standardized(spaces) if spaces.normalize_observations == "auto" and not hasattr(model, "policy") else spaces
