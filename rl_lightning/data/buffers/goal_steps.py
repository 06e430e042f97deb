"""What hindsight replay takes from each collected step: the parts of `info` that a reward reads, and proof of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rl_lightning.data.buffers.batch import Arrays
from rl_lightning.envs.answers import as_numbers
from rl_lightning.envs.base import Step
from rl_lightning.envs.goals import GoalJudge
from rl_lightning.errors import ConfigError, EnvError

INFO = "info."
# Goals are stored in float32, which may move one across a threshold. So may these relative changes, ten times as large.
_NUDGE, _NUDGES = 1e-6, 64
# Only a run's first steps are asked about twice, since a curriculum may well change the reward later.
_REPEATS = 8

# A judge's arguments.
Question = tuple[list[np.ndarray], list[np.ndarray], Arrays]


class GoalSteps:
    """A collector's source of `info.KEY` columns. It refuses any step that the env's methods do not reproduce.

    Args:
        judge: Calls those methods.
        keys: Keys to store beside those that they read at the first step.
        make_room: Has the buffer take on some columns, and returns all that it has of `info`.
    """

    def __init__(self, judge: GoalJudge, keys: Sequence[str], make_room: Callable[..., Arrays]) -> None:
        self._judge, self._keys, self._make_room = judge, keys, make_room
        self._has_looked, self._repeats = False, 0
        self._last: tuple[Question, np.ndarray] | None = None

    def __call__(self, rows: Arrays, step: Step | None) -> Arrays:
        """For the rows of every env, and the step that they took, if any. A key that is absent is NaN."""
        acted = [] if step is None else np.flatnonzero(rows["valid"]).tolist()
        if step is not None and acted and not self._has_looked:
            self._look(step, acted[0])
            self._repeats = _REPEATS if rows["first"].all() else 0
        columns = {
            name: np.full((len(rows["env"]), *like.shape[1:]), np.nan, like.dtype)
            for name, like in self._make_room().items()
        }
        if step is not None and acted:
            for name, column in columns.items():
                for env in acted:
                    column[env] = _numbers(step.infos[env], name.removeprefix(INFO), column.shape[1:])
            self._check(rows, step, {name.removeprefix(INFO): column for name, column in columns.items()}, acted)
        return columns

    def _look(self, step: Step, env: int) -> None:
        judge, info = self._judge, step.infos[env]
        achieved, desired = ([step.observation[n][[env]] for n in names] for names in (judge.achieved, judge.desired))
        keys = sorted({*judge.keys_read(achieved, desired, info), *self._keys})
        self._make_room({INFO + key: np.empty((0, *_numbers(info, key).shape), np.float32) for key in keys})
        self._has_looked = True

    def _check(self, rows: Arrays, step: Step, infos: Arrays, acted: list[int]) -> None:
        def question(envs: list[int], goals: Arrays) -> Question:
            achieved = [step.observation[name][envs] for name in self._judge.achieved]
            desired = [goals[name][envs] for name in self._judge.desired]
            return achieved, desired, {key: column[envs] for key, column in infos.items()}

        def explains(env: int, goals: Arrays) -> bool:
            achieved, desired, own = question([env] * _NUDGES, goals)
            rewards, ends = self._judge(list(map(_nudged, achieved)), desired, own)
            nearest = step.reward[env].clip(rewards.min(), rewards.max())
            return bool(_agree(nearest, step.reward[env]) and (step.terminated[env] or not ends.all()))

        reward, ends = self._judge(*(asked := question(acted, step.observation)))
        self._ask_again(asked, reward)
        agrees = _agree(reward, step.reward[acted])
        for place in np.flatnonzero(~agrees | (ends & ~step.terminated[acted])):
            # An env that has just moved on to its next goal paid for the one before.
            if explains(env := acted[place], step.observation) or explains(env, rows):
                continue
            if agrees[place]:
                raise ConfigError(
                    f"Env {env} went on from a step that its compute_terminated says is the last. Hindsight replay "
                    "needs the two to agree: give the wrapper that keeps it going a compute_terminated too."
                )
            raise ConfigError(
                f"Env {env} paid {step.reward[env]:g} for a step where its compute_reward gives {reward[place]:g}, "
                "and hindsight replay needs the two to agree. Leave out action_repeat and wrappers that change rewards "
                "or goals, or give the wrapper a compute_reward. The method may read only its arguments, and a key of "
                "info that it reads now and then goes in the buffer's info_keys."
            )

    def _ask_again(self, asked: Question, reward: np.ndarray) -> None:
        """A method that reads the env's state is right just after a step, and wrong for every stored one."""
        if self._repeats:
            if self._last and not _agree(self._judge(*self._last[0])[0], self._last[1]).all():
                raise ConfigError(
                    "The env's compute_reward gives another reward for the same arguments one step later, so it reads "
                    "the env's state. For hindsight replay, put what it needs into info, and read it from there."
                )
            self._last, self._repeats = (asked, reward), self._repeats - 1


def _agree(rewards: Any, others: Any) -> np.ndarray:
    return np.abs(rewards - others) <= 1e-5 + 1e-3 * np.abs(others)


def _numbers(info: Mapping[str, Any], key: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    if info.get(key) is None:
        return np.array(np.nan)
    values = as_numbers(f"info[{key!r}], which hindsight replay stores for compute_reward,", info[key])
    if shape not in (None, values.shape):
        raise EnvError(f"info[{key!r}] has shape {values.shape}, after {shape}. Give it at every step, in one shape")
    return values


def _nudged(goals: np.ndarray) -> np.ndarray:
    """The first row stays as it is."""
    if goals.dtype.kind != "f":
        return goals
    changes = np.random.default_rng(0).normal(0, _NUDGE, goals.shape)
    changes[0] = 0
    return goals * (1 + changes)
