"""An image column's frames, as an entry of the observation takes them."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from rl_lightning.data.demonstrations.levels import levels_of
from rl_lightning.data.demonstrations.matching import key_of
from rl_lightning.data.demonstrations.recording import LEAVE_OUT, Recording, reading
from rl_lightning.envs import trees
from rl_lightning.envs.images import resize
from rl_lightning.envs.observations import Entry
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.trees import squeezed
from rl_lightning.errors import DemonstrationError


class FrameReader:
    """Pixels become bytes. Depths keep their values, and one that is not finite becomes 0, which means no reading."""

    def __init__(self, recording: Recording, column: str, entry: Entry, spaces: Spaces) -> None:
        self.recording, self.column, self.entry = recording, column, entry
        self._levels = levels_of(recording, column)
        is_resized = entry.is_resized or squeezed(entry.shape) != squeezed(self._levels.shape)
        self._size = spaces.image_size if is_resized else None
        self._check_units(dict(trees.leaves(spaces.observation.space))[entry.path])

    def _check_units(self, space: gym.Space) -> None:
        typical = self._levels.typical
        if self.entry.kind == "pixels":
            fits = bool(self._levels.white)
        elif self.entry.dtype.kind == "f":
            fits = typical <= 10 * np.max(np.abs([getattr(space, end, np.inf) for end in ("low", "high")], dtype=float))
        else:
            fits = typical % 0.5 == 0
        if not fits:
            raise DemonstrationError(
                f"Column {self.column} of {self.recording.path} holds values around {typical:.4g}, but "
                f"{self.entry.name} is {space}. Convert them to the env's units, or name another with demo_columns."
            )

    def check(self, episodes: Sequence[int]) -> None:
        """Find missing files, without decoding any."""
        without = f"--data.drop_observations '[{key_of(self.entry.name)}]'"
        is_absent = self.entry.path and all(map(self._is_missing, episodes))
        mend = f"No episode has these frames. Fetch them, or do without the camera: {without}" if is_absent else ""
        for episode in episodes:
            with reading(self.recording.place(episode, self.column), mend):
                self.recording.check(episode, self.column, is_action=False)

    def _is_missing(self, episode: int) -> bool:
        try:
            self.recording.check(episode, self.column, is_action=False)
        except Exception as error:
            return isinstance(error, FileNotFoundError)
        return False

    def read(self, episode: int, start: int, stop: int) -> np.ndarray:
        """Frames [stop - start, *entry shape]. If the final one was not recorded, the one before stands in."""
        length, place = self.recording.lengths[episode], self.recording.place(episode, self.column)
        first = min(start, length - 1)
        with reading(place, f"Restore it, {LEAVE_OUT}, or the camera with drop_observations"):
            frames = self.recording.frames(episode, self.column, first, stop)
            if len(frames) < min(stop, length) - first:
                raise ValueError(f"it ends after {first + len(frames)} frames")
            resized = np.stack([resize(self._converted(frame), self._size) for frame in frames])
        if squeezed(resized.shape[1:]) != squeezed(self.entry.shape):
            raise DemonstrationError(
                f"The frames of {place} are {list(frames.shape[1:])}, but {list(self.entry.shape)} is needed. "
                "Give all one size with --data.image_size."
            )
        times = np.minimum(np.arange(start, stop) - first, len(frames) - 1)
        return resized.reshape(-1, *self.entry.shape)[times].astype(self.entry.dtype, copy=False)

    def _converted(self, frame: np.ndarray) -> np.ndarray:
        if self.entry.kind != "pixels":
            return np.nan_to_num(frame.astype(np.float32), copy=False, posinf=0, neginf=0)
        if frame.dtype == np.uint8:
            return frame
        white = self._levels.white or 255
        if not 0 <= frame.min() <= frame.max() <= white:
            raise ValueError(f"its pixels span {frame.min()} to {frame.max()}, and other frames' 0 to {white}")
        return np.rint(frame * np.float32(255 / white)).astype(np.uint8)
