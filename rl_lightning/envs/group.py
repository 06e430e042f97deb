"""Single envs, stepped one after another in this process.

Gymnasium's SyncVectorEnv would do, but it cannot leave a finished env idle, and it casts every env's info to the
first one's dtype, so that a 0 in env 0 turns a 0.7 in env 1 into 0.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random import RandomState

from rl_lightning.envs.base import MASKS_COME_AND_GO, Envs, Step, blame, check_arrival, check_step, given_mask
from rl_lightning.envs.identity import describe_env
from rl_lightning.envs.layers import layers, owner
from rl_lightning.envs.multi_agent import TeamEnv
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError, EnvError


class EnvGroup(Envs):
    """A list of envs with the same spaces.

    Args:
        envs: The environments, which the group closes.
        drop: Observation entries to leave out.
        first_index: The number by which errors call the first env.
    """

    def __init__(self, envs: Sequence[gym.Env], drop: Sequence[str] = (), first_index: int = 0) -> None:
        self.envs = list(envs)
        self.num_envs = len(envs)
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ConfigError("The env callable returned the same object twice. It must make a new env each time.")
        first = envs[0]
        team = next((layer.team for layer in layers(first) if isinstance(layer, TeamEnv)), None)
        self.spaces = Spaces.of_team(team) if team else Spaces.of(first.observation_space, first.action_space, drop)
        self.identity, self._first_index = describe_env(first), first_index
        # Those whose reset has drawn from the global generators, or has not been seen yet.
        self._careless = set(range(len(envs)))
        self._mask_methods = [None if team else _mask_method(env) for env in envs]
        self._masked: bool | None = None if self.spaces.action.sizes else False

    def restart(self, indices: Sequence[int], seeds: Sequence[int]) -> Columns:
        columns = self._allocate()
        for index, seed in zip(indices, seeds, strict=True):
            self._reset_one(columns, index, seed)
        unchanged = np.ones(self.num_envs, bool)
        unchanged[list(indices)] = False
        check_arrival(self.spaces, columns, unchanged, self._first_index)
        return {name: column[list(indices)] for name, column in columns.items()}

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> Step:
        count = self.num_envs
        infos: list[Any] = [{}] * count
        step = Step(self._allocate(), np.zeros(count), np.zeros(count, bool), np.zeros(count, bool), infos)
        columns, reward, terminated, truncated, _ = step
        decoded = self.spaces.action.decode(actions)
        for index in range(count) if active is None else np.flatnonzero(active).tolist():
            try:
                observation, earned, ended, cut, infos[index] = self.envs[index].step(decoded[index])
                if not (type(earned) is float and type(ended) is type(cut) is bool):
                    earned, ended, cut = _scalar(earned), _scalar(ended), _scalar(cut)
                reward[index], terminated[index], truncated[index] = earned, ended, cut
                self._write(columns, index, observation, infos[index], over=ended or cut)
            except (Exception, SystemExit) as error:
                raise blame(f"Env {self._first_index + index}", error)  # noqa: B904
        over = terminated | truncated
        check_step(self.spaces, step, over if active is None else over | ~active, self._first_index)
        return step

    def _allocate(self) -> Columns:
        columns = self.spaces.observation.allocate(self.num_envs)
        if self._masked:
            columns["action_mask"] = np.ones((self.num_envs, self.spaces.action.mask_size), bool)
        return columns

    def _reset_one(self, columns: Columns, index: int, seed: int) -> None:
        try:
            result = self._reset_apart(index, seed) if index in self._careless else self.envs[index].reset(seed=seed)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise EnvError("reset() must return (observation, info), as Gymnasium envs do")
            self._write(columns, index, result[0], result[1], over=False)
        except (Exception, SystemExit) as error:
            raise blame(f"Env {self._first_index + index}", error)  # noqa: B904

    def _reset_apart(self, index: int, seed: int) -> Any:
        """What a reset draws from `random` or `np.random` follows from its seed too, so that it can be replayed."""
        outer = random.getstate(), np.random.get_state()
        try:
            random.seed(seed)
            np.random.seed(seed)
            result = self.envs[index].reset(seed=seed)
            if (random.random(), np.random.random()) == (random.Random(seed).random(), RandomState(seed).random()):
                self._careless.discard(index)
            return result
        finally:
            random.setstate(outer[0])
            np.random.set_state(outer[1])

    def _write(self, columns: Columns, index: int, observation: Any, info: dict[str, Any], over: bool) -> None:
        self.spaces.observation.write(columns, index, observation)
        if not self.spaces.action.sizes:
            return
        mask = given_mask(observation, info)
        if mask is None and not over and (method := self._mask_methods[index]):
            mask = method()
        if self._masked is None:
            self._masked = mask is not None
            columns.update(self._allocate() | columns)
        if mask is not None and self._masked:
            columns["action_mask"][index] = self.spaces.action.flatten_mask(mask)
        elif not over and (self._masked or mask is not None):
            raise EnvError(MASKS_COME_AND_GO)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[bool, list[Any]]:
        results = []
        for env in self.envs:
            found = getattr(owner(env, name), name)
            results.append(found(*args, **kwargs) if callable(found) else found)
        return callable(found), results

    def apply(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        return [function(self.envs[index], *own) for index, own in arguments.items()]

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _mask_method(env: gym.Env) -> Callable[[], Any] | None:
    return next((layer.action_masks for layer in layers(env) if hasattr(layer, "action_masks")), None)


def _scalar(value: Any) -> Any:
    """Envs with an action of shape (1,) often return rewards and flags of that shape too."""
    if type(value) not in (np.ndarray, list, tuple):
        return value
    if np.size(value) != 1:
        raise EnvError(
            f"step() gave {value!r:.60} where one value belongs. For several agents, set multi_agent to true"
        )
    return np.asarray(value).item()
