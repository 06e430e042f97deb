"""What a caller adds, checked in full before a buffer changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rl_lightning.errors import ConfigError

Arrays = dict[str, np.ndarray]


@dataclass(slots=True)
class Batch:
    """Rows on their way into a buffer.

    Args:
        columns: What is stored, each [rows, ...].
        envs: The env of each row.
        lengths: Rows in each item, if the caller does the cutting (sequences and fragments).
    """

    columns: Arrays
    envs: np.ndarray
    lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.envs)

    def item_lengths(self) -> np.ndarray:
        return np.ones(len(self), np.int64) if self.lengths is None else self.lengths

    def row(self, at: int) -> "Batch":
        return Batch({name: values[at : at + 1] for name, values in self.columns.items()}, self.envs[at : at + 1])


def to_array(name: str, values: Any) -> np.ndarray:
    try:
        array = values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(
            f"{name!r} is ragged or has no NumPy dtype: give numbers, in one shape for every row. ({error})"
        ) from None
    if array.dtype.kind not in "biuf":
        raise ConfigError(f"{name!r} must hold numbers or booleans, not {array.dtype}. Encode or drop it.")
    return array


def read_batch(rows: Mapping[str, Any], storage_unit: str, staying: Arrays | None = None) -> Batch:
    """A tensor with rows that `staying` has the schema of stays where it is, and is not read."""
    if not hasattr(rows, "items"):
        raise ConfigError(f"Add a mapping of column names to rows, not a {type(rows).__name__}.")
    columns = {
        name: values if staying and _fits(values, staying.get(name)) else to_array(name, values)
        for name, values in rows.items()
    }
    lengths = columns.pop("seq_lens", None) if storage_unit == "sequences" else None
    count = _count_rows(columns)
    envs = columns.pop("env", None)
    if not count:
        return Batch(columns, np.zeros(0, int))
    if envs is not None and (envs.ndim != 1 or envs.dtype.kind not in "iu" or not columns):
        raise ConfigError("'env' must give one integer per row of the other columns.")
    if storage_unit == "fragments":
        lengths = np.array([count])
    elif storage_unit == "sequences":
        lengths = _sequence_lengths(lengths, count)
    return Batch(columns, np.zeros(count, int) if envs is None else envs, lengths)


def _fits(values: Any, like: np.ndarray | None) -> bool:
    """Flags are needed on the host."""
    if not isinstance(values, torch.Tensor) or like is None or (like.ndim == 1 and like.dtype == bool):
        return False
    return not values.requires_grad and values.dtype == torch.from_numpy(like).dtype


def _count_rows(columns: Arrays) -> int:
    try:
        counts = set(map(len, columns.values()))
    except TypeError:
        name = next(name for name, values in columns.items() if not values.ndim)
        raise ConfigError(f"Column {name!r} is a single value. Give a list of rows: [value].") from None
    if len(counts) > 1:
        found = ", ".join(f"{name!r} has {len(values)}" for name, values in columns.items())
        raise ConfigError(f"Columns are ragged: each needs the same number of rows, but {found}.")
    return counts.pop() if counts else 0


def _sequence_lengths(lengths: np.ndarray | None, count: int) -> np.ndarray:
    if lengths is None or lengths.ndim != 1 or lengths.dtype.kind not in "iu":
        raise ConfigError("Sequences need 'seq_lens': a list of whole numbers, one per sequence.")
    if lengths.sum() != count or lengths.min() < 1:
        raise ConfigError(f"'seq_lens' must be positive and add up to the {count} rows, not {lengths}.")
    return lengths.astype(np.int64)


def schema_of(columns: Arrays) -> Arrays:
    """A schema is columns with no rows: names, dtypes and the shape of a row."""
    for name in columns:
        if not isinstance(name, str):
            raise ConfigError(f"Column names must be strings, not {name!r}.")
    return {str(name): np.empty((0, *a.shape[1:]), a.dtype.name) for name, a in columns.items()}


def conform(batch: Batch, schema: Arrays, given: Mapping[str, Any]) -> list[str]:
    """Cast the batch to the schema, and return the integer columns that must widen to float64 first."""
    if batch.columns.keys() != schema.keys():
        raise ConfigError(
            f"Columns changed: the buffer holds {list(schema)}, but got {list(batch.columns)}. "
            "Give the same ones every time."
        )
    to_widen = []
    for name, values in batch.columns.items():
        held = schema[name]
        if values.shape[1:] != held.shape[1:]:
            raise ConfigError(
                f"Column {name!r} changed shape: its rows are {held.shape[1:]}, not {tuple(values.shape[1:])}."
            )
        if isinstance(values, torch.Tensor) or values.dtype == held.dtype:
            continue
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(held.dtype)
        # Rounding between floats is expected. Anything else must keep the value.
        rounds = held.dtype.kind == values.dtype.kind == "f"
        same = np.isfinite(cast) == np.isfinite(values) if rounds else cast == values
        if same.all():
            batch.columns[name] = cast
        elif held.dtype == np.int64 and values.dtype == np.float64 and isinstance(given[name], list | tuple):
            # A plain list states no dtype: rewards of [0] and then [0.5] are one column of floats.
            to_widen.append(name)
        else:
            raise ConfigError(
                f"Column {name!r} is {held.dtype}, which cannot hold {values[~same][0]}. "
                f"Give it as {values.dtype} from the first row on."
            )
    return to_widen
