"""Memory that the parent and its workers both see."""

import mmap
import os
import tempfile
from typing import BinaryIO

import numpy as np

from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces

_CACHE_LINE = 64


def nameless_file() -> BinaryIO:
    """A file that goes with its last user, however that ends. Named shared memory outlives a SIGKILL."""
    return tempfile.TemporaryFile(buffering=0)


def _map(descriptor: int, size: int) -> mmap.mmap:
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)
    return mmap.mmap(descriptor, size)


class Progress:
    """Which env a worker is in, how many env calls it has begun, and how quick it is. It outlives the worker."""

    def __init__(self, descriptor: int) -> None:
        self._cells = memoryview(_map(descriptor, 32)).cast("q")

    def enter(self, env: int) -> None:
        self._cells[0] = env + 1
        self._cells[1] += 1

    def leave(self) -> None:
        self._cells[0] = 0

    def spend(self, nanoseconds: int, steps: int) -> None:
        self._cells[2] += nanoseconds
        self._cells[3] += steps

    @property
    def seconds_per_step(self) -> float:
        """The mean for a step of all its envs, with the resets between."""
        return self._cells[2] / self._cells[3] / 1e9 if self._cells[3] else 0.0

    @property
    def env(self) -> int | None:
        return self._cells[0] - 1 if self._cells[0] else None

    @property
    def calls(self) -> int:
        return self._cells[1]


class Board:
    """One step's inputs and results, a row per env. A worker sees only its own `rows`."""

    def __init__(self, descriptor: int, spaces: Spaces, num_envs: int, rows: slice = slice(None)) -> None:
        columns = spaces.observation.allocate(num_envs)
        columns["action_mask"] = np.empty((num_envs, spaces.action.mask_size), bool)
        columns["action"] = np.empty((num_envs, spaces.action.size), np.float32)
        columns["reward"] = np.empty(num_envs)
        columns |= dict.fromkeys(("active", "terminated", "truncated"), np.empty(num_envs, bool))

        offsets = [0]
        for column in columns.values():
            offsets.append(offsets[-1] + (column.nbytes // _CACHE_LINE + 1) * _CACHE_LINE)
        memory = _map(descriptor, offsets.pop())
        views: Columns = {
            name: np.ndarray(column.shape, column.dtype, memory, offset)[rows]
            for (name, column), offset in zip(columns.items(), offsets, strict=True)
        }
        self.action, self.active, self.reward = views.pop("action"), views.pop("active"), views.pop("reward")
        self.terminated, self.truncated = views.pop("terminated"), views.pop("truncated")
        self.observation = views
