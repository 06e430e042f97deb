"""An HDF5 file that is open only while it is read."""

from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.recording import require

# The shape and the type of each array, by its name.
Listing = dict[str, tuple[tuple[int, ...], np.dtype]]


class Hdf5File:
    """Nested `with` blocks share one opening, whose cost grows with the number of groups in the file."""

    def __init__(self, path: Path) -> None:
        self._path, self._depth = path, 0
        self._file: Any = None

    def __enter__(self) -> Any:
        if not self._depth:
            self._file = require("h5py").File(self._path, "r")
        self._depth += 1
        return self._file

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._file.close()
            self._file = None


def list_arrays(group: Any) -> Listing:
    """Those in a group and below it."""
    found: Listing = {}

    def note(name: str, item: Any) -> None:
        if hasattr(item, "shape"):
            found[name] = item.shape or (), item.dtype

    group.visititems(note)
    return found
