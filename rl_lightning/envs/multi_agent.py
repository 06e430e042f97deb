"""PettingZoo parallel envs, and Gymnasium envs with a Tuple entry per agent, as one env with a team reward."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning.envs.base import given_mask
from rl_lightning.envs.spaces import without_entries
from rl_lightning.envs.team import Team
from rl_lightning.errors import ConfigError


def is_pettingzoo(env: Any) -> bool:
    """Raises for a turn-based env. PettingZoo need not be installed: its envs can exist only once it is imported."""
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.AECEnv):
        raise ConfigError(
            "The env is turn-based (an AECEnv), and these algorithms need all agents to act at once. "
            "Use its parallel_env, if it has one."
        )
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv)


def has_tuple_of_agents(env: gym.Env, multi_agent: bool | None) -> bool:
    """A Tuple may as well be one agent's hybrid action, so unless told, only an env that counts its agents has them."""
    pair = env.observation_space, env.action_space
    lengths = {len(space) if isinstance(space, spaces.Tuple) else 0 for space in pair}
    fits = len(lengths) == 1 and 0 not in lengths
    if multi_agent and not fits:
        raise ConfigError("multi_agent needs a PettingZoo env, or Tuple spaces that both have an entry per agent.")
    if multi_agent is None:
        return fits and getattr(env.unwrapped, "n_agents", None) in lengths
    return multi_agent


class TeamEnv(gym.Env):
    """The team's episode lasts until no agent is left. It is truncated if any of the last ones was.

    Args:
        env: A PettingZoo parallel env, or a Gymnasium env with Tuple spaces.
        drop: Entries to leave out of each agent's observation.
        team_reward: Whether the team earns the `sum` or the `mean` of its agents' rewards.
        use_state: Whether to ask the env for its global state.
    """

    def __init__(self, env: Any, drop: Sequence[str] = (), team_reward: str = "sum", use_state: bool = True) -> None:
        self.env, self._averages = env, team_reward == "mean"
        as_tuples = isinstance(env, gym.Env)
        self._state = getattr(env.unwrapped if as_tuples else env, "state", None) if use_state else None
        self._state_space = getattr(env.unwrapped, "state_space", None)
        self._masked_agents: set[Any] = set()
        if as_tuples:
            observations, actions = dict(enumerate(env.observation_space)), dict(enumerate(env.action_space))
        else:
            if not (agents := getattr(env, "possible_agents", None)):
                env.reset(seed=0)
                agents = list(env.agents)
            observations = {agent: env.observation_space(agent) for agent in agents}
            actions = {agent: env.action_space(agent) for agent in agents}
        observations = {agent: without_entries(space, drop) for agent, space in observations.items()}
        self.team = Team(observations, actions, self._state_size(), as_tuples)
        self.observation_space = self.team.observation_space
        self.action_space = self.team.vector_space(len(self.team))

    def _state_size(self) -> int:
        # PettingZoo's base class has a `state` that only raises.
        if not callable(self._state) or self._state.__qualname__ == "ParallelEnv.state":
            return 0
        if self._state_space is not None:
            return spaces.flatdim(self._state_space)
        self.env.reset(seed=0)
        try:
            return int(np.size(self._state()))
        except NotImplementedError:
            return 0

    def _read_state(self) -> Any:
        state, space = self._state(), self._state_space  # type: ignore[misc]
        if isinstance(space, spaces.Box):
            return state / 255 if space.dtype == np.uint8 and space.high.flat[0] == 255 else state
        return state if space is None else spaces.flatten(space, state)

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def _playing(self) -> Sequence[Any]:
        return self.team.agents if self.team.as_tuples else self.env.agents

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._joint(observations, infos, self._playing())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, ended, cut, infos = self.env.step(self.team.split(action, self._playing()))
        if self.team.as_tuples:
            ended, cut = (dict(enumerate(np.broadcast_to(flags, len(self.team)))) for flags in (ended, cut))
        else:
            rewards = list(rewards.values())
        present = [agent for agent in self._playing() if not (ended.get(agent) or cut.get(agent))]
        # The agents that ran out of time still have a future to bootstrap from.
        stopped = [] if present else [agent for agent, flag in cut.items() if flag and not ended.get(agent)]
        terminated, truncated, present = not present and not stopped, bool(stopped), present or stopped
        rewards = np.asarray(rewards)
        reward = float(rewards.sum()) / (max(1, rewards.size) if self._averages else 1)
        observation, info = self._joint(observations, infos, present)
        return observation, reward, terminated, truncated, info

    def _joint(self, observations: Any, infos: Any, present: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        team, observations = self.team, self.team.by_agent(observations)
        observations = {agent: observations[agent] for agent in present}
        own_infos: Mapping[Any, Any] = {} if team.as_tuples else infos
        if team.as_tuples and "action_mask" in infos:
            own_infos = {agent: {"action_mask": mask} for agent, mask in team.by_agent(infos["action_mask"]).items()}
        masks = {agent: given_mask(seen, own_infos.get(agent, {})) for agent, seen in observations.items()}
        joint = team.join(observations, masks, self._read_state() if team.state_size and present else None)
        self._masked_agents.update(agent for agent, mask in masks.items() if mask is not None)
        if team.sizes and self._masked_agents and self._masked_agents.isdisjoint(present):
            joint["action_mask"] = team.legal.ravel()
        # A figure goes by its agent's name, or alone for the first agent's.
        first = next((each for each in own_infos.values() if isinstance(each, Mapping)), {})
        info = {name: value for name, value in {**first, **infos}.items() if name != "action_mask"}
        return joint, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
