"""What a frozen policy would have done at each logged observation."""

import numpy as np
import torch
from torch import Tensor

from rl_lightning.algorithms.off_policy import at
from rl_lightning.algorithms.requirements import is_one_choice
from rl_lightning.data.demonstrations.table import DemonstrationTable
from rl_lightning.errors import ConfigError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy, acting
from rl_lightning.policies.baselines import ControllerPolicy, RandomPolicy

PROPOSED = "proposed"
BATCH = 1024


def refuse_memory(policy: Policy, deterministic: bool) -> None:
    """Q(s, a) needs the next action to follow from the next observation. A stack of frames counts as one."""
    remembered = policy.memory_shapes().keys() - (policy.exploration_memory if deterministic else ())
    if remembered or (isinstance(policy, ControllerPolicy) and policy.remembers) or policy.spaces.team:
        several = "plays a game" if policy.spaces.sides else "is a team's"
        cause = several if policy.spaces.team else "has a memory or a queue of actions"
        raise ConfigError(
            f"This policy {cause}, and an estimate is for one agent that acts on its observation alone. "
            "Test it in an env."
        )


class Proposals:
    """Adds the column `proposed` to a table: the policy's action vector, or the chance of each Discrete choice.

    Attributes:
        are_chances: It is the second. That is for a policy that samples, and can say with what probabilities.
    """

    def __init__(self, policy: Policy, table: DemonstrationTable, deterministic: bool) -> None:
        self._policy, self._deterministic, self.are_chances = policy, deterministic, False
        columns = table.columns
        # No action follows a termination, and a controller may fail on its observation.
        rows = np.flatnonzero(columns["valid"] | np.roll(columns["truncated"], 1))
        with torch.no_grad(), acting(policy.modules()):
            if is_one_choice(policy.spaces) and (not deterministic or isinstance(policy, RandomPolicy)):
                self.are_chances = self._chances(self._observe(table, rows[:1])) is not None
            size = policy.spaces.action.mask_size if self.are_chances else policy.spaces.action.size
            proposed = np.zeros((len(columns["valid"]), size), np.float32)
            for part in np.split(rows, range(BATCH, len(rows), BATCH)):
                seen = self._observe(table, part)
                proposed[part] = (self._chances(seen) if self.are_chances else self._actions(seen)).float().cpu()  # type: ignore[union-attr]
        columns[PROPOSED] = proposed if self.are_chances else policy.spaces.action.clip(proposed)

    def _observe(self, table: DemonstrationTable, rows: np.ndarray) -> Tensors:
        return at(self._policy.as_tensors(table.gather(rows)), 0)

    def _chances(self, seen: Tensors) -> Tensor | None:
        distribution = self._policy.appraise(self._policy.prepare(seen), {}).distribution
        return distribution and distribution.discrete.logits[0].softmax(-1)

    def _actions(self, seen: Tensors) -> Tensor:
        policy = self._policy
        memory = policy.deployed_memory(len(seen["first"]))
        if policy.spaces.frame_stack > 1:
            # The table has stacked the frames already.
            return policy.decide(policy.prepare(seen), memory, self._deterministic)[0]
        return policy(seen, memory, self._deterministic)[0]
