"""A ring of windows that takes a step of thousands of envs at once."""

from collections import deque
from itertools import pairwise
from typing import Any

import numpy as np

from rl_lightning.data.buffers.batch import Batch
from rl_lightning.data.buffers.linked import MISSING, Stream, WindowRing
from rl_lightning.data.buffers.ring import Changes

# Below this many rows for each NumPy call, plain Python is quicker.
_WIDE = 48


class _Lanes:
    """The `Stream`s of envs 0 to count − 1, as arrays. `waiting` [env, length] holds `queued` serials from the left."""

    def __init__(self, streams: dict[int, Stream], count: int, length: int) -> None:
        own = [streams.get(env) or Stream() for env in range(count)]
        self.newest = np.array([each.newest for each in own])
        self.running, self.ended = np.array([each.running for each in own]), np.array([each.ended for each in own])
        self.queued = np.array([len(each.waiting) for each in own])
        self.waiting = np.array([[*each.waiting, *[MISSING] * (length - len(each.waiting))] for each in own])

    def streams(self) -> dict[int, Stream]:
        columns = (each.tolist() for each in (self.newest, self.running, self.ended, self.waiting, self.queued))
        return {
            env: Stream(newest, running, ended, deque(waiting[:queued]))
            for env, (newest, running, ended, waiting, queued) in enumerate(zip(*columns, strict=True))
            if newest != MISSING
        }


class WideRing(WindowRing):
    """Ends in the state that adding row by row leads to, for windows that stop at an episode's end."""

    _lanes: _Lanes | None = None

    def state_dict(self) -> dict[str, Any]:
        self._leave_lanes()
        return super().state_dict()

    def _leave_lanes(self) -> None:
        if self._lanes:
            self.streams.update(self._lanes.streams())
            self._lanes = None

    def _link(self, batch: Batch, changes: Changes) -> list[int]:
        if len(batch) >= _WIDE:
            envs = batch.envs
            # Within a run of rising indices no env comes twice.
            bounds = [0, *(np.flatnonzero(envs[1:] <= envs[:-1]) + 1).tolist(), len(envs)]
            if len(envs) >= _WIDE * (len(bounds) // 2) and 0 <= envs.min() <= envs.max() < self.capacity // 2:
                if not self._lanes or len(self._lanes.newest) <= envs.max():
                    self._leave_lanes()
                    self._lanes = _Lanes(self.streams, envs.max() + 1, self.window.length or 1)
                flags = np.array([batch.columns[name] for name in ("first", "terminated", "truncated", "valid")], bool)
                runs = (slice(*each) for each in pairwise(bounds))
                cut = [self._link_run(self._lanes, envs[run], flags[:, run], changes) for run in runs]
                return np.concatenate(cut).tolist()
        self._leave_lanes()
        return super()._link(batch, changes)

    def _link_run(self, lanes: _Lanes, envs: np.ndarray, flags: np.ndarray, changes: Changes) -> np.ndarray:
        first, terminated, truncated, valid = flags
        serials = self.added + np.arange(len(envs))
        self.added += len(envs)
        slots = self._slots(serials)
        self._evict_all(slots[serials >= self.capacity], changes.lost)
        newest, continues = lanes.newest[envs], lanes.running[envs] & ~first
        before = self._slots(newest)
        self.next[slots] = slots
        self.previous[slots] = np.where(continues, before, np.where(first, slots, MISSING))
        is_linked = continues & (before != MISSING)
        self.next[before[is_linked]] = slots[is_linked]
        cut_short = newest[continues & ~valid & ~lanes.ended[envs]]
        lanes.newest[envs], lanes.running[envs], lanes.ended[envs] = serials, valid, terminated | truncated

        # A final row completes every window that waits, and another row the oldest, if that is now long enough.
        waiting, queued = lanes.waiting.take(envs, 0), lanes.queued[envs] * continues
        waiting[np.arange(len(envs)), queued] = serials
        queued += valid
        is_full = queued == (length := waiting.shape[1])
        complete = np.where(valid, is_full, queued)
        for place in range(complete.max()):
            rows = complete > place
            self._publish_all(waiting[:, place][rows], queued[rows] - place, changes.gained)
        for place in range(length - 1):
            lanes.waiting[envs, place] = np.where(is_full, waiting[:, place + 1], waiting[:, place])
        lanes.queued[envs] = queued - complete
        return cut_short

    def _slots(self, serials: np.ndarray) -> np.ndarray:
        # The rows that are held span at most two laps, so no division is needed.
        slots = serials - self.added // self.capacity * self.capacity
        slots[slots < 0] += self.capacity
        slots[serials < max(0, self.added - self.capacity)] = MISSING
        return slots

    def _publish_all(self, starts: np.ndarray, sizes: np.ndarray, gained: list[int]) -> None:
        frames = slots = self._slots(starts)
        for _ in range(self.frames - 1):
            frames = np.where(frames == MISSING, MISSING, self.previous[frames])
        is_whole = frames != MISSING
        self.sizes[slots[is_whole]] = sizes[is_whole]
        gained += slots[is_whole].tolist()

    def _evict_all(self, rows: np.ndarray, lost: list[int]) -> None:
        orphans = None
        for _ in range(self.frames):
            lost += rows[self.sizes[rows] > 0].tolist()
            self.sizes[rows] = 0
            following = self.next[rows]
            rows = following[(following != rows) & (self.previous[following] == rows)]
            orphans = rows if orphans is None else orphans
        self.previous[orphans] = MISSING
