"""Joining and picking rows. A tensor env's large columns are tensors on its device, and all others are arrays."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.observations import Columns
from rl_lightning.transfers import send


def concatenate(tables: Sequence[Columns]) -> Columns:
    """Each column ends up where the last table has it."""
    if len(tables) == 1:
        return tables[0]
    return {name: _joined(list(map(itemgetter(name), tables))) for name in tables[0]}


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[-1], Tensor):
        return torch.cat([send(part, parts[-1].device) for part in parts])
    return np.concatenate(parts)


def select(table: Columns, rows: np.ndarray) -> Columns:
    """`rows` are flags [rows], or indices of any shape."""
    picked: dict[str, Any] = {}
    # `take` is several times as fast as indexing, and flags on a device would be counted there, and waited for.
    rows = rows.nonzero()[0] if rows.dtype == bool else rows
    index: Tensor | None = None
    for name, column in table.items():
        if isinstance(column, Tensor):
            if index is None:
                index = send(rows, column.device)
            picked[name] = column.index_select(0, index.view(-1)).view(*index.shape, *column.shape[1:])
        else:
            picked[name] = column.take(rows, 0)
    return picked
