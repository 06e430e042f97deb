"""Turn state into tensors and primitives, which is all that `torch.load(weights_only=True)` opens.

torch is imported only where a tensor is made, so that an env worker can keep state without it.
"""

import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_TAG = "__packed__"
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def pack(value: Any) -> Any:
    """A plain copy of `value` that `unpack` turns back. Raises `TypeError` for what has no plain form."""
    return with_tensors(snapshot(value))


def snapshot(value: Any) -> Any:
    """What `pack` returns, except that its arrays are still NumPy's."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if _is_tensor(value):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: kind, "value": np.array(value, order="C")}
    if isinstance(value, np.random.Generator):
        return {_TAG: "generator", "value": snapshot(value.bit_generator.state)}
    if isinstance(value, np.random.RandomState):
        return {_TAG: "random_state", "value": snapshot(value.get_state())}
    if isinstance(value, deque):
        return {_TAG: "deque", "value": snapshot(list(value)), "maxlen": value.maxlen}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "value": value.hex()}
    if isinstance(value, Mapping):
        return {_plain_key(key): snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(snapshot(item) for item in value)
    if isinstance(value, set):
        return {_plain_key(item) for item in value}
    raise TypeError(f"a {type(value).__name__} is not made of numbers, text, arrays, lists and dicts")


def _plain_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(_plain_key(part) for part in key)
    return key.item() if isinstance(key, np.generic) else snapshot(key)


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def with_tensors(packed: Any) -> Any:
    """A snapshot as `pack` would have made it. The two share memory."""
    import torch

    return _map_arrays(packed, lambda array: torch.from_numpy(np.asarray(array)))


def with_arrays(packed: Any) -> Any:
    """The inverse of `with_tensors`."""
    return _map_arrays(packed, np.asarray)


def _map_arrays(packed: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(packed, list | tuple):
        return type(packed)(_map_arrays(item, convert) for item in packed)
    if not isinstance(packed, dict):
        return packed
    if packed.get(_TAG) in ("array", "scalar"):
        return packed | {"value": convert(packed["value"])}
    return {key: _map_arrays(item, convert) for key, item in packed.items()}


def unpack(value: Any) -> Any:
    if _is_tensor(value):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, list | tuple | set):
        return type(value)(unpack(item) for item in value)
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: unpack(item) for key, item in value.items()}
    content = unpack(value["value"])
    match value[_TAG]:
        case "array":
            return np.asarray(content)
        case "scalar":
            return np.asarray(content)[()]
        case "generator" if content["bit_generator"] in _BIT_GENERATORS:
            bits = getattr(np.random, content["bit_generator"])()
            bits.state = content
            return np.random.Generator(bits)
        case "random_state":
            legacy = np.random.RandomState()
            legacy.set_state(content)
            return legacy
        case "deque":
            return deque(content, value["maxlen"])
        case "bytes":
            return bytes.fromhex(content)
    raise ValueError(f"Unknown kind of saved value: {value[_TAG]!r}.")
