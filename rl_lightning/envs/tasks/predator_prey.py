"""The predator-prey task of Weighted QMIX (Rashid et al., 2020, arXiv:2006.10800)."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.lib.stride_tricks import sliding_window_view
from pettingzoo import ParallelEnv

from rl_lightning import checks
from rl_lightning.errors import ConfigError

RIGHT, DOWN, LEFT, UP, STAY, CATCH = range(6)
PREDATORS, PREY = 0, 1
# The paper's third kind of animal never appears, but its networks have the inputs.
_CHANNELS = 3


class PredatorPrey(ParallelEnv):
    """Catching a prey takes two predators at once, and trying alone is punished.

    Predators move first, in random order, and occupied cells block them. Then each prey, in random order, is
    caught, which removes it and its catchers, or steps to a free cell. A predator sees the cells around it, but no
    walls. The team's reward is shared equally by the predators that acted.

    Args:
        size: The grid's side.
        predators: How many agents there are.
        prey: How many prey there are.
        sight: How many cells a predator sees in each direction.
        capture_reward: The team's reward for a catch.
        penalty: What it loses when a predator tries to catch a prey alone.
        max_steps: Where episodes are truncated.
    """

    metadata = {"name": "predator_prey_v0"}  # noqa: RUF012

    def __init__(
        self,
        size: int = 10,
        predators: int = 8,
        prey: int = 8,
        sight: int = 2,
        capture_reward: float = 10.0,
        penalty: float = 2.0,
        max_steps: int = 200,
    ) -> None:
        self.size, self.sight = checks.count("size", size, maximum=256), checks.count("sight", sight, 0, 256)
        self.num_prey, self.max_steps = checks.count("prey", prey), checks.count("max_steps", max_steps)
        self.capture_reward = checks.number("capture_reward", capture_reward)
        self.penalty = checks.number("penalty", penalty, 0)
        if checks.count("predators", predators) + self.num_prey > self.size**2:
            raise ConfigError(f"{predators} predators and {prey} prey do not fit on a {size}×{size} grid. Raise size.")
        self.possible_agents = [f"predator_{index}" for index in range(int(predators))]
        side = 2 * self.sight + 1
        self.state_space = spaces.MultiBinary(self.size**2 * _CHANNELS)
        window = spaces.MultiBinary(side**2 * _CHANNELS)
        self._observation_space = spaces.Dict(observation=window, action_mask=spaces.MultiBinary(6))
        self._action_spaces = {agent: spaces.Discrete(6) for agent in self.possible_agents}
        self._rng = np.random.default_rng()

        # Cells are numbered row by row. A move off the grid leads back to the same cell.
        cells = np.arange(self.size**2).reshape(self.size, self.size)
        edged = np.pad(cells, 1, "edge")
        targets = np.stack([edged[1:-1, 2:], edged[2:, 1:-1], edged[1:-1, :-2], edged[:-2, 1:-1]], -1).reshape(-1, 4)
        self._targets: list[list[int]] = targets.tolist()
        self._masks = np.ones((cells.size, 6), np.int8)
        self._masks[:, :STAY] = targets != cells.reshape(-1, 1)
        # What lies beyond the walls is one more cell, which is always empty.
        beyond = np.pad(cells, self.sight, constant_values=cells.size)
        self._windows = sliding_window_view(beyond, (side, side)).reshape(cells.size, -1)

    def observation_space(self, agent: str) -> spaces.Dict:
        return self._observation_space

    def action_space(self, agent: str) -> spaces.Discrete:
        return self._action_spaces[agent]

    def state(self) -> np.ndarray:
        return self._grid[:-1].ravel()

    def render(self) -> np.ndarray:
        """A pixel for each cell: predators are red, and prey green."""
        return 255 * self._grid[:-1].reshape(self.size, self.size, _CHANNELS).astype(np.uint8)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents, self._time = list(self.possible_agents), 0
        cells = self._rng.choice(self.size**2, len(self.agents) + self.num_prey, replace=False).tolist()
        self.predator_cells = dict(zip(self.agents, cells, strict=False))
        self.prey_cells = cells[len(self.agents) :]
        return self._observe(self.predator_cells), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> Any:
        acting, predators = self.agents, self.predator_cells
        occupied = {*predators.values(), *self.prey_cells}
        for index in self._rng.permutation(len(acting)).tolist():
            agent = acting[index]
            move = int(actions[agent])
            if move < STAY and (target := self._targets[predators[agent]][move]) not in occupied:
                occupied ^= {predators[agent], target}
                predators[agent] = target
        last_cells = dict(predators)
        reward = self._resolve_prey({predators[each]: each for each in acting if actions[each] == CATCH}, occupied)

        self._time += 1
        terminations = {agent: agent not in predators or not self.prey_cells for agent in acting}
        is_late = self._time >= self.max_steps
        self.agents = [] if is_late else [agent for agent in acting if not terminations[agent]]
        rewards, truncations = dict.fromkeys(acting, reward / len(acting)), dict.fromkeys(acting, is_late)
        return self._observe(last_cells), rewards, terminations, truncations, {agent: {} for agent in acting}

    def _resolve_prey(self, catchers: dict[int, str], occupied: set[int]) -> float:
        reward, survivors = 0.0, []
        draws = self._rng.random(len(self.prey_cells)).tolist()
        for index in self._rng.permutation(len(draws)).tolist():
            cell = self.prey_cells[index]
            around = [each for each in self._targets[cell] if each in catchers]
            if len(around) >= 2:
                reward += self.capture_reward
                occupied -= {cell, *around}
                for each in around:
                    del self.predator_cells[catchers.pop(each)]
                continue
            reward -= self.penalty * len(around)
            if free := [each for each in self._targets[cell] if each not in occupied]:
                occupied ^= {cell, (cell := free[int(draws[index] * len(free))])}
            survivors.append(cell)
        self.prey_cells = survivors
        return reward

    def _observe(self, cells: dict[str, int]) -> dict[str, Any]:
        self._grid = np.zeros((self.size**2 + 1, _CHANNELS), np.int8)
        self._grid[list(self.predator_cells.values()), PREDATORS] = 1
        self._grid[self.prey_cells, PREY] = 1
        places, prey = list(cells.values()), set(self.prey_cells)
        windows = self._grid[self._windows[places]].reshape(len(places), -1)
        masks = self._masks[places]
        masks[:, CATCH] = [not prey.isdisjoint(self._targets[cell]) for cell in places]
        return {agent: {"observation": windows[i], "action_mask": masks[i]} for i, agent in enumerate(cells)}
