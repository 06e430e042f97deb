"""Single envs, stepped one after another in this process.

Gymnasium's SyncVectorEnv would do, but it cannot leave a finished env idle, and it casts every env's info to the
first one's dtype, so that a 0 in env 0 turns a 0.7 in env 1 into 0.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rl_lightning.envs.answers import FINAL_KEYS, RESET, STEP, blame, one_number, read_reset, read_step
from rl_lightning.envs.base import MAX_REWARD, Envs, Step, check_arrival, check_copy, check_rewards
from rl_lightning.envs.identity import describe_env
from rl_lightning.envs.isolation import Isolation
from rl_lightning.envs.layers import changes_observations, layers, owner
from rl_lightning.envs.masks import MASKS_COME_AND_GO, final_mask, given_mask, mask_method
from rl_lightning.envs.multi_agent import TeamEnv
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError, EnvError


class EnvGroup(Envs):
    """A list of envs with the same spaces.

    Args:
        envs: The environments, which the group closes.
        isolation: What made them.
        drop: Observation entries to leave out.
        first_index: The number by which errors call the first env.
    """

    def __init__(
        self, envs: Sequence[gym.Env], isolation: Isolation, drop: Sequence[str] = (), first_index: int = 0
    ) -> None:
        self.envs, self._isolation = list(envs), isolation
        self.num_envs = len(envs)
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ConfigError("The env callable returned the same object twice. It must make a new env each time.")
        self.spaces = _spaces_of(envs[0], drop)
        for index, env in enumerate(envs[1:], first_index + 1):
            check_copy(self.spaces, _spaces_of(env, drop), first_index, index)
        self.identity, self._first_index = describe_env(envs[0]), first_index
        self._mask_methods = [None if self.spaces.team else mask_method(env) for env in envs]
        self._masked: bool | None = None if self.spaces.action.sizes else False
        # Most envs give an array of floats and nothing else, for which `_write` would take half as long as they do.
        self._bare = None if any(self._mask_methods) else self.spaces.observation.bare

    def restart(self, indices: Sequence[int], seeds: Sequence[int]) -> Columns:
        columns = self._allocate()
        for index, seed in zip(indices, seeds, strict=True):
            try:
                self._write(columns, index, *read_reset(self._isolation.reset(index, self.envs[index], seed)))
            except (Exception, SystemExit) as error:
                raise blame(f"Env {self._first_index + index}", error, RESET)  # noqa: B904
        # The other envs' rows are blank, and their masks allow everything.
        check_arrival(self.spaces, columns, None, self._first_index)
        return {name: column.take(indices, 0) for name, column in columns.items()}

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> Step:
        count = self.num_envs
        infos: list[Any] = [{}] * count
        step = Step(self._allocate(), np.zeros(count), np.zeros(count, bool), np.zeros(count, bool), infos)
        (columns, reward, terminated, truncated, _), is_sound = step, True
        decoded, is_apart = self.spaces.action.decode(actions), self._isolation.begin_step()
        bare = self._bare if self._masked is False else None
        for index in range(count) if active is None else np.flatnonzero(active).tolist():
            try:
                env, action = self.envs[index], decoded[index]
                answer = self._isolation.run(index, env.step, action) if is_apart else env.step(action)
                observation, earned, ended, cut, info = read_step(answer)
                if not (isinstance(earned, float) and type(ended) is type(cut) is bool):
                    earned, ended = float(one_number("reward", earned)), one_number("terminated", ended)
                    cut = one_number("truncated", cut)
                reward[index], infos[index] = earned, info
                is_sound = is_sound and abs(earned) <= MAX_REWARD
                if ended or cut:
                    terminated[index], truncated[index] = ended, cut
                    self._write_final(columns, index, observation, info, ended)
                elif bare and type(observation) is np.ndarray and observation.shape == bare.shape and not info:
                    columns[bare.name][index] = observation
                else:
                    self._write(columns, index, observation, info)
            except (Exception, SystemExit) as error:
                raise blame(f"Env {self._first_index + index}", error, STEP)  # noqa: B904
        if not is_sound:
            check_rewards(reward, self._first_index)
        # An idle env's mask allows everything.
        check_arrival(self.spaces, columns, terminated | truncated if self._masked else None, self._first_index)
        return step

    def _allocate(self) -> Columns:
        columns = self.spaces.observation.allocate(self.num_envs)
        if self._masked:
            columns["action_mask"] = np.ones((self.num_envs, self.spaces.action.mask_size), bool)
        return columns

    def _write(self, columns: Columns, index: int, observation: Any, info: Mapping[str, Any]) -> None:
        self.spaces.observation.write(columns, index, observation)
        if not self.spaces.action.sizes:
            return
        mask = given_mask(observation, info) if info or type(observation) is not np.ndarray else None
        if mask is None and (method := self._mask_methods[index]):
            mask = self._isolation.run(index, method)
        if self._masked is None:
            self._masked = mask is not None
            columns.update(self._allocate() | columns)
        if self._masked is (mask is None):
            raise EnvError(MASKS_COME_AND_GO)
        if mask is not None:
            columns["action_mask"][index] = self.spaces.action.flatten_mask(mask)

    def _write_final(self, columns: Columns, index: int, observation: Any, info: Mapping[str, Any], ended: Any) -> None:
        """It needs no mask. An env that has started anew by itself has left it in its info."""
        method = None if ended else self._mask_methods[index]
        for key in FINAL_KEYS if info else ():
            if info.get(key) is not None and not changes_observations(self.envs[index]):
                observation, info, method = info[key], {}, None
        self.spaces.observation.write(columns, index, observation)
        if self._masked:
            mask = given_mask(observation, info)
            mask = self._isolation.run(index, final_mask, method) if mask is None and method else mask
            if mask is not None:
                columns["action_mask"][index] = self.spaces.action.flatten_mask(mask)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[bool, list[Any]]:
        results = []
        for index, env in enumerate(self.envs):
            found = getattr(owner(env, name), name)
            results.append(self._isolation.call(index, found, args, kwargs) if callable(found) else found)
        return callable(found), results

    def apply(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        return [function(self.envs[index], *own) for index, own in arguments.items()]

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _spaces_of(env: gym.Env, drop: Sequence[str]) -> Spaces:
    team = next((layer.team for layer in layers(env) if isinstance(layer, TeamEnv)), None)
    return Spaces.of_team(team) if team else Spaces.of(env.observation_space, env.action_space, drop)
