"""The settings that an env's constructor is given."""

import copy
from argparse import Namespace
from collections.abc import Mapping, MutableMapping
from dataclasses import is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

# More values than this are a dataset, which every copy would hold again.
_LARGEST_COPY = 100_000


def own_copy(value: Any) -> Any:
    """Settings that one env may pop or change in place. A live object, such as a model or a connection, is shared."""
    if isinstance(value, partial):
        return partial(value.func, *own_copy(value.args), **own_copy(value.keywords))
    if type(value) in (list, tuple, set) and len(value) <= _LARGEST_COPY:
        return type(value)(map(own_copy, value))
    if isinstance(value, dict):
        return _refilled(copy.copy(value), value)
    if isinstance(value, Namespace | SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        twin = copy.copy(value)
        _refilled(getattr(twin, "__dict__", {}), getattr(value, "__dict__", {}))
        return twin
    if type(value).__name__ == "Tensor" and value.numel() <= _LARGEST_COPY and not value.requires_grad:
        return value.clone()
    if type(value).__name__ in ("ndarray", "DataFrame") and value.size <= _LARGEST_COPY:
        return value.copy()
    return copy.deepcopy(value) if type(value).__name__ in ("DictConfig", "ConfigDict") else value


def _refilled(twin: MutableMapping[Any, Any], original: Mapping[Any, Any]) -> Any:
    for key, item in original.items() if len(original) <= _LARGEST_COPY else ():
        twin[key] = own_copy(item)
    return twin


def overlaid(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings are merged too. An empty dict, or one of another `class_path` or `type`, replaces the old."""
    merged = dict(below)
    for key, value in above.items():
        old: Any = below.get(key)
        is_nested = value and isinstance(value, Mapping) and isinstance(old, Mapping)
        is_same_kind = is_nested and all(
            value.get(name, old[name]) == old[name] for name in ("class_path", "type") if name in old
        )
        merged[key] = overlaid(old, value) if is_same_kind else value
    return merged
