"""The works' envs, with the stopwatch that times every library alike. It needs only Gymnasium."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from speed.turns import end_turn
from speed.works import Work

RECENT_EPISODES = 10


def write_returns(path: Path, rewards: Sequence[Any], ends: Sequence[Any]) -> None:
    """Appends the mean of each env's latest returns, given rewards and ends [step] or [step, env]."""
    totals = np.cumsum(rewards, 0, np.float64).reshape(len(rewards), -1)
    with path.open("a") as file:
        for total, ended in zip(totals.T, np.reshape(ends, totals.shape).T, strict=True):
            if ended.any():
                print(np.diff(total[ended], prepend=0)[-RECENT_EPISODES:].mean(), file=file)


class Stopwatch:
    """Ends a turn at each of the work's marks, and after the last writes its env's returns to a file.

    The env that creates the file ends the turns for all, so this works in the worker processes of any library.
    """

    def __init__(self, env: Any, work: Work, path: Path) -> None:
        super().__init__(env)
        self._marks = {rounds * work.round_steps for rounds in work.marks}
        self._path, self._leads = path, False
        self._rewards: list[Any] = []
        self._ends: list[Any] = []

    def _mark(self) -> None:
        with suppress(FileExistsError):
            self._path.touch(exist_ok=False)
            self._leads = True
        if self._leads:
            end_turn()
        if len(self._ends) == max(self._marks):
            write_returns(self._path, self._rewards, self._ends)


class TimedEnv(Stopwatch, gym.Wrapper):
    def step(self, action: Any) -> Any:
        if len(self._ends) in self._marks:
            self._mark()
        result = self.env.step(action)
        self._rewards.append(result[1])
        self._ends.append(result[2] or result[3])
        return result


class TimedVectorEnv(Stopwatch, gym.vector.VectorWrapper):
    def step(self, actions: Any) -> Any:
        if len(self._ends) in self._marks:
            self._mark()
        result = self.env.step(actions)
        self._rewards.append(result[1].copy())
        self._ends.append(result[2] | result[3])
        return result


def make_env(work: Work, path: Path) -> Any:
    """One of the work's envs, or all of them if they step as one array."""
    if work.is_vector:
        return TimedVectorEnv(gym.make_vec(work.env, work.num_envs, "vector_entry_point"), work, path)
    if not work.is_atari:
        return TimedEnv(gym.make(work.env, disable_env_checker=True), work, path)
    import ale_py

    gym.register_envs(ale_py)
    env = gym.make(work.env, frameskip=1, disable_env_checker=True)
    return TimedEnv(gym.wrappers.AtariPreprocessing(env), work, path)
