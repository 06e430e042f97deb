"""A vector env's info, one env at a time."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np


class BatchedInfos(Sequence[Mapping[str, Any]]):
    """Each env's info is unbatched only on demand. Where an episode ended within the step, it is the final one.

    Args:
        info: A dict of arrays with Gymnasium's `_key` masks, or a list with a dict for each env.
        count: How many envs there are.
    """

    def __init__(self, info: Any, count: int) -> None:
        self._info, self._count = info, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        info = self.as_given(index)
        return info.get("final_info") or info

    def as_given(self, index: int) -> Mapping[str, Any]:
        if not 0 <= index < self._count:
            raise IndexError(index)
        return self._unbatch(self._info, index) if isinstance(self._info, Mapping) else self._info[index] or {}

    def only(self, keys: Collection[str]) -> Sequence[Mapping[str, Any]]:
        """Infos that are quicker to read, since they may lack all but these keys, or none if no env has any."""
        if not self._info or not isinstance(self._info, Mapping):
            return self if self._info else ()
        kept = [key for key in (*keys, "final_info") if key in self._info]
        info = {name: self._info[name] for key in kept for name in (key, f"_{key}") if name in self._info}
        return BatchedInfos(info, self._count) if info else ()

    def numbers(self) -> dict[str, np.ndarray] | None:
        """Every column [env] by its dotted key, or None if there is more to these infos than plain numbers."""
        return _numbers(self._info, self._count) if isinstance(self._info, Mapping) else None

    def _unbatch(self, info: Mapping[Any, Any], index: int) -> dict[str, Any]:
        """What is not by env, such as a simulator's own log, is left out."""
        return {
            key: self._unbatch(value, index) if isinstance(value, Mapping) else value[index]
            for key, value in info.items()
            if not (str(key).startswith("_") and key[1:] in info)
            and (isinstance(value, Mapping) or self._is_by_env(value))
            and (f"_{key}" not in info or info[f"_{key}"][index])
        }

    def _is_by_env(self, value: Any) -> bool:
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        return tuple(shape[:1]) == (self._count,)


def _numbers(info: Mapping[Any, Any], count: int, prefix: str = "") -> dict[str, np.ndarray] | None:
    columns: dict[str, np.ndarray] = {}
    for key, value in info.items():
        if key == "final_info" or str(key).startswith("_"):
            return None
        if isinstance(value, Mapping) and (inner := _numbers(value, count, f"{prefix}{key}.")) is not None:
            columns |= inner
        elif isinstance(value, np.ndarray) and value.shape == (count,) and value.dtype.kind in "biuf":
            columns[f"{prefix}{key}"] = value
        else:
            return None
    return columns


def row_of(batch: Any, index: int) -> Any:
    """One env's share of a batched value, which Dict and Tuple spaces batch leaf by leaf."""
    if isinstance(batch, dict):
        return {key: row_of(value, index) for key, value in batch.items()}
    return tuple(row_of(value, index) for value in batch) if isinstance(batch, tuple) else batch[index]
