"""A multi-agent env's answers by agent, whether it is PettingZoo's, has Tuple spaces, or speaks SMAC's dialect."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning.envs.answers import as_numbers, one_number, read_reset, read_step
from rl_lightning.envs.layers import has, layers
from rl_lightning.envs.masks import final_mask, given_mask, mask_method
from rl_lightning.envs.team import by_agent
from rl_lightning.errors import ConfigError, EnvError

# Asking for dict first spares nearly every call the slow check.
_MAPPINGS = (dict, Mapping)
# RLlib's key for all agents together.
ALL = "__all__"


def is_pettingzoo(env: Any) -> bool:
    """PettingZoo need not be installed: its envs can exist only once it is imported."""
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv)


def is_turn_based(env: Any) -> bool:
    return is_pettingzoo(env) and isinstance(env, sys.modules["pettingzoo"].AECEnv)


def has_tuple_of_agents(env: gym.Env, multi_agent: bool | None) -> bool:
    """A Tuple may as well be one agent's hybrid action, so unless told, only an env that counts its agents has them."""
    pair = env.observation_space, env.action_space
    lengths = {len(space) if isinstance(space, spaces.Tuple | list) else 0 for space in pair}
    fits = len(lengths) == 1 and 0 not in lengths
    if multi_agent and not fits:
        raise ConfigError("multi_agent needs a PettingZoo env, or Tuple spaces that both have an entry per agent.")
    if multi_agent is None:
        counts = [getattr(layer, "n_agents", None) for layer in layers(env)]
        return fits and (lengths.pop() in counts or any(has(layer, "get_avail_actions") for layer in layers(env)))
    return multi_agent


class Fates(NamedTuple):
    """What a step did to each agent, as the env told it. Those `staying` are still in the episode."""

    rewards: Any
    terminated: Mapping[Any, Any]
    truncated: Mapping[Any, Any]
    staying: Sequence[Any]


class Turn(NamedTuple):
    """What followed a reset or a step.

    Attributes:
        observation, info: As the env gave them.
        observations: By agent.
        present: Those who act next, or those who ran out of time and so have a future to bootstrap from.
        masks: Of those present, where they have one.
        infos: By agent, for the agents that have their own.
    """

    observation: Any
    info: Any
    observations: Mapping[Any, Any]
    present: Sequence[Any]
    masks: dict[Any, Any]
    infos: Mapping[Any, Any]
    rewards: Sequence[float] = ()
    terminated: bool = False
    truncated: bool = False
    fates: Fates | None = None


class Agents:
    """The team's episode lasts until no agent is left. It is truncated if any of the last ones was.

    Attributes:
        names: Every agent that may play. Those of an env with Tuple spaces are numbered.
    """

    def __init__(self, env: Any) -> None:
        self._env, self.as_tuples = env, isinstance(env, gym.Env)
        if not self.as_tuples and not getattr(env, "possible_agents", None):
            env.reset(seed=0)
        listed = range(len(env.action_space)) if self.as_tuples else getattr(env, "possible_agents", None) or env.agents
        self.names = list(listed)
        self._mask_method = mask_method(env)
        parameters = inspect.signature(self._mask_method).parameters if inspect.ismethod(self._mask_method) else {}
        self._asks_each = any(
            each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters.values()
        )

    def space(self, kind: str, agent: Any) -> Any:
        """An agent's `observation_space` or `action_space`."""
        return getattr(self._env, kind)[agent] if self.as_tuples else getattr(self._env, kind)(agent)

    @property
    def playing(self) -> Sequence[Any]:
        return self.names if self.as_tuples else self._env.agents

    def masked(self) -> set[Any]:
        """The agents that may have an action mask, as far as their spaces and an episode's start can tell."""
        known = {name: self.space("observation_space", name) for name in self.names}
        found = {name for name, own in known.items() if isinstance(own, spaces.Dict) and "action_mask" in own.spaces}
        return set(self.names) if self._mask_method or len(found) == len(known) else self._masked_beside(found)

    def _masked_beside(self, declared: set[Any]) -> set[Any]:
        turn = self.reset(0)
        # Those who are yet to act may be given theirs only then.
        waiting = set(self.names).difference(turn.present) if turn.masks.keys() - declared else set()
        return declared | waiting | set(turn.masks)

    def reset(self, seed: int | None) -> Turn:
        answer = read_reset(self._env.reset(seed=seed))
        return Turn(*answer, *self._read(*answer, self.playing))

    def step(self, actions: Any) -> Turn:
        observation, rewards, terminations, truncations, info = read_step(self._env.step(actions))
        ended, cut = self._flags("terminated", terminations), self._flags("truncated", truncations)
        for flags in (ended, cut):
            if flags.pop(ALL, False):
                left = [agent for agent in self.playing or actions if not (ended.get(agent) or cut.get(agent))]
                flags.update(dict.fromkeys(left, True))
        present = [agent for agent in self.playing if not (ended.get(agent) or cut.get(agent))]
        stopped = [] if present else [agent for agent, flag in cut.items() if flag and not ended.get(agent)]
        outcome = _rewards(rewards), not present and not stopped, bool(stopped), Fates(rewards, ended, cut, present)
        return Turn(observation, info, *self._read(observation, info, present or stopped, bool(stopped)), *outcome)

    def _flags(self, name: str, flags: Any) -> dict[Any, Any]:
        if isinstance(flags, _MAPPINGS):
            return dict(flags)
        values = as_numbers(f"step()'s {name}", flags).ravel().tolist()
        return {ALL: values[0]} if len(values) == 1 else dict(by_agent(self.names, values))

    def _read(
        self, observation: Any, info: Any, present: Sequence[Any], is_final: bool = False
    ) -> tuple[Any, Any, Any, Any]:
        """A turn's `observations`, `present`, `masks` and `infos`."""
        observations, masks = by_agent(self.names, observation) if present else {}, {}
        infos = {} if self.as_tuples and isinstance(info, _MAPPINGS) else by_agent(self.names, info)
        for agent in present:
            if agent not in observations:
                need = "was truncated, and needs a final" if is_final else "is playing, and needs an"
                raise EnvError(f"the agent {agent!r} {need} observation, but only {list(observations)} have one")
            if (mask := given_mask(observations[agent], infos.get(agent))) is not None:
                masks[agent] = mask
        if present and not masks and (joint := self._joint_masks(info, present, is_final)):
            masks = {agent: joint[agent] for agent in present if joint.get(agent) is not None}
        return observations, present, masks, infos

    def _joint_masks(self, info: Any, present: Sequence[Any], is_final: bool) -> Mapping[Any, Any]:
        masks, method = given_mask(None, info) if isinstance(info, _MAPPINGS) else None, self._mask_method
        if masks is None and method:
            ask = (lambda: {agent: method(agent) for agent in present}) if self._asks_each else method
            masks = final_mask(ask) if is_final else ask()
        if masks is None or (is_final and not len(masks)):
            return {}
        if not isinstance(masks, Mapping) and np.ndim(masks[0]) == 0 and len(masks) % len(self.names) == 0:
            masks = np.reshape(masks, (len(self.names), -1))
        masks = by_agent(self.names, masks)
        if strangers := [name for name in masks if name not in self.names]:
            raise EnvError(f"there is an action mask for {strangers[0]!r}, which is none of the agents {self.names}")
        return masks


def _rewards(rewards: Any) -> Sequence[float]:
    if not isinstance(rewards, _MAPPINGS):
        return as_numbers("step()'s reward", rewards).ravel().tolist()
    own = [reward for agent, reward in rewards.items() if agent != ALL] or rewards.values()
    return [reward if type(reward) is float else one_number("reward", reward) for reward in own]
