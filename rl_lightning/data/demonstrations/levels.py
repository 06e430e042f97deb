"""What the numbers in an image column mean. No format says so, and it must be decided once for the whole column."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from rl_lightning.data.demonstrations.recording import Recording, scattered
from rl_lightning.envs import trees
from rl_lightning.envs.images import Size, resized_shape

_SAMPLED_EPISODES, _SEARCHED_EPISODES = 8, 64
# A depth camera sees less far than this in metres, and further in millimetres. A photograph has brighter pixels.
_FAR = 50


@dataclass(frozen=True)
class Levels:
    """Judged from a sample of the frames.

    Attributes:
        shape: Of a frame.
        white: The level that becomes 255. None if the values cannot be pixels.
        typical: The median size of the values that are not zero.
        is_depth: Whether its name, metadata or type says so.
    """

    shape: tuple[int, ...]
    white: int | None
    typical: float
    is_depth: bool = False

    def space(self, size: Size | None, prefers_pixels: bool) -> gym.Space:
        shape = resized_shape(self.shape, size)
        if self.white and (prefers_pixels or not self.is_depth):
            return gym.spaces.Box(0, 255, shape, np.uint8)
        if 1 not in self.shape and math.prod(self.shape) < 32 * 32:
            # A few matrices, say.
            return gym.spaces.Box(-np.inf, np.inf, self.shape, np.float32)
        return trees.DepthMap(shape, per_metre=1000 if self.typical > _FAR else 1)


def levels_of(recording: Recording, column: str) -> Levels:
    if column not in recording.levels:
        recording.levels[column] = _measure(recording, column)
    return recording.levels[column]


def _measure(recording: Recording, column: str) -> Levels:
    first = next(_frames(recording, column, recording.chosen[:2], whole=False), None)
    if first is None:
        # Frames that cannot be read are reported if they turn out to be needed.
        return Levels(recording.images[column], 255, 0)
    shape = first.shape[1:]
    if first.dtype == np.uint8:
        return Levels(shape, 255, _typical(_telling(first)))
    is_depth = recording.is_depth(column) or (first.dtype == np.uint16 and 1 in shape)
    episodes = scattered(recording.chosen if is_depth else list(recording.lengths))
    values = np.concatenate([*map(_telling, [first, *_frames(recording, column, episodes[:_SAMPLED_EPISODES], False)])])
    for frames in _frames(recording, column, episodes[:_SEARCHED_EPISODES], whole=True):
        # Zeros and ones may be a mask, or a camera in the dark.
        if (values != 1).any():
            break
        values = np.append(values[:1], _telling(frames))
    peak, is_whole = values.max(initial=0), not (values % 1).any()
    is_picture = values.min(initial=0) >= 0 and peak <= 255
    white = None if not is_picture else 1 if peak <= 1 else 255 if is_whole or peak > _FAR else None
    return Levels(shape, white, _typical(values), is_depth)


def _typical(values: np.ndarray) -> float:
    return float(np.median(np.abs(values))) if len(values) else 0


def _telling(frames: np.ndarray) -> np.ndarray:
    return frames[np.isfinite(frames) & (frames != 0)].astype(np.float32)


def _frames(recording: Recording, column: str, episodes: list[int], whole: bool) -> Iterator[np.ndarray]:
    """The episodes that can be read: whole, or their first, middle and last frames."""
    for episode in episodes:
        length = recording.lengths[episode]
        for start in range(0, length, 32) if whole else sorted({0, length // 2, max(0, length - 1)}):
            try:
                frames = recording.frames(episode, column, start, start + (32 if whole else 1))
            except Exception:
                break
            if len(frames):
                yield frames
