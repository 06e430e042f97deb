"""Turn state into tensors and primitives, which is all that `torch.load(weights_only=True)` opens."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_TAG = "__packed__"
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def pack(value: Any) -> Any:
    """A plain copy of `value` that `unpack` turns back. Raises `TypeError` for what has no plain form."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: kind, "value": torch.from_numpy(np.array(value, order="C"))}
    if isinstance(value, np.random.Generator):
        return {_TAG: "generator", "value": pack(value.bit_generator.state)}
    if isinstance(value, np.random.RandomState):
        return {_TAG: "random_state", "value": pack(value.get_state())}
    if isinstance(value, deque):
        return {_TAG: "deque", "value": pack(list(value)), "maxlen": value.maxlen}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "value": value.hex()}
    if isinstance(value, Mapping):
        return {_plain_key(key): pack(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(pack(item) for item in value)
    if isinstance(value, set):
        return {_plain_key(item) for item in value}
    raise TypeError(f"a {type(value).__name__} is not made of numbers, text, arrays, lists and dicts")


def _plain_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(_plain_key(part) for part in key)
    return key.item() if isinstance(key, np.generic) else pack(key)


def unpack(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list | tuple | set):
        return type(value)(unpack(item) for item in value)
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: unpack(item) for key, item in value.items()}
    content = unpack(value["value"])
    match value[_TAG]:
        case "array":
            return content.numpy()
        case "scalar":
            return content.numpy()[()]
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
