"""Several datasets as one: their episodes' numbers, their rows and their frames.

Each keeps its own reader, so they may differ in format and in the names of their columns.
"""

import math
from collections.abc import Sequence
from itertools import combinations, groupby

import numpy as np

from rl_lightning.data.columns import concatenate
from rl_lightning.data.demonstrations.episodes import EpisodeReader
from rl_lightning.data.demonstrations.frames import FrameReader
from rl_lightning.envs.observations import Columns
from rl_lightning.errors import DemonstrationError

# No recording numbers an episode as high.
_STRIDE = 2**32
# 29.97 frames a second pass for 30.
_RATE_TOLERANCE = 0.01


def joint_numbers(episodes: Sequence[Sequence[int]]) -> list[int]:
    """For some of each dataset's. In the first dataset, they are the episodes' own."""
    return [dataset * _STRIDE + episode for dataset, own in enumerate(episodes) for episode in own]


def origin(number: int) -> tuple[int, int]:
    """The dataset's place in the list, and the episode's own number."""
    return divmod(number, _STRIDE)


class JoinedFrames:
    def __init__(self, readers: list[FrameReader]) -> None:
        self._readers, self.entry = readers, readers[0].entry

    def read(self, number: int, start: int, stop: int) -> np.ndarray:
        dataset, episode = origin(number)
        return self._readers[dataset].read(episode, start, stop)


class JoinedReader:
    """Offers what an `EpisodeReader` offers a table, by joint numbers.

    Attributes:
        sources: The first dataset's, of what every one supplies.
    """

    def __init__(self, readers: list[EpisodeReader]) -> None:
        for one, other in combinations(readers, 2):
            _check_alike(one, other)
        self._readers, self.spaces = readers, readers[0].spaces
        self.sources = {k: v for k, v in readers[0].sources.items() if all(k in each.sources for each in readers)}
        self.cameras = {name: JoinedFrames([each.cameras[name] for each in readers]) for name in readers[0].cameras}

    def read_all(self, numbers: Sequence[int]) -> tuple[list[int], Columns]:
        kept: list[list[int]] = [[] for _ in self._readers]
        tables = []
        for dataset, own in groupby(map(origin, numbers), key=lambda place: place[0]):
            kept[dataset], rows = self._readers[dataset].read_all([episode for _, episode in own])
            tables.append(rows)
        return joint_numbers(kept), concatenate(tables)


def _check_alike(one: EpisodeReader, other: EpisodeReader) -> None:
    """Refuse what differs, though it fits the same spaces."""
    first, second = one.recording, other.recording
    if first.fps and second.fps and not math.isclose(first.fps, second.fps, rel_tol=_RATE_TOLERANCE):
        raise DemonstrationError(
            f"{first.path} has {first.fps:g} steps a second, and {second.path} has {second.fps:g}, so an action lasts "
            f"longer in one. Resample it. To mix them as they are, list it as {{path: PATH, fps: {first.fps:g}}}."
        )
    for name in one.cameras.keys() ^ other.cameras.keys():
        raise DemonstrationError(f"{name} is a camera in only one of {first.path} and {second.path}. Convert one.")
    for name in one.sources.keys() & other.sources.keys():
        ours, theirs = (
            [label for column in each.sources[name] for label in each.recording.value_names.get(column, ())]
            for each in (one, other)
        )
        if ours != theirs and sorted(ours) == sorted(theirs):
            raise DemonstrationError(
                f"{name} is {', '.join(ours)} in {first.path}, but {', '.join(theirs)} in {second.path}. "
                "Put its values in one order."
            )
