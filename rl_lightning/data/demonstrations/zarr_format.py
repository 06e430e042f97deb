"""Diffusion Policy's zarr, as a folder or a zip: episodes end to end in `data/`, cut by `meta/episode_ends`."""

import os
import warnings
import zipfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.recording import Recording, require
from rl_lightning.envs.observations import Columns

_MARK = "meta/episode_ends/"


def root_in_zip(path: Path) -> str | None:
    """The folder within a zip that holds the recording, if one does."""
    with zipfile.ZipFile(path) as archive:
        return min((name.partition(_MARK)[0] for name in archive.namelist() if _MARK in name), key=len, default=None)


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
        self._files: set[str] = set()
        if not path.is_dir():
            with zipfile.ZipFile(path) as archive:
                self._files = set(archive.namelist())

    def check(self, episode: int, column: str) -> None:
        """zarr reads a missing chunk as zeros. It may leave out one that is all zeros, which no image is."""
        if (array := self._arrays().get(column)) is None:
            return
        rows, (start, stop) = array.chunks[0], self._starts[episode : episode + 2]
        for number, *rest in product(range(start // rows, -(-stop // rows)), *map(range, array.cdata_shape[1:])):
            name = f"{array.path}/{array.metadata.encode_chunk_key((number, *rest))}"
            if name not in self._files and not (self.path / name).exists():
                if column in self.images:
                    raise FileNotFoundError(f"{name} is missing")
                warnings.warn(
                    f"{self.path} lacks {name}, so column {column} reads as zeros in episode {episode}. "
                    "Unless it was all zeros there, restore the file.",
                    stacklevel=1,
                )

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
