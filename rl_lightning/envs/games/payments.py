"""Compares what a turn-based env pays through `last()`, which is all that is learned from, with its `rewards`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_lightning.errors import EnvError

# An env that has paid rightly so often is taken at its word.
_AUDITED_PAYMENTS = 500


class Audit:
    """It names only the faults that cannot be meant, since an env need not keep `rewards` up at all."""

    def __init__(self) -> None:
        # For each payment: its amount, what was earned since the agent's last move, by that move, and in the episode.
        self._payments: list[tuple[float, float, float, float]] = []
        self.begin()

    def begin(self) -> None:
        self._owed, self._own, self._earned, self._latest = (defaultdict[Any, float](float) for _ in range(4))

    def note_step(self, mover: Any, rewards: Mapping[Any, Any]) -> None:
        self._owed.pop(mover, None)
        # One that is left over from the step before need not be meant again.
        own = float(np.sum(rewards.get(mover, 0)))
        self._own[mover] = own if own != self._latest[mover] else 0.0
        for agent, reward in rewards.items():
            self._latest[agent] = float(np.sum(reward))
            for account in (self._owed, self._earned):
                account[agent] += self._latest[agent]

    def note_payment(self, agent: Any, amount: float) -> None:
        self._payments.append((amount, self._owed[agent], self._own[agent], self._earned[agent]))

    def goes_on(self, is_over: bool) -> bool:
        """Judges at an episode's end, and a last time. Returns whether there is more to watch for."""
        if (is_last := len(self._payments) >= _AUDITED_PAYMENTS) or is_over:
            paid, owed, own, earned = np.reshape(self._payments, (-1, 4)).T
            if owed.any() and not paid.any():
                raise EnvError(
                    "env.rewards holds rewards, but last() never pays any, so nothing would be learned. End step() "
                    "with self._accumulate_rewards()"
                )
            if np.allclose(paid, earned) and not np.allclose(paid, owed):
                raise EnvError(
                    "last() pays an agent's earlier rewards again at each of its turns. Have step() first set "
                    "self._cumulative_rewards[self.agent_selection] to 0"
                )
            if ((paid == 0) & (own != 0) & (owed == own)).any() and np.allclose(paid, owed - own):
                raise EnvError(
                    "last() never pays an agent for its own move. Have step() set its self._cumulative_rewards to 0 "
                    "before self._accumulate_rewards(), and not after"
                )
        return not is_last
