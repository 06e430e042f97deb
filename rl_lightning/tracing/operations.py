"""The torch operations that can be replayed, each as a NumPy function with ATen's name and arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np
import torch

from rl_lightning.tracing import products

Array = np.ndarray

# NumPy reduces a shorter last axis more slowly than it combines that axis's slices.
_SHORT_AXIS = 8
# Up to here, a copy is quicker than `broadcast_to`.
_SMALL_COPY = 4096
_CACHED = 2**15
_DRAWN_AHEAD = 256


def _along(values: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % values.ndim) + (index, ...)


def _slice(values: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    return values[_along(values, dim, slice(start, end, step))]


def _fill(values: Any, size: Sequence[int]) -> Array:
    (filled := np.empty(size, values.dtype))[...] = values
    return filled


def _padded(gradient: Array, size: Sequence[int], dim: int, index: Any) -> Array:
    whole = np.zeros(size, gradient.dtype)
    whole[_along(whole, dim, index)] = gradient
    return whole


def _reduce(ufunc: np.ufunc, values: Array, dims: Any = None, keepdim: bool = False) -> Array:
    return ufunc.reduce(values, dims, keepdims=keepdim)


def _mean(values: Array, dims: Any = None, keepdim: bool = False) -> Array:
    total = _reduce(np.add, values, dims, keepdim)
    return total / (values.size // total.size)


def _fold(ufunc: np.ufunc, values: Array, dim: int) -> Array:
    """Reduces one axis, and keeps it."""
    if values.shape[dim] > _SHORT_AXIS:
        return ufunc.reduce(values, dim, keepdims=True)
    return reduce(ufunc, [values[_along(values, dim, slice(at, at + 1))] for at in range(values.shape[dim])])


def _log_softmax(values: Array, dim: int, half_to_float: bool) -> Array:
    shifted = values - _fold(np.maximum, values, dim)
    return shifted - np.log(_fold(np.add, np.exp(shifted), dim))


def _places(values: Array, dim: int, index: Array) -> tuple[Array, ...]:
    """Where `np.take_along_axis` would look on the last axis, as flat indices."""
    if dim % values.ndim != values.ndim - 1 or index.shape[:-1] != values.shape[:-1]:
        raise ValueError("not along the last axis")
    return (index + _row_starts(values.shape),)


@lru_cache(maxsize=64)
def _row_starts(shape: tuple[int, ...]) -> Array:
    return np.arange(0, math.prod(shape), shape[-1]).reshape(*shape[:-1], 1)


def _scatter(values: Array, dim: int, index: Array, source: Any) -> Array:
    values = values.copy()
    values.ravel()[_places(values, dim, index)] = source
    return values


def _scatter_add(values: Array, dim: int, index: Array, source: Array) -> Array:
    values = values.copy()
    if index.shape[-1] == 1:
        values.ravel()[_places(values, dim, index)] += source
    else:
        np.add.at(values.ravel(), _places(values, dim, index)[0].ravel(), source.ravel())
    return values


def _clamp(values: Array, low: Any = None, high: Any = None) -> Array:
    values = values if low is None else np.maximum(values, low)
    return values if high is None else np.minimum(values, high)


def _sigmoid(values: Array) -> Array:
    return 1 / (1 + np.exp(-values))


def _tanh_backward(gradient: Array, output: Array) -> Array:
    result = output * output
    return np.multiply(np.subtract(1, result, out=result), gradient, out=result)


def _huber(values: Array, target: Array, reduction: int = 1, delta: float = 1.0) -> Array:
    near = np.minimum(distance := np.abs(values - target), delta)
    return near * (distance - near / 2)


def _softplus(values: Array, beta: float = 1, threshold: float = 20) -> Array:
    return np.logaddexp(values * beta, 0) / beta


_VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view", "_unsafe_view"), np.ndarray.reshape),
    **dict.fromkeys(("t", "permute"), np.ndarray.transpose),
    **dict.fromkeys(
        ("split", "unsafe_split"),
        lambda values, size, dim=0: [_slice(values, dim, at, at + size) for at in range(0, values.shape[dim], size)],
    ),
    "expand": np.broadcast_to,
    "select": lambda values, dim, index: values[_along(values, dim, index)],
    "slice": _slice,
    "squeeze": lambda values, dim: values.squeeze(dim) if values.shape[dim] == 1 else values,
    "transpose": np.ndarray.swapaxes,
    "unbind": lambda values, dim=0: [values[_along(values, dim, at)] for at in range(values.shape[dim])],
    "unsqueeze": lambda values, dim: values[(slice(None),) * (dim % (values.ndim + 1)) + (None,)],
}
VIEWS = frozenset(_VIEWS)
IDENTITIES = frozenset({"alias", "detach"})
CONSTANTS = frozenset({"scalar_tensor", "arange"})
NOISE = {"rand_like": torch.rand, "randn_like": torch.randn}

_OPERATORS = ("add", "sub", "mul", "neg", "abs", "pow", "lt", "le", "gt", "ge", "eq", "ne")
_FUNCTIONS = ("exp", "expm1", "log", "sqrt", "tanh", "minimum", "maximum", "where", "reciprocal")
_LOGIC = ("bitwise_and", "bitwise_or", "bitwise_not", "logical_and", "logical_or", "logical_not")
# The recorder gives each result the dtype that torch's had, so these need not.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **_VIEWS,
    **products.OPERATIONS,
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(np, name) for name in (*_FUNCTIONS, *_LOGIC)},
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    **dict.fromkeys(("clone", "_to_copy"), lambda values, **_: values.copy()),
    "_log_softmax": _log_softmax,
    "addcmul": lambda base, left, right: base + left * right,
    "amax": partial(_reduce, np.maximum),
    "amin": partial(_reduce, np.minimum),
    "any": partial(_reduce, np.logical_or),
    "argmax": lambda values, dim, keepdim=False: values.argmax(dim, keepdims=keepdim),
    "cat": np.concatenate,
    "copy": lambda target, source: source,
    "div": operator.truediv,
    "full_like": lambda like, value, **_: _fill(like.dtype.type(value), like.shape),
    "gather": lambda values, dim, index: values.take(_places(values, dim, index)[0]),
    "huber_loss": _huber,
    "index": operator.getitem,
    "linalg_vector_norm": lambda values: np.sqrt(np.vdot(values, values)),
    "masked_fill": lambda values, mask, value: np.where(mask, value, values),
    "mean": _mean,
    "new_zeros": lambda like, size, **_: np.zeros(size, like.dtype),
    "ones_like": lambda like, **_: _fill(like.dtype.type(1), like.shape),
    "relu": lambda values: np.maximum(values, 0),
    "rsub": lambda right, left: left - right,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "sort": lambda values, dim, stable: (np.sort(values, dim), values.argsort(dim, stable=True)),
    "stack": lambda parts, dim=0: np.stack(parts, dim) if dim else np.array(parts),
    "sum": partial(_reduce, np.add),
    "zeros_like": lambda like, **_: np.zeros(like.shape, like.dtype),
    # What autograd runs.
    "_log_softmax_backward_data": lambda grad, output, dim, _: grad - np.exp(output) * _fold(np.add, grad, dim),
    "huber_loss_backward": lambda grad, values, target, reduction, delta: grad * _clamp(values - target, -delta, delta),
    "select_backward": _padded,
    "slice_backward": lambda grad, size, dim, *bounds: _padded(grad, size, dim, slice(*bounds)),
    "softplus_backward": lambda grad, values, beta, threshold: grad * _sigmoid(values * beta),
    "tanh_backward": _tanh_backward,
    "threshold_backward": lambda grad, values, threshold, out=None: np.multiply(grad, values > threshold, out=out),
}
# The first return memory of their own, and the others can overwrite their first argument, given as `out`.
PRODUCTS = frozenset(products.OPERATIONS)
OVERWRITING = frozenset({"relu", "tanh", "threshold_backward"})


def specialize(name: str, arguments: Sequence[Any], result: Any) -> Callable[..., Any]:
    """The operation's function, or a quicker one for arguments of these shapes."""
    if name == "relu":
        # A maximum with one number is not vectorised, and a large array of zeros would crowd the cache.
        shape = result.shape if result.size <= _CACHED else result.shape[-1:]
        return partial(np.maximum, np.zeros(shape, result.dtype))
    if name == "sum" and result.dtype.kind == "f" and arguments[1:] == ((result.ndim - 2,), True) and result.ndim > 1:
        # A bias's gradient. As a product, it is up to ten times as fast.
        ones = np.ones((1, arguments[0].shape[-2]), result.dtype)
        return lambda values, *_: np.matmul(ones, values)
    if name in PRODUCTS:
        return products.specialize(name, *arguments[-2:])
    if name == "expand":
        shape, is_same = result.shape, result.size == arguments[0].size
        expand: Any = np.ndarray.reshape if is_same else _fill if result.size <= _SMALL_COPY else OPERATIONS[name]
        return lambda values, _: expand(values, shape)
    return OPERATIONS[name]


class Noise:
    """Random numbers from torch's generator, drawn ahead because a draw costs as much as a layer does."""

    def __init__(self) -> None:
        self._ahead: dict[tuple[str, np.dtype], Array] = {}

    def clear(self) -> None:
        """Between two calls, what comes next depends on the generator's state alone."""
        self._ahead.clear()

    def source(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], Array]:
        key, count, torch_dtype = (name, dtype), math.prod(shape), getattr(torch, dtype.name)

        def draw() -> Array:
            if (ahead := self._ahead.get(key)) is None or len(ahead) < count:
                ahead = NOISE[name](max(count, _DRAWN_AHEAD), dtype=torch_dtype).numpy()
            self._ahead[key] = ahead[count:]
            return ahead[:count].reshape(shape)

        return draw
