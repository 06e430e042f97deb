"""Diffusion Policy's zarr, as a folder or a zip: episodes end to end in `data/`, cut by `meta/episode_ends`."""

import json
import math
import os
import re
import zipfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.recording import LEAVE_OUT, NOT_NUMBERS, Recording, is_hidden, require
from rl_lightning.errors import DemonstrationError

_MARK = "meta/episode_ends/"
_NUMBERS = re.compile(r"[<>|][biuf]\d|bool|u?int\d+|float\d+")
_TEXT = re.compile(r"^[<>|][OSU]|string|utf|bytes")
# A read costs a millisecond however small it is, so episodes that are read in order are read ahead.
_BLOCK_BYTES, _BLOCK_CHUNKS = 2**22, 64


def root_in_zip(path: Path) -> str | None:
    """The folder within a zip that holds the recording, if one does."""
    with zipfile.ZipFile(path) as archive:
        roots = {name.partition(_MARK)[0] for name in archive.namelist() if _MARK in name}
    return min((root for root in sorted(roots) if not is_hidden(root)), key=len, default=None)


class ZarrRecording(Recording):
    """An array in a group, such as `data/action/arm`, is the column `action.arm`."""

    format, keeps_order, is_a_robots = "Diffusion Policy zarr", False, True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._root = "" if path.is_dir() else root_in_zip(path) or ""
        self._opened: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._starts = [0, *self._array("meta/episode_ends")[:].tolist()]
        self.lengths = dict(enumerate(np.diff(self._starts).tolist()))
        self._names: dict[str, str] = {}
        self._rows: dict[str, int] = {}
        self._files: set[str] = set()
        if path.is_dir():
            self._find_columns(path / "data", "data")
        else:
            with zipfile.ZipFile(path) as archive:
                self._files = set(archive.namelist())
                self._find_columns(zipfile.Path(archive, f"{self._root}data/"), "data")
        self._often_blank: dict[str, bool] = {}
        self._blocks: dict[str, tuple[int, np.ndarray]] = {}

    def _find_columns(self, folder: Any, name: str) -> None:
        """In a folder, or one of a zip. zarr's own listing opens every array, and fails on an unknown codec."""
        described = next((folder / each for each in ("zarr.json", ".zarray") if (folder / each).exists()), None)
        metadata = json.loads(described.read_bytes()) if described else {}
        if "shape" not in metadata:
            for child in sorted(folder.iterdir(), key=lambda each: each.name):
                if child.is_dir() and not is_hidden(child.name):
                    self._find_columns(child, f"{name}/{child.name}")
            return
        column, dtype = name.removeprefix("data/").replace("/", "."), metadata.get("dtype", metadata.get("data_type"))
        rows, *shape = metadata["shape"] or [0]
        self._names[column], self._rows[column] = name, rows
        if _TEXT.search(str(dtype)) and rows >= self._starts[-1] and shape in ([], [1]):
            self._add_text(column)
        elif not _NUMBERS.fullmatch(str(dtype)):
            self.unusable[column] = NOT_NUMBERS
        elif rows in (0, 1, len(self.lengths)) and rows != self._starts[-1]:
            self.unusable[column] = "it has no row for each step"
        else:
            self._add_array(column, tuple(shape), np.dtype(dtype))

    def has_final_frame(self, episode: int, column: str) -> bool:
        total = self._starts[-1]
        return self._rows[column] == total + len(self.lengths) and total in self._rows.values()

    def _span(self, episode: int, column: str) -> tuple[int, int]:
        finals = self.has_final_frame(episode, column)
        return self._starts[episode] + finals * episode, self._starts[episode + 1] + finals * (episode + 1)

    def check(self, episode: int, column: str, is_action: bool) -> None:
        """zarr reads a lost file as zeros, but may also leave out one that holds nothing else.

        That is believed only of a column whose files hold such rows too, as sparse rewards do, and never of actions.
        """
        self._check_rate(column)
        for _, name in self._absent(column, *self._span(episode, column)):
            if column in self.images:
                raise FileNotFoundError(f"{name} is missing, and would read as zeros")
            if is_action or not self._is_often_blank(column):
                raise DemonstrationError(
                    f"Column {column} in episode {episode} of {self.path} would read as zeros: {name} is missing. "
                    f"Restore it, or {LEAVE_OUT}. If it did hold only zeros, write the array with write_empty_chunks."
                )

    def _check_rate(self, column: str) -> None:
        """Rows after the last episode are harmless if they are blank, or if every column has some."""
        rows, total = self._rows[column], self._starts[-1]
        if rows > total + 1 and total in self._rows.values() and not self.has_final_frame(0, column):
            array = self._column(column)
            if (array[-1] != (array.fill_value or 0)).any():
                raise DemonstrationError(
                    f"Column {column} of {self.path} has {rows:,} rows for {total:,} steps, so they cannot be paired. "
                    "Resample it to a row for each step, or leave it out with drop_observations."
                )

    def _absent(self, column: str, start: int, stop: int) -> Iterator[tuple[slice, str]]:
        """The rows and the name of each file that is not there, for the rows from `start` to `stop`."""
        array = self._column(column)
        rows, *sizes = array.shards or array.chunks
        across = [range(-(-length // size)) for length, size in zip(array.shape[1:], sizes, strict=True)]
        for number, *rest in product(range(start // rows, -(-min(stop, array.shape[0]) // rows)), *across):
            name = f"{array.path}/{array.metadata.encode_chunk_key((number, *rest))}"
            if name not in self._files and not (self.path / name).exists():
                yield slice(number * rows, (number + 1) * rows), name

    def _is_often_blank(self, column: str) -> bool:
        if column not in self._often_blank:
            array = self._column(column)
            is_blank = (array[:] == (array.fill_value or 0)).reshape(array.shape[0], -1).all(1)
            for rows, _ in self._absent(column, 0, len(is_blank)):
                is_blank[rows] = False
            self._often_blank[column] = bool(is_blank.any())
        return self._often_blank[column]

    def read(self, episode: int, column: str) -> np.ndarray:
        array, (start, stop) = self._column(column), self._span(episode, column)
        first, block = self._blocks.get(column, (0, np.arange(0)))
        if not first <= start < stop <= first + len(block):
            chunk_bytes = array.dtype.itemsize * array.chunks[0] * math.prod(array.shape[1:])
            size = array.chunks[0] * int(np.clip(_BLOCK_BYTES // max(1, chunk_bytes), 0, _BLOCK_CHUNKS))
            is_in_order = first <= start <= first + len(block) + 4 * (stop - start)
            try:
                first, block = start, array[start : stop + size * is_in_order]
            except Exception:
                # A damaged chunk must fail only its own episodes.
                return array[start:stop]
            self._blocks[column] = first, block
        return block[start - first : stop - first]

    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        first, end = self._span(episode, column)
        return self._column(column)[first + start : min(first + stop, end)].reshape(-1, *self.images[column])

    def _column(self, column: str) -> Any:
        return self._array(self._names[column])

    def _array(self, name: str) -> Any:
        zarr, process = require("zarr"), os.getpid()
        if process not in self._opened:
            is_zip = not self.path.is_dir()
            store = (
                zarr.storage.ZipStore(self.path, mode="r")
                if is_zip
                else zarr.storage.LocalStore(self.path, read_only=True)
            )
            self._opened = {process: (store, {})}
        store, arrays = self._opened[process]
        if name not in arrays:
            arrays[name] = zarr.open_array(store, path=self._root + name, mode="r")
        return arrays[name]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}, "_blocks": {}}
