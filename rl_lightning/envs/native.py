"""A Gymnasium vector env, in any of its three autoreset modes."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rl_lightning.envs.answers import FINAL_KEYS, RESET, STEP, as_numbers, blame, read_reset, read_step, several_values
from rl_lightning.envs.base import Step, check_arrival, check_rewards
from rl_lightning.envs.batched import BatchedEnvs
from rl_lightning.envs.infos import BatchedInfos, row_of
from rl_lightning.envs.isolation import Isolation
from rl_lightning.envs.layers import DECLARE_AUTORESET, changes_observations, declared_autoreset
from rl_lightning.envs.masks import MASK_METHODS, MASKS_COME_AND_GO, given_mask, mask_method
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.simulators.envpool import SeededPool
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.statistics import normalizers
from rl_lightning.envs.tape import checksums
from rl_lightning.errors import EnvError


class NativeEnvs(BatchedEnvs):
    """One that declares no autoreset mode shows it when an episode first ends.

    A final observation in its info then means that it has started anew in the same step.
    """

    def __init__(self, env: VectorEnv, isolation: Isolation, drop: Sequence[str] = ()) -> None:
        super().__init__(env, isolation)
        spaces = Spaces.of(env.single_observation_space, env.single_action_space, drop)
        self.spaces = replace(spaces, is_simulator=isinstance(env.unwrapped, SeededPool))
        self._mode = declared_autoreset(env)
        self.restarts_on_step = self._mode in (None, AutoresetMode.NEXT_STEP)
        self._mask_method = mask_method(env) or self._inner_mask_method()
        self._masked: bool | None = None
        self._current: Columns = {}
        self._presumed_restarting: np.ndarray | None = None
        self._starts: dict[int, int] = {}

    def _inner_mask_method(self) -> Callable[[], Any] | None:
        bare: Any = self.env.unwrapped
        names = (name for name in MASK_METHODS if self._holds_single_envs and all(bare.call("has_wrapper_attr", name)))
        return (lambda: list(bare.call(name))) if (name := next(names, None)) else None

    def reset(self, seeds: Sequence[int]) -> Columns:
        try:
            self._current = self._read(*read_reset(self._isolation.reset(0, self.env, seeds[0])))
        except (Exception, SystemExit) as error:
            raise blame("The vector env", error, RESET)  # noqa: B904
        check_arrival(self.spaces, self._current, None)
        self._presumed_restarting = None
        self._check_seeding(seeds[0])
        return self._current

    def _check_seeding(self, seed: int) -> None:
        """Every validation has the same seeds, so this costs no reset."""
        start = int(checksums([self._current], 1)[0, 0])
        if self._starts.setdefault(seed, start) != start and not normalizers(self.env):
            warnings.warn(
                "The vector env started differently from the same seed. If it ignores reset's seed, validations play "
                "different episodes, a resume is not exact, and a test may repeat training's starts. Seed it as it is "
                "made, with np.random.randint(2**31), which differs by run and stage.",
                stacklevel=1,
            )

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> Step:
        try:
            self._isolation.begin_step()
            answer = self._isolation.run(0, self.env.step, self.spaces.action.decode_batch(actions))
            observation, reward, terminated, truncated, info = read_step(answer)
            reward = self._by_env("reward", reward, np.float64)
            terminated, truncated = self._by_env("terminated", terminated), self._by_env("truncated", truncated)
            over, infos = terminated | truncated, BatchedInfos(info, self.num_envs)
            if self._presumed_restarting is not None:
                self._check_restarts(reward, over)
            arrival = self._current = self._read(observation, info, over)
            if (info or self._mode is not AutoresetMode.NEXT_STEP) and np.count_nonzero(over):
                arrival = self._end_episodes(infos, over, truncated & ~terminated)
        except (Exception, SystemExit) as error:
            raise blame("The vector env", error, STEP)  # noqa: B904
        check_rewards(reward)
        check_arrival(self.spaces, arrival, over)
        if self._current is not arrival:
            check_arrival(self.spaces, self._current, None)
        return Step(arrival, reward, terminated, truncated, infos)

    def _by_env(self, name: str, value: Any, dtype: Any = bool) -> np.ndarray:
        values = value if type(value) is np.ndarray else as_numbers(f"step()'s {name}", value)
        if values.size != self.num_envs:
            if values.shape[:1] == (self.num_envs,):
                raise several_values(name, values[0])
            raise EnvError(f"step()'s {name} has shape {values.shape}, but there are {self.num_envs} envs")
        return np.array(values if values.ndim == 1 else values.ravel(), dtype)

    def _end_episodes(self, infos: BatchedInfos, over: np.ndarray, cut: np.ndarray) -> Columns:
        """Leave in `_current` what the envs go on from, and return what they arrived at."""
        arrival = self._current
        if self._mode is AutoresetMode.DISABLED:
            answer = self._isolation.run(0, self.env.reset, options={"reset_mask": over.copy()})
            self._current = self._read(*read_reset(answer), ~over)
            for name, column in self._current.items():
                column[~over] = arrival[name][~over]
            return arrival
        finals = self._final_observations(infos, over)
        if finals and self._mode is not AutoresetMode.SAME_STEP and changes_observations(self.env):
            if self._mode is None:
                raise EnvError(
                    f"its observation wrapper has not seen the final observations in its info. {DECLARE_AUTORESET}"
                )
            finals = {}
        if self._mode is not AutoresetMode.SAME_STEP:
            if not finals:
                self._presume_next_step(over)
                return arrival
        elif any(index not in finals for index in np.flatnonzero(cut)):
            raise EnvError(
                "its autoreset is within the step, but it gave no final observation to bootstrap a truncated episode "
                "from. Put those into info['final_obs']"
            )
        ended = self._with_finals(finals, infos)
        # A declaration may be another env's: they write it into metadata that their classes share.
        if self._mode is None or any((ended[e.name] != arrival[e.name]).any() for e in self.spaces.observation.entries):
            self._mode, self.restarts_on_step = AutoresetMode.SAME_STEP, False
        return ended

    def _final_observations(self, infos: BatchedInfos, over: np.ndarray) -> dict[int, Any]:
        if not isinstance(holders := infos.only(FINAL_KEYS), BatchedInfos):
            return {}
        given = {index: holders.as_given(index) for index in np.flatnonzero(over).tolist()}
        return {index: info[key] for index, info in given.items() for key in FINAL_KEYS if info.get(key) is not None}

    def _with_finals(self, finals: dict[int, Any], infos: BatchedInfos) -> Columns:
        columns = {name: column.copy() for name, column in self._current.items()}
        for index, final in finals.items():
            self.spaces.observation.write(columns, index, final)
            if self._masked:
                mask = given_mask(final, infos.as_given(index).get("final_info") or {})
                columns["action_mask"][index] = True if mask is None else self.spaces.action.flatten_mask(mask)
        return columns

    def _presume_next_step(self, over: np.ndarray) -> None:
        if self._mode is None:
            self._presumed_restarting = over
            warnings.warn(
                "The vector env declares no autoreset mode and gives no final observations, so it is taken to spend "
                f"the step after an episode on resetting. {DECLARE_AUTORESET}.",
                stacklevel=1,
            )

    def _check_restarts(self, reward: np.ndarray, over: np.ndarray) -> None:
        restarting, self._presumed_restarting = self._presumed_restarting, None
        if reward[restarting].any() or over[restarting].any():
            raise EnvError(
                f"it declares no autoreset mode, and the step after an episode's end was no mere reset. "
                f"{DECLARE_AUTORESET}, and under SAME_STEP put the final observations into info['final_obs']"
            )

    def restart(self, indices: Sequence[int], seeds: Sequence[int]) -> Columns:
        return {name: column[np.asarray(indices)] for name, column in self._current.items()}

    def _read(self, observation: Any, info: Any, excused: np.ndarray | None = None) -> Columns:
        columns, action = self.spaces.observation.allocate(self.num_envs), self.spaces.action
        self.spaces.observation.write(columns, slice(None), observation)
        if not action.sizes:
            return columns
        masks = self._masks(observation, info)
        if self._masked is None:
            self._masked = masks is not None
        if not self._masked and masks is None:
            return columns
        columns["action_mask"] = np.ones((self.num_envs, action.mask_size), bool)
        for index, mask in enumerate(masks or [None] * self.num_envs):
            if mask is not None and self._masked:
                columns["action_mask"][index] = action.flatten_mask(mask)
            elif not self._masked or excused is None or not excused[index]:
                raise EnvError(MASKS_COME_AND_GO)
        return columns

    def _masks(self, observation: Any, info: Any) -> list[Any] | None:
        batch = given_mask(observation, None if (is_listed := isinstance(info, (list, tuple))) else info)
        if batch is None and is_listed:
            listed = [given_mask(None, each) for each in info]
            batch = listed if any(each is not None for each in listed) else None
        if batch is None and self._mask_method:
            batch = self._isolation.run(0, self._mask_method)
        return None if batch is None else [row_of(batch, index) for index in range(self.num_envs)]
