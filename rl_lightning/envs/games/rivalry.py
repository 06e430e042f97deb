"""Notices agents that were taken for a team, and are paid as rivals."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from rl_lightning.envs.agents import ALL, Turn
from rl_lightning.errors import ConfigError

# Steps or episodes that paid one agent and charged another: enough for a warning, and for a refusal within an episode.
_SUSPECT, _CERTAIN = 3, 20
_ROUNDING = 1e-6
_MEND = "Set team_reward to own, so that each agent learns from its own, or to sum if they are one team"


class Rivalry:
    """Watches the rewards, until they are too alike for rivals'. A loser may pay long before the winner is paid."""

    def __init__(self) -> None:
        self._opposed_steps = self._opposed_episodes = 0
        self._steps_cancel = self._episodes_cancel = True
        self._returns: dict[Any, float] = defaultdict(float)

    def start_episode(self) -> None:
        self._returns.clear()

    def goes_on(self, turn: Turn) -> bool:
        """Returns whether there is more to watch for."""
        paid, is_over = [reward for reward in turn.rewards if reward], turn.terminated or turn.truncated
        if paid:
            if len(paid) > 1 and not _are_opposed(paid):
                return False
            self._opposed_steps += len(paid) > 1
            self._steps_cancel &= _cancel(paid)
            given = turn.fates and turn.fates.rewards
            agents = [name for name in given if name != ALL] if isinstance(given, Mapping) else range(len(turn.rewards))
            for agent, reward in zip(agents, turn.rewards, strict=False):
                self._returns[agent] += reward
        if is_over:
            self._opposed_episodes += _are_opposed(self._returns.values())
            self._episodes_cancel &= _cancel(self._returns.values())
        is_certain = self._steps_cancel and self._opposed_steps >= (1 if is_over else _CERTAIN)
        if is_certain or (self._episodes_cancel and self._opposed_episodes >= _SUSPECT):
            raise ConfigError(f"the agents' rewards cancel, so as a team they would always earn 0. {_MEND}")
        if not self._steps_cancel and self._opposed_steps >= _SUSPECT:
            warnings.warn(f"Some agents lose whenever others gain, yet they learn as a team. {_MEND}.", stacklevel=1)
            return False
        return True


def _are_opposed(rewards: Collection[float]) -> bool:
    return min(rewards, default=0) < 0 < max(rewards, default=0)


def _cancel(rewards: Collection[float]) -> bool:
    return abs(sum(rewards)) <= _ROUNDING * sum(map(abs, rewards))
