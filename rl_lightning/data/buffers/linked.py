"""Rings that cut their own items, windows or whole episodes, out of the interleaved rows of several envs."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rl_lightning.data.buffers.batch import Batch
from rl_lightning.data.buffers.ring import Changes, Ring
from rl_lightning.data.buffers.table import Table
from rl_lightning.data.layout import Window, is_observation
from rl_lightning.errors import CheckpointError, ConfigError

# In place of a slot or a serial: a row that was overwritten, or never given.
MISSING = -1


@dataclass(slots=True)
class Stream:
    """Where one env stands.

    Args:
        newest: The serial of its last row.
        running: That row's episode has more rows to come.
        ended: That row is terminated or truncated.
        waiting: The serials of its last rows, as far back as an incomplete item reaches.
    """

    newest: int = MISSING
    running: bool = False
    ended: bool = False
    waiting: deque[int] = field(default_factory=deque)


def _flags(batch: Batch) -> Iterator[tuple[int, bool, bool, bool, bool]]:
    """Each row's env, and whether it is first, terminated or truncated, valid, and its episode's last."""
    columns = batch.columns
    ended = np.logical_or(columns["terminated"], columns["truncated"]).tolist()
    if "valid" in columns:
        valid = columns["valid"].tolist()
        last = [not flag for flag in valid]
    else:
        valid, last = [True] * len(batch), ended
    return zip(batch.envs.tolist(), columns["first"].tolist(), ended, valid, last, strict=True)


class LinkedRing(Ring):
    """Each row points to the next and the previous row of its env.

    A row with no next row points to itself, as an episode's first row does backwards. Following the links
    therefore pads a window with its final row, and a frame stack with its first frame.
    """

    def __init__(self, table: Table, window: Window | None) -> None:
        super().__init__(table)
        self.window = window
        self.frames = window.frame_stack if window else 1
        self.crosses = window is not None and window.edge == "cross"
        self.next = np.zeros(self.capacity, self.sizes.dtype)
        self.previous = np.zeros(self.capacity, self.sizes.dtype)
        self.streams: defaultdict[int, Stream] = defaultdict(Stream)
        # `added` again, in memory that a state shares as it does the links, to tell if they have moved on.
        self._live_added = np.zeros(1, np.int64)

    def add(self, batch: Batch) -> Changes:
        changes = Changes([], [])
        cut_short = self._link(batch, changes)
        self._live_added[0] = self.added
        self.items += len(changes.gained) - len(changes.lost)
        self._write_newest(batch.columns, len(batch))
        if cut := [slot for slot in map(self._slot, cut_short) if slot != MISSING]:
            self.table.write(np.array(cut), {"truncated": np.ones(len(cut), bool)})
        return changes

    def _link(self, batch: Batch, changes: Changes) -> list[int]:
        """Count the rows in, and return the serials of those that turn out to have been their episode's last step."""
        # Row by row: a round brings a handful, for which plain Python beats a chain of NumPy calls.
        cut_short = []
        for env, first, ended, valid, last in _flags(batch):
            serial, slot = self.added, self.added % self.capacity
            if serial >= self.capacity:
                self._evict(slot, changes.lost)
            self.added += 1
            stream = self.streams[env]
            before = self._slot(stream.newest)
            continues = stream.running and not first
            self.next[slot] = slot
            self.previous[slot] = before if continues else slot if first else MISSING
            if continues or (self.crosses and first and not stream.running):
                if before != MISSING:
                    self.next[before] = slot
            elif stream.waiting:
                stream.waiting.clear()
                self.met_a_partial_episode = True
            if continues and not valid and not stream.ended:
                cut_short.append(stream.newest)
            stream.newest, stream.running, stream.ended = serial, not last, ended
            for start, size in self._cut(stream.waiting, serial, first, valid, last):
                self._publish(start, size, changes.gained)
        return cut_short

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "live_added": torch.from_numpy(self._live_added),
            "next": torch.from_numpy(self.next[: self.rows]),
            "previous": torch.from_numpy(self.previous[: self.rows]),
            "streams": {
                env: {"newest": s.newest, "running": s.running, "ended": s.ended, "waiting": list(s.waiting)}
                for env, s in self.streams.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["live_added"].item() != state["added"]:
            raise CheckpointError(
                "This state shares memory with a buffer that has taken rows since. "
                "Save or deepcopy a state before the next add."
            )
        super().load_state_dict(state)
        self._live_added[0] = self.added
        self.next[: self.rows] = state["next"].numpy(force=True)
        self.previous[: self.rows] = state["previous"].numpy(force=True)
        for env, s in state["streams"].items():
            self.streams[env] = Stream(s["newest"], s["running"], s["ended"], deque(s["waiting"]))

    def _cut(self, waiting: deque[int], serial: int, first: bool, valid: bool, last: bool) -> Iterator[tuple[int, int]]:
        """Take in one row, and yield the first serial and the size of each item that it completes."""
        raise NotImplementedError

    def _slot(self, serial: int) -> int:
        return serial % self.capacity if serial >= 0 and serial >= self.added - self.capacity else MISSING

    def _publish(self, start: int, size: int, gained: list[int]) -> None:
        frame = slot = self._slot(start)
        for _ in range(self.frames - 1):
            if frame != MISSING:
                frame = self.previous.item(frame)
        if frame != MISSING:
            self.sizes[slot] = size
            gained.append(slot)

    def _evict(self, slot: int, lost: list[int]) -> None:
        """End the item that starts on a row about to be overwritten, and those that stack its frame."""
        row = slot
        for distance in range(self.frames):
            if self.sizes.item(row):
                self.sizes[row] = 0
                lost.append(row)
            following = self.next.item(row)
            if following == row or self.previous.item(following) != row:
                break
            if distance == 0:
                self.previous[following] = MISSING
            row = following

    def follow(self, starts: np.ndarray, length: int) -> np.ndarray:
        """The slots of `length` rows from each start: [n, length]."""
        slots = np.empty((len(starts), length), np.intp)
        slots[:, 0] = starts
        for step in range(1, length):
            slots[:, step] = starts = self.next.take(starts)
        return slots

    def _gather_windows(self, starts: np.ndarray, window: Window) -> dict[str, Any]:
        length = window.length or int(self.sizes[starts].max())
        slots = self.follow(starts, length)
        exceptions = {}
        if window.frame_stack > 1:
            frames = [slots]
            for _ in range(window.frame_stack - 1):
                frames.append(self.previous.take(frames[-1]))
            stacks = np.stack(frames[::-1], axis=-1)
            exceptions = {name: stacks for name in self.table.columns if is_observation(name)}
        if window.edge == "repeat":
            steps = np.minimum(np.arange(length), self.sizes[starts, None] - 1)
            exceptions["action"] = np.take_along_axis(slots, steps, axis=1)
        return self.table.take(slots, exceptions)


class WindowRing(LinkedRing):
    """An item starts on every valid row. Its size leaves out a final row and padding."""

    window: Window

    def gather(self, starts: np.ndarray) -> dict[str, Any]:
        return self._gather_windows(starts, self.window)

    def _cut(self, waiting: deque[int], serial: int, first: bool, valid: bool, last: bool) -> Iterator[tuple[int, int]]:
        if last and not self.crosses:
            while waiting:
                size = len(waiting)
                yield waiting.popleft(), size
        else:
            waiting.append(serial if valid else MISSING)
            if len(waiting) == self.window.length:
                size = len(waiting)
                yield waiting.popleft(), size


class CrossingRing(WindowRing):
    """Windows that run on through episodes. It queues each env's new ones end to end, so that they share one row."""

    def __init__(self, table: Table, window: Window) -> None:
        super().__init__(table, window)
        # Serials: where the queued windows start, and the rows within them whose own windows are still to come.
        self.queue: deque[int] = deque(maxlen=self.capacity)
        self.covered: set[int] = set()

    def dequeue(self, n: int) -> np.ndarray:
        """The slots of the n oldest queued windows that are still held, or of as many as there are."""
        slots: list[int] = []
        while self.queue and len(slots) < n:
            if (slot := self._slot(self.queue.popleft())) != MISSING and self.sizes[slot]:
                slots.append(slot)
        return np.array(slots, np.int64)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"queue": list(self.queue), "covered": sorted(self.covered)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.queue.extend(state.get("queue", ()))
        self.covered.update(state.get("covered", ()))

    def _cut(self, waiting: deque[int], serial: int, first: bool, valid: bool, last: bool) -> Iterator[tuple[int, int]]:
        for start, size in super()._cut(waiting, serial, first, valid, last):
            if start in self.covered:
                self.covered.remove(start)
            elif start != MISSING:
                self.queue.append(start)
                # The next one begins on the last row here that can begin any.
                self.covered.update([row for row in waiting if row != MISSING][:-1])
            yield start, size


class EpisodeRing(LinkedRing):
    """An item is an episode that was seen from its first row to its last. Its size counts them all."""

    def check(self, batch: Batch) -> None:
        lengths = {env: len(stream.waiting) for env, stream in self.streams.items()}
        if self.window and self.window.length:
            check_episodes(batch, lengths, self.window.length, "the window's length")
        else:
            check_episodes(batch, lengths, self.capacity, "the capacity")

    def gather(self, starts: np.ndarray) -> dict[str, Any]:
        if self.window:
            return self._gather_windows(starts, self.window)
        sizes = self.sizes[starts, None]
        longest = int(sizes.max())
        return self.table.take(self.follow(starts, longest)[np.arange(longest) < sizes])

    def _cut(self, waiting: deque[int], serial: int, first: bool, valid: bool, last: bool) -> Iterator[tuple[int, int]]:
        if not (waiting or (first and valid)):
            self.met_a_partial_episode = True
            return
        waiting.append(serial)
        if last:
            self.met_a_partial_episode |= self._slot(waiting[0]) == MISSING
            yield waiting[0], len(waiting)
            waiting.clear()


def check_episodes(batch: Batch, lengths: dict[int, int], limit: int, limit_name: str) -> None:
    """Refuse a batch that takes an episode past a limit. `lengths` has each env's rows so far."""
    for env, first, _, _, last in _flags(batch):
        length = 1 if first else lengths[env] + 1 if lengths.get(env) else 0
        if length > limit:
            raise ConfigError(
                f"An episode of env {env} is larger than {limit_name} of {limit:,} rows (a final observation "
                "counts as one). Raise that, end episodes sooner, or use storage_unit='timesteps'."
            )
        lengths[env] = 0 if last else length
