"""The recent steps of several envs: their actions, and checksums of their observations and rewards."""

from collections.abc import Sequence
from zlib import crc32

import numpy as np

from rl_lightning.envs.observations import Columns

# Steps wait until there are this many, or this many bytes, since summing them together is quicker.
_BATCH_STEPS, _BATCH_BYTES = 256, 2**20


def checksums(steps: Sequence[Columns], units: int) -> np.ndarray:
    """[step, unit], for columns [env, ...]. A unit is one env, or all of them."""
    parts = [np.array([step[name] for step in steps]).reshape(len(steps) * units, -1) for name in sorted(steps[0])]
    rows = np.concatenate([part.view(np.uint8) for part in parts], 1)
    return np.fromiter(map(crc32, rows), np.int64, len(rows)).reshape(len(steps), units)


class Tape:
    """Holds the steps from `first` up to `length`, as blocks of `TRACK`'s columns shaped [step, unit, ...]."""

    TRACK = ("actions", "observations", "rewards")

    def __init__(self, units: int, width: int) -> None:
        self.first = self.length = 0
        self._units, self._waiting = units, list[tuple[Columns, np.ndarray, np.ndarray]]()
        self._blocks = [[np.zeros((0, units, width), np.float32), *np.zeros((2, 0, units), np.int64)]]
        self._batch = 0

    @classmethod
    def of(cls, tracks: Sequence[Columns], width: int) -> tuple["Tape", np.ndarray]:
        """Each unit's steps, laid so that all end together, and where each one starts."""
        tape, lengths = cls(len(tracks), width), np.array([track["actions"].size // width for track in tracks])
        tape.length = int(lengths.max())
        (block,) = tape._blocks = [[np.zeros((tape.length, *each.shape[1:]), each.dtype) for each in tape._blocks[0]]]
        for unit, (track, start) in enumerate(zip(tracks, tape.length - lengths, strict=True)):
            for name, column in zip(cls.TRACK, block, strict=True):
                if name in track:
                    column[start:, unit] = track[name].reshape(column[start:, unit].shape)
        return tape, tape.length - lengths

    def append(self, observation: Columns, actions: np.ndarray, reward: np.ndarray) -> bool:
        """Returns whether a block was completed."""
        self._waiting.append((observation, actions, reward))
        self.length += 1
        self._batch = self._batch or min(_BATCH_STEPS, 1 + _BATCH_BYTES // sum(c.nbytes for c in observation.values()))
        if is_due := len(self._waiting) >= self._batch:
            self._close_block()
        return is_due

    def _close_block(self) -> None:
        if self._waiting:
            (seen, actions, rewards), self._waiting = zip(*self._waiting, strict=True), []
            sums = checksums(seen, self._units), checksums([{"reward": each} for each in rewards], self._units)
            self._blocks.append([np.array(actions, np.float32).reshape(len(seen), self._units, -1), *sums])

    def forget_before(self, place: int) -> None:
        while len(self._blocks) > 1 and self.first + len(self._blocks[0][0]) <= place:
            self.first += len(self._blocks.pop(0)[0])

    def read(self, starts: Sequence[int | None]) -> list[Columns]:
        """Each unit's track from its start on, or nothing."""
        self._close_block()
        whole = [np.concatenate(parts)[: self.length - self.first] for parts in zip(*self._blocks, strict=True)]
        columns = dict(zip(self.TRACK, whole, strict=True))
        return [
            {} if start is None else {name: column[start - self.first :, unit] for name, column in columns.items()}
            for unit, start in enumerate(starts)
        ]

    def step_at(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Of a tape that `of` made: the actions, and the rewards' checksums."""
        return self._blocks[0][0][place], self._blocks[0][2][place]

    def sums_at(self, places: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Of a tape that `of` made: each unit's observation's checksum at its place, which is `ends` at `length`."""
        wanted, inside = ends.copy(), np.flatnonzero(places < self.length)
        wanted[inside] = self._blocks[0][1][places[inside], inside]
        return wanted
