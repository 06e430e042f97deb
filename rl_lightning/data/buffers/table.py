"""Preallocated columns: in memory, in memory-mapped files, or on a torch device."""

import math
import mmap
import os
import shutil
import tempfile
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from rl_lightning import room
from rl_lightning.data.buffers.batch import Arrays
from rl_lightning.errors import ConfigError
from rl_lightning.transfers import send

# The most that links, item sizes and priorities take for a row. They always stay in memory.
BOOKKEEPING_BYTES = 36


def _row_bytes(like: np.ndarray) -> int:
    return like.itemsize * math.prod(like.shape[1:])


def _as_tensor(column: Any) -> torch.Tensor:
    """`torch.as_tensor` would copy the column to the default device."""
    return column if isinstance(column, torch.Tensor) else torch.from_numpy(column)


def buffer_need(size: int, otherwise: str = "give it a directory to keep its columns on disk") -> room.Need:
    return room.Need("The buffer", size, f"Lower its capacity, or {otherwise}.")


class Table:
    """`capacity` rows of each column of a schema, as NumPy arrays."""

    def __init__(self, schema: Arrays, capacity: int) -> None:
        self.schema = dict(schema)
        self.capacity = capacity
        self._require_room(capacity * sum(map(_row_bytes, schema.values())), capacity * BOOKKEEPING_BYTES)
        self.columns = {name: self._allocate(like) for name, like in schema.items()}

    def write(self, where: slice | np.ndarray, rows: Arrays) -> None:
        for name, values in rows.items():
            self.columns[name][where] = values

    def take(self, slots: np.ndarray, exceptions: Arrays | None = None) -> dict[str, Any]:
        """Copy out rows as [*slots.shape, ...]. A column named in `exceptions` has slots of its own."""
        own = exceptions or {}
        return {name: column.take(own.get(name, slots), 0) for name, column in self.columns.items()}

    def place(self, values: np.ndarray) -> Any:
        """Put an array where `take` puts its results."""
        return values

    def view(self, rows: int) -> dict[str, torch.Tensor]:
        """The first rows, not copied, in tensors whose storage ends where they do."""
        return {name: torch.from_numpy(column[:rows]) for name, column in self.columns.items()}

    def widened(self, name: str, rows: int) -> Any:
        """A float64 copy of the first rows of an integer column, for `replace`."""
        old = self.view(rows)[name]
        if not torch.equal(old.double().long(), old):
            raise ConfigError(f"Column {name!r} holds integers too large to mix with floats. Use two columns.")
        like = self.schema[name].astype(np.float64)
        self._require_room(self.capacity * _row_bytes(like), 0)
        column = self._allocate(like)
        _as_tensor(column)[:rows] = old
        return column

    def replace(self, name: str, widened: Any) -> None:
        self.columns[name] = widened
        self.schema[name] = self.schema[name].astype(np.float64)

    def check(self, saved: dict[str, torch.Tensor], rows: int) -> None:
        found = {name: (tensor.dtype, tensor.shape) for name, tensor in saved.items()}
        if found != {name: (tensor.dtype, tensor.shape) for name, tensor in self.view(rows).items()}:
            raise ValueError(f"its columns do not hold {rows} rows")

    def load(self, saved: dict[str, torch.Tensor]) -> None:
        for name, tensor in saved.items():
            _as_tensor(self.columns[name])[: len(tensor)] = tensor

    def _require_room(self, columns: int, bookkeeping: int) -> None:
        room.require_memory([buffer_need(columns + bookkeeping)])

    def _allocate(self, like: np.ndarray) -> Any:
        return np.zeros((self.capacity, *like.shape[1:]), like.dtype)


class MappedTable(Table):
    """Columns in scratch files. These have no name, so they never clash and go however the process ends."""

    def __init__(self, schema: Arrays, capacity: int, directory: str) -> None:
        self.directory = os.path.expanduser(directory)
        try:
            os.makedirs(self.directory, exist_ok=True)
            super().__init__(schema, capacity)
        except OSError as error:
            raise ConfigError(
                f"The buffer cannot keep its columns in {directory}: {error.strerror}. Choose another directory."
            ) from error

    def _require_room(self, columns: int, bookkeeping: int) -> None:
        free = shutil.disk_usage(self.directory).free
        room.require([buffer_need(columns, "choose another directory")], free, f"on disk in {self.directory}")
        super()._require_room(0, bookkeeping)

    def _allocate(self, like: np.ndarray) -> Any:
        size = max(self.capacity * _row_bytes(like), 1)
        with tempfile.TemporaryFile(dir=self.directory) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                # Claim the blocks now: writing to a sparse mapping on a full disk kills the process.
                os.posix_fallocate(file.fileno(), 0, size)
            memory = mmap.mmap(file.fileno(), size)
        return np.ndarray((self.capacity, *like.shape[1:]), like.dtype, memory)


class DeviceTable(Table):
    """Columns as tensors on a device."""

    def __init__(self, schema: Arrays, capacity: int, device: str) -> None:
        try:
            self.device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ConfigError(
                f"The buffer's device {device!r} is not available here. Choose another, or leave it unset."
            ) from error
        super().__init__(schema, capacity)

    def write(self, where: slice | np.ndarray, rows: Arrays) -> None:
        target = where if isinstance(where, slice) else self.place(where)
        for name, values in rows.items():
            _signed(self.columns[name])[target] = _signed(self.place(values))

    def take(self, slots: np.ndarray, exceptions: Arrays | None = None) -> dict[str, Any]:
        common = self.place(slots)
        own = {name: self.place(other) for name, other in (exceptions or {}).items()}
        return {
            name: _signed(column)[own.get(name, common)].view(column.dtype) for name, column in self.columns.items()
        }

    def place(self, values: np.ndarray) -> Any:
        # The copy gives torch what it insists on: writable memory and positive strides.
        return send(values.copy() if isinstance(values, np.ndarray) else values, self.device)

    def view(self, rows: int) -> dict[str, torch.Tensor]:
        # torch.save writes all the storage behind a slice. Through DLPack the slice gets a storage to itself.
        # DLPack takes only the current GPU's tensors.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            return {name: torch.from_dlpack(column[:rows]) for name, column in self.columns.items()}

    def _require_room(self, columns: int, bookkeeping: int) -> None:
        if self.device.type == "cuda":
            room.require_cuda_memory([buffer_need(columns, "give it the device cpu")], self.device)
            columns = 0
        room.require_memory([buffer_need(columns + bookkeeping)])

    def _allocate(self, like: np.ndarray) -> Any:
        dtype = torch.from_numpy(like).dtype
        return torch.empty((self.capacity, *like.shape[1:]), dtype=dtype, device=self.device)


_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _signed(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits in a dtype that torch can index: it has few kernels for wide unsigned integers."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor
