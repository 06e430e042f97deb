"""Notices agents that were taken for a team, and are paid as rivals."""

import warnings
from collections.abc import Sequence

from rl_lightning.errors import ConfigError

# Steps that paid one agent and charged another: enough for a warning, and for a refusal within an episode.
_SUSPECT, _CERTAIN = 3, 20
_ROUNDING = 1e-6
_MEND = "Set team_reward to own, so that each agent learns from its own, or to sum if they are one team"


class Rivalry:
    """Watches each step's rewards, until two agents have been paid or charged together."""

    def __init__(self) -> None:
        self._opposed, self._always_cancel = 0, True

    def goes_on(self, rewards: Sequence[float], is_over: bool) -> bool:
        """Returns whether there is more to watch for."""
        paid = [reward for reward in rewards if reward]
        if len(paid) > 1 and min(paid) < 0 < max(paid):
            self._opposed += 1
        elif len(paid) > 1:
            return False
        self._always_cancel &= abs(sum(paid)) <= _ROUNDING * sum(map(abs, paid))
        if self._always_cancel and self._opposed >= (1 if is_over else _CERTAIN):
            raise ConfigError(f"the agents' rewards cancel, so as a team they would always earn 0. {_MEND}")
        if not self._always_cancel and self._opposed >= _SUSPECT:
            warnings.warn(f"Some agents lose whenever others gain, yet they learn as a team. {_MEND}.", stacklevel=1)
            return False
        return True
