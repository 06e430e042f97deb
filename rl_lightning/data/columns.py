"""Joining and picking rows. A tensor env's large columns are tensors on its device, and all others are arrays."""

from collections.abc import Sequence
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
    return {name: _joined([table[name] for table in tables]) for name in tables[0]}


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[-1], Tensor):
        return torch.cat([send(part, parts[-1].device) for part in parts])
    return np.concatenate(parts)


def select(table: Columns, rows: np.ndarray) -> Columns:
    """`rows` are flags [rows], or indices of any shape."""
    picked: dict[str, Any] = {}
    index: Tensor | None = None
    for name, column in table.items():
        if isinstance(column, Tensor):
            if index is None:
                # Flags on a device would have to be counted there, and waited for.
                index = send(np.flatnonzero(rows) if rows.dtype == bool else rows, column.device)
            picked[name] = column.index_select(0, index.view(-1)).view(*index.shape, *column.shape[1:])
        else:
            picked[name] = column[rows]
    return picked
