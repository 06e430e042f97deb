"""Asking a goal env what a step would have earned with another goal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from rl_lightning.envs import trees
from rl_lightning.envs.answers import as_numbers
from rl_lightning.envs.base import MAX_REWARD
from rl_lightning.envs.infos import row_of
from rl_lightning.envs.layers import has, stacks
from rl_lightning.envs.observations import Columns, ObservationCodec
from rl_lightning.envs.quirks import moves_its_goal_when_asked
from rl_lightning.errors import ConfigError, RLLightningError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
# They describe the goal that the episode really had.
_SUCCESS_KEYS = ("is_success", "success")


class GoalJudge:
    """Calls an env's `compute_reward` and `compute_terminated`. Goals are lists of columns, one for each entry.

    Args:
        space: What the policy observes.
        ask: Runs `function(env, *arguments)` wherever the env lives.
        place: Turns an array into what the env computes with.

    Attributes:
        achieved, desired: The names of each goal's columns.
    """

    def __init__(self, space: gym.Space, ask: Callable[..., Any], place: Callable[[Any], Any] = np.asarray) -> None:
        parts = space.spaces if isinstance(space, gym.spaces.Dict) else {}
        if missing := [key for key in (ACHIEVED, DESIRED) if key not in parts]:
            raise ConfigError(
                f"Hindsight replay needs a goal env, but the observation has no {' or '.join(missing)}. Make it a "
                "Dict with both, and neither drop nor flatten them. For any other env, use a ReplayBuffer."
            )
        self._codecs = [ObservationCodec(gym.spaces.Dict({key: parts[key]})) for key in (ACHIEVED, DESIRED)]
        self.achieved, self.desired = ([entry.name for entry in codec.entries] for codec in self._codecs)
        forms = [[(e.path[1:], e.shape, e.sizes, np.ravel(e.start).tolist()) for e in c.entries] for c in self._codecs]
        if forms[0] != forms[1]:
            raise ConfigError(
                f"Hindsight replay puts an {ACHIEVED} in place of the {DESIRED}, but their spaces differ: "
                f"{parts[ACHIEVED]} against {parts[DESIRED]}. Make them agree."
            )
        self._ask, self._place = ask, place
        if not ask(_offers_rewards):
            raise ConfigError(
                "Hindsight replay recomputes rewards, but the env has no compute_reward(achieved_goal, desired_goal, "
                "info). Add that method. If an AsyncVectorEnv hides it, use single envs and num_env_workers."
            )

    def __call__(
        self, achieved: Sequence[np.ndarray], desired: Sequence[np.ndarray], infos: Columns
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rewards [n], and whether each goal ends its episode [n]. A NaN in `infos` is a key that a step lacked."""
        return self._ask(_judge, *self._decode(achieved, desired), infos, len(achieved[0]))

    def keys_read(self, achieved: Sequence[np.ndarray], desired: Sequence[np.ndarray], info: Mapping) -> list[str]:
        """The keys of one step's `info` that the env looks at, whether it has reached its goal or not."""
        goals = self._decode(achieved, desired), self._decode(achieved, achieved)
        return sorted(set().union(*(self._ask(_keys_read, *pair, dict(info)) for pair in goals)))

    def _decode(self, *goals: Sequence[np.ndarray]) -> Iterator[Any]:
        for codec, goal in zip(self._codecs, goals, strict=True):
            columns = {entry.name: column for entry, column in zip(codec.entries, goal, strict=True)}
            nested = codec.decode_batch(columns)
            placed = (self._place(trees.at(nested, entry.path)) for entry in codec.entries)
            yield from trees.assemble(codec.space, placed).values()


class _Info(dict[str, Any]):
    """Notes which keys are asked for."""

    def __init__(self, info: Mapping[str, Any], asked: set[str]) -> None:
        super().__init__(info)
        self._asked = asked

    def __contains__(self, key: Any) -> bool:
        self._asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _method(env: Any, name: str) -> Callable[..., Any] | None:
    """That of the outermost layer that has one, so that a wrapper which changes rewards can say how."""
    if (layer := next((layer for layer in stacks(env)[0] if has(layer, name)), None)) is not None:
        return None if name == "compute_terminated" and moves_its_goal_when_asked(layer) else getattr(layer, name)
    return getattr(env.unwrapped, name, None)


def _offers_rewards(env: Any) -> bool:
    return callable(_method(env, "compute_reward"))


def _keys_read(env: Any, achieved: Any, desired: Any, info: Mapping[str, Any]) -> set[str]:
    asked: set[str] = set()
    # What fails here fails again in `_judge`, with the keys that it had asked for until then.
    with suppress(RLLightningError):
        _outcomes(env, achieved, desired, np.array([_Info(info, asked)], object))
    if stale := asked.intersection(_SUCCESS_KEYS):
        raise ConfigError(
            f"The env's reward or ending reads info[{min(stale)!r}], which holds only for the goal that the episode "
            "really had. For hindsight replay, work that out from the two goals that the method is given."
        )
    return asked


def _judge(env: Any, achieved: Any, desired: Any, columns: Columns, count: int) -> tuple[np.ndarray, np.ndarray]:
    infos = np.array([{} for _ in range(count)], object)
    for key, column in columns.items():
        for row in np.flatnonzero(~np.isnan(column.reshape(count, -1)).all(1)):
            infos[row][key] = column[row]
    return _outcomes(env, achieved, desired, infos)


def _outcomes(env: Any, *arguments: Any) -> tuple[np.ndarray, np.ndarray]:
    # The env is in the middle of an episode, and must not remember being asked.
    attributes = vars(stacks(env)[0][-1])
    before = dict(attributes)
    try:
        reward, ends = (_answers(env, name, *arguments) for name in ("compute_reward", "compute_terminated"))
    finally:
        attributes.update(before)
    if not (np.abs(reward) <= MAX_REWARD).all():
        raise ConfigError(
            f"The env's compute_reward gave {reward[np.argmin(np.abs(reward) <= MAX_REWARD)]}. Hindsight replay needs "
            "a finite reward for any goal, the one that was just achieved included."
        )
    return reward, ends != 0


def _answers(env: Any, name: str, achieved: Any, desired: Any, infos: np.ndarray) -> np.ndarray:
    """[n]. Many of these methods take only one step, and given several they may answer for all of them together."""
    method, count = _method(env, name), len(infos)
    if method is None:
        return np.zeros(count)

    def single(row: int) -> float:
        return as_numbers(name, method(row_of(achieved, row), row_of(desired, row), infos[row])).item()

    together = None
    with suppress(Exception):
        together = as_numbers(name, method(achieved, desired, infos)).reshape(count).astype(np.float64)
    try:
        if together is not None and np.isclose(together[-1], single(count - 1)):
            return together
        return np.array([single(row) for row in range(count)], np.float64)
    except Exception as error:
        if together is not None:
            return together
        if name == "compute_terminated" and isinstance(error, NotImplementedError):
            return np.zeros(count)
        mend = "Name every key that it reads in the buffer's info_keys" if isinstance(error, KeyError) else ""
        raise ConfigError(
            f"The env's {name}(achieved_goal, desired_goal, info) failed with {error!r}. "
            f"{mend or 'For hindsight replay, it must give one number for any two goals'}."
        ) from error
