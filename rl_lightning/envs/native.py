"""A Gymnasium vector env, in any of its three autoreset modes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rl_lightning.envs.base import MASKS_COME_AND_GO, Envs, Step, blame, check_arrival, check_step, given_mask
from rl_lightning.envs.identity import describe_env
from rl_lightning.envs.layers import owner
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import EnvError


class _Infos(Sequence[Mapping[str, Any]]):
    """A batched info, read one env at a time and only on demand."""

    def __init__(self, info: dict[str, Any], count: int) -> None:
        self._info, self._count = info, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        info = _unbatch(self._info, index)
        return info.get("final_info", info)


def _unbatch(info: dict[str, Any], index: int) -> dict[str, Any]:
    return {
        key: _unbatch(value, index) if isinstance(value, dict) else value[index]
        for key, value in info.items()
        if not (key.startswith("_") and key[1:] in info)
        and (isinstance(value, dict) or np.ndim(value))
        and (f"_{key}" not in info or info[f"_{key}"][index])
    }


class NativeEnvs(Envs):
    """The vector env is seeded once, and seeds its later episodes itself."""

    takes_one_seed = True

    def __init__(self, env: VectorEnv, drop: Sequence[str] = ()) -> None:
        self.env, self.identity = env, describe_env(env)
        self.num_envs = env.num_envs
        self.spaces = Spaces.of(env.single_observation_space, env.single_action_space, drop)
        # Gymnasium's vector envs write their mode into metadata that every env of the class shares.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.restarts_on_step = self._mode is AutoresetMode.NEXT_STEP
        self._holds_single_envs = hasattr(env.unwrapped, "call")
        self._has_mask_method = hasattr(env.unwrapped, "action_masks") or (
            self._holds_single_envs and all(env.unwrapped.call("has_wrapper_attr", "action_masks"))  # type: ignore[attr-defined]
        )
        self._masked: bool | None = None
        self._current: Columns = {}

    def reset(self, seeds: Sequence[int]) -> Columns:
        try:
            self._current = self._read(*self.env.reset(seed=seeds[0]))
        except (Exception, SystemExit) as error:
            raise blame("The vector env", error)  # noqa: B904
        check_arrival(self.spaces, self._current, None)
        return self._current

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> Step:
        try:
            observation, reward, terminated, truncated, info = self.env.step(self.spaces.action.decode_batch(actions))
            terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
            over = terminated | truncated
            arrival = self._current = self._read(observation, info, over)
            if self._mode is AutoresetMode.SAME_STEP and over.any():
                arrival = self._with_final_observations(info, over)
            elif self._mode is AutoresetMode.DISABLED and over.any():
                self._current = self._read(*self.env.reset(options={"reset_mask": over.copy()}), ~over)
                for name, column in self._current.items():
                    column[~over] = arrival[name][~over]
        except (Exception, SystemExit) as error:
            raise blame("The vector env", error)  # noqa: B904
        step = Step(arrival, np.array(reward, np.float64), terminated, truncated, _Infos(info, self.num_envs))
        check_step(self.spaces, step, over)
        if self._current is not arrival:
            check_arrival(self.spaces, self._current, None)
        return step

    def restart(self, indices: Sequence[int], seeds: Sequence[int]) -> Columns:
        return {name: column[list(indices)] for name, column in self._current.items()}

    def _read(self, observation: Any, info: dict[str, Any], excused: np.ndarray | None = None) -> Columns:
        columns = self.spaces.observation.allocate(self.num_envs)
        self.spaces.observation.write(columns, slice(None), observation)
        if not self.spaces.action.sizes:
            return columns
        masks = given_mask(observation, info)
        if masks is None and self._has_mask_method:
            _, masks = self.call("action_masks")
            masks = masks if self._holds_single_envs else masks[0]
        if self._masked is None:
            self._masked = masks is not None
        if masks is not None and self._masked:
            flatten = self.spaces.action.flatten_mask
            columns["action_mask"] = np.stack([flatten(_row(masks, i)) for i in range(self.num_envs)])
        elif self._masked and excused is not None and excused.all():
            columns["action_mask"] = np.ones((self.num_envs, self.spaces.action.mask_size), bool)
        elif self._masked or masks is not None:
            raise EnvError(MASKS_COME_AND_GO)
        return columns

    def _with_final_observations(self, info: dict[str, Any], over: np.ndarray) -> Columns:
        columns = {name: column.copy() for name, column in self._current.items()}
        infos = _Infos(info, self.num_envs)
        for index in np.flatnonzero(over).tolist():
            final = _row(info["final_obs"], index)
            self.spaces.observation.write(columns, index, final)
            if self._masked:
                mask = given_mask(final, infos[index] if "final_info" in info else {})
                columns["action_mask"][index] = True if mask is None else self.spaces.action.flatten_mask(mask)
        return columns

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[bool, list[Any]]:
        if self._holds_single_envs:
            # Gymnasium does not say which it was.
            return True, list(self.env.unwrapped.call(name, *args, **kwargs))  # type: ignore[attr-defined]
        value = getattr(owner(self.env, name), name)
        return callable(value), [value(*args, **kwargs) if callable(value) else value]

    def apply(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        return [function(self.env, *own) for own in arguments.values()]

    def close(self) -> None:
        self.env.close()


def _row(batch: Any, index: int) -> Any:
    """One env's share of a batched value, which Dict and Tuple spaces batch leaf by leaf."""
    if isinstance(batch, dict):
        return {key: _row(value, index) for key, value in batch.items()}
    return tuple(_row(value, index) for value in batch) if isinstance(batch, tuple) else batch[index]
