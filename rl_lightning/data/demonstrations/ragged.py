"""One column of many episodes, worked on at once: a loop would take minutes over a million short ones."""

from collections.abc import Sequence

import numpy as np


class Ragged:
    """Episode i has `counts[i]` rows of `values`, from `starts[i]` on. By default the episodes lie end to end."""

    def __init__(self, values: np.ndarray, counts: np.ndarray, starts: np.ndarray | None = None) -> None:
        self.values, self.counts = values, counts
        self.starts = np.cumsum(counts) - counts if starts is None else starts

    @classmethod
    def of(cls, episodes: Sequence[np.ndarray]) -> "Ragged":
        return cls(np.concatenate(episodes), np.array([len(each) for each in episodes]))

    def __getitem__(self, index: int) -> np.ndarray:
        start = self.starts[index]
        return self.values[start : start + self.counts[index]]

    def pick(self, indices: Sequence[int]) -> "Ragged":
        """A copy of some episodes."""
        counts = self.counts[indices]
        return Ragged(Ragged(self.values, counts, self.starts[indices]).first(counts), counts)

    def first(self, counts: np.ndarray) -> np.ndarray:
        """So many rows of each episode, end to end. One that has too few repeats its last."""
        last = np.repeat(self.counts - 1, counts)
        return self.values[np.repeat(self.starts, counts) + np.minimum(times(counts), last)]

    def at(self, time: np.ndarray) -> np.ndarray:
        """One row of each episode."""
        return self.values[self.starts + time]


def times(counts: np.ndarray) -> np.ndarray:
    """Each row's place in its episode: counts of [2, 3] give [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
