"""The torch operations that `tracing` can replay, each as a NumPy function with ATen's name and arguments."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Array = np.ndarray


def _slice(values: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    return values[(slice(None),) * (dim % values.ndim) + (slice(start, end, step),)]


def _select(values: Array, dim: int, index: int) -> Array:
    return values[(slice(None),) * (dim % values.ndim) + (index, ...)]


def _split(values: Array, size: int, dim: int = 0) -> list[Array]:
    return [_slice(values, dim, start, start + size) for start in range(0, values.shape[dim], size)]


def _expand(values: Array, size: list[int]) -> Array:
    padded = (1,) * (len(size) - values.ndim) + values.shape
    shape = tuple(own if wanted < 0 else wanted for own, wanted in zip(padded, size, strict=True))
    return values.reshape(shape) if shape == padded else np.broadcast_to(values, shape)


def _unsqueeze(values: Array, dim: int) -> Array:
    return values[(slice(None),) * (dim % (values.ndim + 1)) + (None,)]


def _addmm(bias: Array, left: Array, right: Array) -> Array:
    product = left.dot(right)
    product += bias
    return product


def _clamp(values: Array, low: Any = None, high: Any = None) -> Array:
    values = values if low is None else np.maximum(values, low)
    return values if high is None else np.minimum(values, high)


def _scatter(values: Array, dim: int, index: Array, source: Any) -> Array:
    values = values.copy()
    np.put_along_axis(values, index, source, dim)
    return values


def _sigmoid(values: Array) -> Array:
    return 1 / (1 + np.exp(-values))


def _log_softmax(values: Array, dim: int, half_to_float: bool) -> Array:
    shifted = values - values.max(dim, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(dim, keepdims=True))


def _noise(draw: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    return lambda like, **_: draw(like.shape, dtype=torch.float64 if like.itemsize == 8 else torch.float32).numpy()


_VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "detach"), lambda values: values),
    **dict.fromkeys(("view", "_unsafe_view"), np.ndarray.reshape),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    "expand": _expand,
    "permute": np.ndarray.transpose,
    "select": _select,
    "slice": _slice,
    "squeeze": lambda values, dim: values.squeeze(dim) if values.shape[dim] == 1 else values,
    "t": np.ndarray.transpose,
    "transpose": np.ndarray.swapaxes,
    "unbind": lambda values, dim=0: [_select(values, dim, index) for index in range(values.shape[dim])],
    "unsqueeze": _unsqueeze,
}
VIEWS = frozenset(_VIEWS)

# The tracer gives each result the dtype that torch's had, so these need not.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **_VIEWS,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(np, name) for name in ("exp", "log", "tanh", "bitwise_and", "bitwise_or", "bitwise_not")},
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    **dict.fromkeys(("clone", "_to_copy"), lambda values, **_: values.copy()),
    "_log_softmax": _log_softmax,
    "addcmul": lambda base, left, right: base + left * right,
    "addmm": _addmm,
    "argmax": lambda values, dim, keepdim=False: values.argmax(dim, keepdims=keepdim),
    "cat": np.concatenate,
    "div": operator.truediv,
    "gather": lambda values, dim, index: np.take_along_axis(values, index, dim),
    "masked_fill": lambda values, mask, value: np.where(mask, value, values),
    "mean": lambda values, dims, keepdim=False: values.mean(tuple(dims), keepdims=keepdim),
    "mm": np.ndarray.dot,
    "new_zeros": lambda like, size, **_: np.zeros(size, like.dtype),
    "pow": operator.pow,
    "rand_like": _noise(torch.rand),
    "randn_like": _noise(torch.randn),
    "relu": lambda values: np.maximum(values, 0),
    "scalar_tensor": lambda value, **_: value,
    "scatter": _scatter,
    "sigmoid": _sigmoid,
    "silu": lambda values: values * _sigmoid(values),
    "stack": np.stack,
    "sum": lambda values, dims, keepdim=False: values.sum(tuple(dims), keepdims=keepdim),
    "where": np.where,
    "zeros_like": lambda like, **_: np.zeros(like.shape, like.dtype),
}
