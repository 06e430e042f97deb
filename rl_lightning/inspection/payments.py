"""Compares what a turn-based env pays through `last()`, which is all that is learned from, with its `rewards`."""

from collections import defaultdict
from typing import Any

import numpy as np
from pettingzoo.utils import BaseWrapper


class Audited(BaseWrapper):
    """It names only the two faults that cannot be meant, since an env need not keep `rewards` up at all."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # For each payment: its amount, what was earned since the agent's last move, and since the episode began.
        self._payments: list[tuple[float, float, float]] = []

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        super().reset(seed, options)
        self._owed, self._earned = defaultdict[Any, float](float), defaultdict[Any, float](float)

    def step(self, action: Any) -> None:
        self._owed.pop(self.agent_selection, None)
        super().step(action)
        for agent, reward in getattr(self.env, "rewards", {}).items():
            for account in (self._owed, self._earned):
                account[agent] += float(np.sum(reward))

    def last(self, observe: bool = True) -> Any:
        answer, agent = self.env.last(observe), self.agent_selection
        self._payments.append((float(np.sum(answer[1])), self._owed[agent], self._earned[agent]))
        return answer

    def fault_in_payments(self) -> str | None:
        paid, owed, earned = np.transpose(self._payments)
        if owed.any() and not paid.any():
            return (
                "env.rewards holds rewards, but last() never pays any, so nothing would be learned. End step() with "
                "self._accumulate_rewards()."
            )
        if np.allclose(paid, earned) and not np.allclose(paid, owed):
            return (
                "last() pays an agent's earlier rewards again at each of its turns. Have step() first set "
                "self._cumulative_rewards[self.agent_selection] to 0."
            )
        return None
