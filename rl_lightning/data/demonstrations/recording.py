"""What every on-disk format offers."""

import io
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from rl_lightning.envs.observations import Columns
from rl_lightning.naming import import_extra


class Recording(ABC):
    """Episodes of named columns. Small columns are read by the episode, and images by the frame.

    `action`, `reward`, `terminated` and `action_mask` mean what they do in training, where a format has them.
    It keeps no open file across a fork.

    Attributes:
        path: Where it is.
        lengths: The actions in each episode, by the episode's number.
        shapes: The shape of one row of each small column.
        images: The shape of one frame of each image column.
        spaces: The observation and action space, if the format records them.
        clocks: The small columns that hold the time of day, whatever their names.
    """

    path: Path
    lengths: dict[int, int]
    shapes: dict[str, tuple[int, ...]]
    images: dict[str, tuple[int, ...]]
    spaces: tuple[gym.Space, gym.Space] | None = None
    clocks: tuple[str, ...] = ()
    has_final_observations = False

    @abstractmethod
    def read(self, episode: int) -> Columns:
        """Every small column [time, ...]. An observation may have one more row, for the episode's final one."""

    @abstractmethod
    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        """Frames [time, ...] as uint8, as many of those from `start` to `stop` as there are."""

    def check(self, episode: int, column: str, is_action: bool) -> None:  # noqa: B027
        """Find a missing file now that reading would find only later, or never."""


def require(module: str) -> Any:
    return import_extra(module, "demonstrations", "This")


def decode_image(encoded: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """A PNG or JPEG file's pixels. A grey one gets a channel axis if `shape` has one."""
    pixels = np.asarray(Image.open(io.BytesIO(encoded)))
    return pixels[..., None] if pixels.ndim < len(shape) else pixels


def arrow_to_numpy(values: Any) -> np.ndarray:
    """An Arrow array of numbers, or of nested lists of them, as [rows, ...]. A missing number becomes NaN."""
    shape = [len(values)]
    values = getattr(values, "storage", values)
    while hasattr(values, "value_lengths"):
        lengths = set(values.value_lengths().to_pylist())
        if len(lengths) > 1:
            raise ValueError("its rows differ in length")
        shape.append(lengths.pop() if lengths else 0)
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)
