"""Which frame of a LeRobot video belongs to each row, and what a depth video's levels mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.video import frame_times

_DEPTH_LEVELS = 2**12
# No episode is this long, so such timestamps are the time of day.
_DAY = 86_400
# In frames. A neighbour stands in for a single frame that the camera dropped.
_ON_TIME, _NEAR = 0.1, 1.25


@dataclass
class Clip:
    """An episode's part of a video file: from `start` to `stop` seconds, or with neither all of it.

    Attributes:
        file: The numbers of the video's chunk and file, where episodes share them.
        fps: Of the rows. The video may have another.
        next_start: Of the episode that follows in the file.
        shared_with: The episodes that claim some of the same frames.
    """

    file: tuple[int | None, ...]
    rows: int
    fps: float
    start: float | None
    stop: float | None
    next_start: float = np.inf
    shared_with: list[int] = field(default_factory=list)

    def times_of_rows(self, path: Path, timestamps: np.ndarray | None) -> np.ndarray:
        """The time of each row's frame: the one at its timestamp, or the nearest.

        If timestamps miss their frames but there is just one frame for each row, the clock drifted, and they pair off.
        """
        if timestamps is None or not (timestamps[-1] > timestamps[0] or len(timestamps) == 1):
            timestamps = np.arange(self.rows) / self.fps
        offsets = (timestamps - timestamps[0] * (timestamps[0] > _DAY)).astype(np.float64)
        start, stop = self.start or 0.0, self.stop or self.next_start
        limit = min(self.next_start, max(stop, start + offsets[-1]) + 1 / self.fps)
        times = frame_times(path, start, limit)
        period = float(np.median(np.diff(times))) if len(times) > 1 else 1 / self.fps
        if not len(times := times[(times > start - period / 2) & (times < limit - period / 2)]):
            raise ValueError(f"{path.name} has no frame from its from_timestamp of {start:.3f} s on")
        nearest = times[np.searchsorted((times[1:] + times[:-1]) / 2, times[0] + offsets)]
        misses, own = np.abs(nearest - times[0] - offsets) / period, times[times < stop - period / 2]
        if len(own) == self.rows and not (misses < _ON_TIME).all():
            return own
        if (is_far := ~(misses < _NEAR)).any():
            raise ValueError(
                f"{path.name} has {len(own)} frames for {self.rows} rows, and none at the timestamp of step "
                f"{is_far.argmax()}, {timestamps[is_far.argmax()]:.3f} s"
            )
        return nearest


def find_overlaps(clips: Mapping[int, Clip]) -> None:
    """Tell each episode's clip about its neighbours in the file."""
    shared = [(clip.file, clip.start, number) for number, clip in clips.items() if clip.start is not None]
    for (file, start, number), (next_file, next_start, next_number) in pairwise(sorted(shared)):
        if file == next_file:
            clip = clips[number]
            if next_start < (clip.stop or start + clip.rows / clip.fps) - min(1.5, clip.rows / 2) / clip.fps:
                clip.shared_with.append(next_number)
                clips[next_number].shared_with.append(number)
            else:
                clip.next_start = next_start


def restore_depth(levels: np.ndarray, details: Mapping[str, Any]) -> np.ndarray:
    """LeRobot spreads a range of depths over 12 bits, evenly or by their logarithms. Other videos hold depths."""
    if "depth_max" not in details:
        return levels
    near, far, shift, count = details["depth_min"], details["depth_max"], details.get("shift", 0), _DEPTH_LEVELS
    is_even = not details.get("use_log")
    metres = np.linspace(near, far, count) if is_even else np.geomspace(near + shift, far + shift, count) - shift
    table = metres.astype(np.float32) if details.get("depth_unit") == "m" else np.rint(1000 * metres).astype(np.uint16)
    return table.take(levels, mode="clip")
