"""Some rows of a parquet file, read without the row groups around them."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.recording import arrow_to_numpy, require


class EpisodeFile:
    """A parquet file of LeRobot's. Arrow's threads would not survive a fork, so it uses none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self._metadata = require("pyarrow.parquet").read_metadata(file)
        self.columns = self._metadata.schema.to_arrow_schema().names
        sizes = [self._metadata.row_group(number).num_rows for number in range(self._metadata.num_row_groups)]
        self.groups, self._starts = range(len(sizes)), np.cumsum([0, *sizes])

    @cached_property
    def episodes(self) -> dict[int, np.ndarray]:
        """The rows of each, in the order of their frames."""
        keys = [name for name in ("frame_index", "episode_index") if name in self.columns]
        *frames, owners = (arrow_to_numpy(self.read(name, self.groups).combine_chunks()).ravel() for name in keys)
        order = np.lexsort([*frames, owners])
        numbers, starts = np.unique(owners[order], return_index=True)
        return dict(zip(numbers.tolist(), np.split(order, starts[1:]), strict=False))

    def locate(self, rows: np.ndarray) -> tuple[range, np.ndarray]:
        """The row groups that hold these rows, and the rows' places in them."""
        first, last = np.searchsorted(self._starts, [rows.min(), rows.max()], "right") - 1
        return range(first, last + 1), rows - self._starts[first]

    def read(self, column: str, groups: range) -> Any:
        if column not in self.columns:
            raise ValueError(f"{self.path.name} lacks it")
        with require("pyarrow.parquet").ParquetFile(self.path, metadata=self._metadata, pre_buffer=False) as file:
            return file.read_row_groups(groups, [column], use_threads=False)[column]
