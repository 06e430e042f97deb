"""Several agents as one env with a team reward."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning.envs.agents import Agents, Turn
from rl_lightning.envs.answers import FINAL_KEYS, as_numbers
from rl_lightning.envs.games.rivalry import Rivalry
from rl_lightning.envs.layers import has, layers
from rl_lightning.envs.masks import MASK_KEYS
from rl_lightning.envs.smac import speaks_smac
from rl_lightning.envs.spaces import without_entries
from rl_lightning.envs.team import Team
from rl_lightning.errors import ConfigError, EnvError

# They hold one agent's values, which would be taken for the joint ones.
_NOT_JOINT = frozenset((*MASK_KEYS, *FINAL_KEYS))


class TeamEnv(gym.Env):
    """Joins what `Agents` reads.

    Args:
        env: A PettingZoo parallel env, or a Gymnasium env with Tuple spaces.
        drop: Entries to leave out of each agent's observation.
        team_reward: Whether the team earns the `sum` or the `mean` of its agents' rewards. By default the sum,
            unless the rewards show them to be rivals.
        use_state: Whether to ask the env for its global state.
    """

    def __init__(
        self, env: Any, drop: Sequence[str] = (), team_reward: str | None = None, use_state: bool = True
    ) -> None:
        self.env, self._averages = env, team_reward == "mean"
        agents = self._agents = self.read_agents(env)
        self._rivalry = None if team_reward else Rivalry()
        self._masked_agents: set[Any] = set()
        observations = {name: without_entries(agents.space("observation_space", name), drop) for name in agents.names}
        actions = {name: agents.space("action_space", name) for name in agents.names}
        state_size = self._find_state() if use_state else 0
        self.team = Team(observations, actions, state_size, agents.as_tuples, plain_ints=speaks_smac(env))
        self.observation_space = self.team.observation_space
        self.action_space = self.team.vector_space(len(self.team))

    @staticmethod
    def read_agents(env: Any) -> Agents:
        return Agents(env)

    def _find_state(self) -> int:
        """The size of what the outermost `state()` gives, or else `get_state()`, or 0 if neither does."""
        stack = layers(self.env)
        declared = (getattr(layer, "state_space", None) for layer in stack)
        space = self._state_space = next((space for space in declared if isinstance(space, gym.Space)), None)
        self._state_is_numbers = isinstance(space, spaces.Box | spaces.MultiBinary)
        self._state_is_image = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.flat[0] == 255
        for name in ("state", "get_state"):
            methods = [method for layer in stack if has(layer, name) and callable(method := getattr(layer, name))]
            # PettingZoo's own only pass the call on, or raise.
            if any(not getattr(method, "__module__", "").startswith("pettingzoo.utils") for method in methods):
                self._state: Callable[[], Any] = methods[0]
                if self._state_space is not None:
                    return spaces.flatdim(self._state_space)
                self.env.reset(seed=0)
                # A `get_state` may as well be a simulator's snapshot.
                with suppress(NotImplementedError, *(TypeError, EnvError) if name == "get_state" else ()):
                    return self._measure_state(name)
        return 0

    def _measure_state(self, name: str) -> int:
        state = self._state()
        try:
            return 0 if state is None else len(_flat(state))
        except EnvError as error:
            if name == "get_state":
                raise
            raise ConfigError(f"{error}. Mend state(), or set use_global_state to false.") from None

    def _read_state(self) -> np.ndarray:
        state, space = self._state(), self._state_space
        if space is not None and not self._state_is_numbers:
            state = spaces.flatten(space, state)
        if len(flat := _flat(state)) != self.team.state_size:
            source = "it had at first" if space is None else "its state_space has"
            raise EnvError(f"the global state has {len(flat)} values, but {source} {self.team.state_size}")
        return flat / 255 if self._state_is_image else flat

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._rivalry:
            self._rivalry.start_episode()
        return self._joint(self._agents.reset(seed))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        turn = self._agents.step(self.team.split(action, self._agents.playing))
        reward = float(np.add.reduce(turn.rewards)) / (max(1, len(turn.rewards)) if self._averages else 1)
        if self._rivalry and not self._rivalry.goes_on(turn):
            self._rivalry = None
        observation, info = self._joint(turn)
        return observation, reward, turn.terminated, turn.truncated, info

    def _joint(self, turn: Turn) -> tuple[Any, dict[str, Any]]:
        team, observations = self.team, {agent: turn.observations[agent] for agent in turn.present}
        joint = team.join(observations, turn.masks, self._read_state() if team.state_size and turn.present else None)
        self._masked_agents.update(turn.masks)
        if team.sizes and self._masked_agents and self._masked_agents.isdisjoint(turn.present):
            joint["action_mask"] = team.legal.ravel()
        # A figure goes by its agent's name, or alone for the first agent's.
        first = next((each for each in turn.infos.values() if isinstance(each, dict)), {})
        whole = turn.info if isinstance(turn.info, dict) else turn.infos
        return joint, {str(name): value for name, value in {**first, **whole}.items() if name not in _NOT_JOINT}

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _flat(state: Any) -> np.ndarray:
    parts = list(state.values()) if isinstance(state, dict) else state
    if isinstance(parts, (list, tuple)) and not all(map(np.isscalar, parts)):
        return np.concatenate([_flat(part) for part in parts])
    return as_numbers("The global state", parts).ravel()
