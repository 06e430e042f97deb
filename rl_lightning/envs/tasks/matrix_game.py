"""A one-step cooperative game."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from rl_lightning.errors import ConfigError

# The best joint action is surrounded by the worst, so no monotonic mixer can represent it (Son et al., 2019).
NON_MONOTONIC = ((8, -12, -12), (-12, 0, 0), (-12, 0, 0))


class MatrixGame(ParallelEnv):
    """The agents act once, seeing nothing, and share a payoff equally.

    Args:
        payoff: The team's payoff for each joint action, with one axis per agent.
    """

    metadata = {"name": "matrix_game_v0"}  # noqa: RUF012

    def __init__(self, payoff: Sequence[Any] = NON_MONOTONIC) -> None:
        try:
            self.payoff = np.array(payoff, np.float64, ndmin=1)
        except (TypeError, ValueError):
            self.payoff = np.zeros(0)
        if not self.payoff.size or not np.isfinite(self.payoff).all():
            raise ConfigError("payoff must be a table of numbers with an axis per agent, such as [[1, 0], [0, 2]].")
        self.possible_agents = [f"agent_{index}" for index in range(self.payoff.ndim)]
        self.state_space = spaces.Box(0, 1, (1,))
        self._action_spaces = dict(zip(self.possible_agents, map(spaces.Discrete, self.payoff.shape), strict=True))

    def observation_space(self, agent: str) -> spaces.Box:
        return self.state_space

    def action_space(self, agent: str) -> spaces.Discrete:
        return self._action_spaces[agent]

    def state(self) -> np.ndarray:
        return np.ones(1, np.float32)

    def _for_all(self, make: Any) -> dict[str, Any]:
        return {agent: make() for agent in self.possible_agents}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self.agents = list(self.possible_agents)
        return self._for_all(self.state), self._for_all(dict)

    def step(self, actions: dict[str, Any]) -> Any:
        share = float(self.payoff[tuple(actions[agent] for agent in self.agents)]) / len(self.agents)
        rewards, terminations, truncations = (dict.fromkeys(self.agents, value) for value in (share, True, False))
        self.agents = []
        return self._for_all(self.state), rewards, terminations, truncations, self._for_all(dict)
