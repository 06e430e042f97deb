"""Images, decoded when they are first asked for, and their augmentation."""

import math
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_lightning import checks
from rl_lightning.data.demonstrations.frames import FrameReader
from rl_lightning.data.demonstrations.joining import JoinedFrames
from rl_lightning.envs.observations import has_channels_last


class Camera:
    """One image column, indexed by the rows of a table of episodes.

    The first rows, as many as fit in `cache_bytes`, are kept once decoded. Forked workers share them. Samples are
    uniform, so no cleverer choice of rows would be hit more often.

    Args:
        episodes: Each episode's number in the recording.
        starts: Each episode's first row, and then the number of rows.
    """

    def __init__(
        self, frames: FrameReader | JoinedFrames, episodes: list[int], starts: np.ndarray, cache_bytes: int
    ) -> None:
        self._frames, self._episodes, self._starts = frames, episodes, starts
        self._shape, self._dtype = frames.entry.shape, frames.entry.dtype
        frame_bytes = math.prod(self._shape) * self._dtype.itemsize
        self._cached_episodes = int(np.searchsorted(starts * frame_bytes, cache_bytes, "right")) - 1
        self._allocate()

    def _allocate(self) -> None:
        self._cache = _shared((int(self._starts[self._cached_episodes]), *self._shape), self._dtype)
        self._is_ready = _shared((self._cached_episodes,), np.dtype(bool))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": None, "_is_ready": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._allocate()

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Frames [*rows.shape, *shape]."""
        frames = np.empty((*rows.shape, *self._shape), self._dtype)
        wanted = np.unique(rows)
        owners = np.searchsorted(self._starts, wanted, "right") - 1
        is_cached = owners < self._cached_episodes
        for owner in np.unique(owners[is_cached]).tolist():
            if not self._is_ready[owner]:
                # A whole episode costs little more than a few of its frames, for chunks and videos alike.
                start, stop = self._starts[owner : owner + 2]
                self._cache[start:stop] = self._decode(owner, start, stop)
                self._is_ready[owner] = True
        held = rows < len(self._cache)
        frames[held] = self._cache[rows[held]]
        wanted, owners = wanted[~is_cached], owners[~is_cached]
        breaks = np.flatnonzero((np.diff(wanted) > 1) | (np.diff(owners) > 0)) + 1
        for run, owner in zip(np.split(wanted, breaks), np.split(owners, breaks), strict=True):
            if len(run):
                inside = (rows >= run[0]) & (rows <= run[-1])
                frames[inside] = self._decode(owner[0], run[0], run[-1] + 1)[rows[inside] - run[0]]
        return frames

    def _decode(self, owner: int, start: int, stop: int) -> np.ndarray:
        offset = self._starts[owner]
        return self._frames.read(self._episodes[owner], int(start - offset), int(stop - offset))


def _shared(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that forked processes share, and that takes memory only once it is written."""
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(1, math.prod(shape) * dtype.itemsize)))


@dataclass(frozen=True)
class Augmentation:
    """Random changes that all the frames of one window share, so that motion stays what it was.

    Args:
        shift: The most pixels by which a window moves each way. Its edge is repeated.
        jitter: The largest relative change of brightness, contrast and each colour's gain. Depths get none.
    """

    shift: int = 0
    jitter: float = 0.0

    def __post_init__(self) -> None:
        checks.count("demo_shift", self.shift, 0)
        checks.fraction("demo_jitter", self.jitter)

    def __call__(self, windows: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Change `windows` [batch, ..., *shape] in place."""
        if not (self.shift or self.jitter):
            return windows
        images = windows if len(shape) > 2 else windows[..., None]
        images = images if len(shape) == 2 or has_channels_last(shape) else np.moveaxis(images, -3, -1)
        height, width, channels = images.shape[-3:]
        for frames in images:
            down, right = rng.integers(-self.shift, self.shift + 1, 2)
            changed = frames.take(np.arange(height) - down, -3, mode="clip")
            changed = changed.take(np.arange(width) - right, -2, mode="clip")
            if self.jitter and windows.dtype == np.uint8:
                brightness, contrast, *gains = 1 + rng.uniform(-self.jitter, self.jitter, 2 + channels)
                mean = np.float32(changed.mean())
                changed = ((changed - mean) * np.float32(contrast) + mean) * np.float32(brightness * np.array(gains))
                changed = changed.clip(0, 255)
            frames[...] = changed
        return windows
