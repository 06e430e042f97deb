"""Diffusion Policy's zarr, as a folder or a zip: episodes end to end in `data/`, cut by `meta/episode_ends`."""

import os
import zipfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.recording import Recording, require
from rl_lightning.envs.observations import Columns
from rl_lightning.errors import DemonstrationError

_MARK = "meta/episode_ends/"
# September 2001, in seconds. Finer units give more.
_UNIX_TIME = 1e9


def root_in_zip(path: Path) -> str | None:
    """The folder within a zip that holds the recording, if one does."""
    with zipfile.ZipFile(path) as archive:
        return min((name.partition(_MARK)[0] for name in archive.namelist() if _MARK in name), key=len, default=None)


def _is_clock(values: np.ndarray) -> bool:
    if values.dtype.kind not in "iuf" or len(values) < 2:
        return values.dtype.kind == "M"
    return bool((values > _UNIX_TIME).all() and (values[1:] >= values[:-1]).mean() > 0.9)


class ZarrRecording(Recording):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._opened: dict[int, dict[str, Any]] = {}
        arrays = self._arrays()
        self._starts = [0, *self._open()["meta/episode_ends"][:].tolist()]
        self.lengths = dict(enumerate(np.diff(self._starts).tolist()))
        self.images = {name: array.shape[1:] for name, array in arrays.items() if array.ndim == 4}
        self._small = {name: array[:] for name, array in arrays.items() if name not in self.images}
        self.shapes = {name: values.shape[1:] for name, values in self._small.items()}
        self.clocks = tuple(name for name, values in self._small.items() if _is_clock(values))
        self._often_blank: dict[str, bool] = {}
        self._files: set[str] = set()
        if not path.is_dir():
            with zipfile.ZipFile(path) as archive:
                self._files = set(archive.namelist())

    def check(self, episode: int, column: str, is_action: bool) -> None:
        """zarr reads a lost file as zeros, but may also leave out one that holds nothing else.

        That is believed only of a column whose files hold such rows too, as sparse rewards do, and never of actions.
        """
        if column not in self._arrays():
            return
        for _, name in self._absent(column, *self._starts[episode : episode + 2]):
            if is_action or column in self.images or not self._is_often_blank(column):
                raise DemonstrationError(
                    f"Column {column} in episode {episode} of {self.path} would read as zeros: {name} is missing. "
                    "Restore it, or leave the episode out with demo_episodes. If it did hold only zeros, "
                    "write the array with write_empty_chunks."
                )

    def _absent(self, column: str, start: int, stop: int) -> Iterator[tuple[slice, str]]:
        """The rows and the name of each file that is not there, for the rows from `start` to `stop`."""
        array = self._arrays()[column]
        rows, *sizes = array.shards or array.chunks
        across = [range(-(-length // size)) for length, size in zip(array.shape[1:], sizes, strict=True)]
        for number, *rest in product(range(start // rows, -(-min(stop, array.shape[0]) // rows)), *across):
            name = f"{array.path}/{array.metadata.encode_chunk_key((number, *rest))}"
            if name not in self._files and not (self.path / name).exists():
                yield slice(number * rows, (number + 1) * rows), name

    def _is_often_blank(self, column: str) -> bool:
        if column not in self._often_blank:
            values = self._small[column]
            is_blank = (values == (self._arrays()[column].fill_value or 0)).reshape(len(values), -1).all(1)
            for rows, _ in self._absent(column, 0, len(values)):
                is_blank[rows] = False
            self._often_blank[column] = bool(is_blank.any())
        return self._often_blank[column]

    def read(self, episode: int) -> Columns:
        return {name: values[self._starts[episode] : self._starts[episode + 1]] for name, values in self._small.items()}

    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        offset = self._starts[episode]
        frames = self._arrays()[column][offset + start : offset + min(stop, self.lengths[episode])]
        if frames.dtype == np.uint8:
            return frames
        if not 0 <= frames.min() <= frames.max() <= 255:
            raise ValueError(f"its pixels span {frames.min()} to {frames.max()}, not 0 to 255")
        return (frames * 255 if frames.max() <= 1 else frames).round().astype(np.uint8)

    def _arrays(self) -> dict[str, Any]:
        if os.getpid() not in self._opened:
            self._opened = {os.getpid(): dict(sorted(self._open()["data"].arrays()))}
        return self._opened[os.getpid()]

    def _open(self) -> Any:
        zarr = require("zarr")
        if self.path.is_dir():
            return zarr.open_group(zarr.storage.LocalStore(self.path, read_only=True), mode="r")
        return zarr.open_group(zarr.storage.ZipStore(self.path, mode="r"), path=root_in_zip(self.path), mode="r")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}
