"""Columns that stay arrays on their way from a buffer or a replay to the next replay."""

from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.tracing.lookout import is_undisturbed


class LazyTensors(UserDict[str, Tensor]):
    """Makes a tensor of an array only when it is read. For a small batch, converting all costs as much as a layer."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self.data = columns

    def __getitem__(self, name: str) -> Tensor:
        value = self.data[name]
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def as_held(columns: Mapping[str, Any]) -> Any:
    """A dict of the columns, with any arrays left as they are."""
    return columns.data if type(columns) is LazyTensors else columns


def for_replay(columns: dict[str, Tensor]) -> Any:
    """For columns that many replays will read. A user's code always gets a plain dict."""
    if is_undisturbed() and all(column.is_cpu for column in columns.values()):
        return LazyTensors({name: column.numpy() for name, column in columns.items()})
    return columns


def rows_of(columns: dict[str, Tensor], order: Tensor) -> Any:
    if type(columns) is LazyTensors:
        index = order.numpy()
        return LazyTensors({name: column.take(index, 0) for name, column in as_held(columns).items()})
    return {name: column.index_select(0, order) for name, column in columns.items()}


def pieces(columns: dict[str, Tensor], size: int) -> Iterator[dict[str, Tensor]]:
    """Columns [rows, ...] in batches of `size` rows."""
    kind, held = type(columns), as_held(columns)
    for start in range(0, len(next(iter(held.values()))), size):
        yield kind({name: column[start : start + size] for name, column in held.items()})
