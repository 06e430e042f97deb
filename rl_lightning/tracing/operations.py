"""The torch operations that can be replayed, each as a NumPy function under the name of ATen's overload.

An entry gets the schema's positional arguments, and any keyword-only ones that are not at their defaults. For what
it does not implement it raises an error, as Python does for an unknown keyword, and torch then runs the function.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rl_lightning.tracing import products

Array = np.ndarray


def along(values: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % values.ndim) + (index, ...)


def _slice(values: Array, dim: int, start: int | None, end: int | None, step: int = 1) -> Array:
    return values[along(values, dim, slice(start, end, step))]


def _parts(values: Array, dim: int) -> list[Array]:
    return [values[along(values, dim, at)] for at in range(values.shape[dim])]


def _slice_backward(gradient: Array, size: Sequence[int], dim: int, *bounds: int) -> Array:
    whole = np.zeros(size, gradient.dtype)
    _slice(whole, dim, *bounds)[...] = gradient
    return whole


def _reduce(ufunc: np.ufunc, values: Array, dims: Any = None, keepdim: bool = False) -> Array:
    return ufunc.reduce(values, dims, keepdims=keepdim)


def _mean(values: Array, dims: Any = None, keepdim: bool = False) -> Array:
    total = _reduce(np.add, values, dims, keepdim)
    return total / (values.size // total.size)


def _log_softmax(values: Array, dim: int) -> Array:
    shifted = values - _reduce(np.maximum, values, dim, True)
    return shifted - np.log(_reduce(np.add, np.exp(shifted), dim, True))


def _places(values: Array, dim: int, index: Array) -> Array:
    """Where `np.take_along_axis` would look on the last axis, as flat indices."""
    if dim % values.ndim != values.ndim - 1 or index.shape[:-1] != values.shape[:-1]:
        raise ValueError("not along the last axis")
    return index + _row_starts(values.shape)


@lru_cache(maxsize=64)
def _row_starts(shape: tuple[int, ...]) -> Array:
    return np.arange(0, math.prod(shape), shape[-1]).reshape(*shape[:-1], 1)


def _scatter(values: Array, dim: int, index: Array, source: Any) -> Array:
    values = values.copy()
    values.ravel()[_places(values, dim, index)] = source
    return values


def _scatter_add(values: Array, dim: int, index: Array, source: Array) -> Array:
    values = values.copy()
    np.add.at(values.ravel(), _places(values, dim, index).ravel(), source.ravel())
    return values


def _clamp(values: Array, low: Any = None, high: Any = None) -> Array:
    values = values if low is None else np.maximum(values, low)
    return values if high is None else np.minimum(values, high)


def _sigmoid(values: Array) -> Array:
    return 1 / (1 + np.exp(-values))


def _tanh_backward(gradient: Array, output: Array) -> Array:
    result = output * output
    return np.multiply(np.subtract(1, result, out=result), gradient, out=result)


def _elu(values: Array) -> Array:
    # `expm1` and `where` take several times as long as these.
    return np.maximum(values, np.exp(np.minimum(values, 0)) - 1)


def _huber(values: Array, target: Array, delta: float) -> Array:
    near = np.minimum(distance := np.abs(values - target), delta)
    return near * (distance - near / 2)


def _softplus(values: Array, beta: float, threshold: float) -> Array:
    # `logaddexp` is not vectorised.
    size = np.abs(scaled := values * beta)
    return np.where(scaled > threshold, values, (np.maximum(scaled, 0) + np.log1p(np.exp(-size))) / beta)


def _index(values: Array, indices: Any) -> Array:
    if any(index is None or index.itemsize == 1 or not index.ndim for index in indices):
        raise ValueError("a mask, whose result's shape depends on the data, a skipped axis or a single place")
    return values[indices]


_VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("t", "permute"), np.ndarray.transpose),
    **dict.fromkeys(
        ("split.Tensor", "unsafe_split.Tensor"),
        lambda values, size, dim: [_slice(values, dim, at, at + size) for at in range(0, values.shape[dim], size)],
    ),
    "transpose.int": np.ndarray.swapaxes,
    "unbind.int": lambda values, dim: list(values.swapaxes(0, dim) if values.ndim == 2 else _parts(values, dim)),
}
# These have no entry here, since `shortcuts.py` or `products.py` always makes one.
_SHAPED_VIEWS = ("view", "_unsafe_view", "expand", "select.int", "slice.Tensor", "squeeze.dim", "unsqueeze")
_MADE = (*products.NAMES, "_to_copy", "masked_fill.Scalar", "relu", "threshold_backward")
VIEWS = frozenset({*_VIEWS, *_SHAPED_VIEWS})
IDENTITIES = frozenset({"alias", "detach"})
# Torch's own result is kept for the first, and torch draws the second at every call.
CONSTANTS = frozenset({"scalar_tensor", "arange", "full_like", "new_zeros", "ones_like", "zeros_like"})
NOISE = {"rand_like": "uniform_", "randn_like": "normal_"}

_OPERATORS = ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne")
_FUNCTIONS = ("abs", "exp", "expm1", "log", "sqrt", "tanh", "minimum", "maximum", "bitwise_not", "logical_and")
# The recorder gives each result the dtype that torch's had, so these need not.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **_VIEWS,
    **{f"{name}.{other}": getattr(operator, name) for name in _OPERATORS for other in ("Tensor", "Scalar")},
    **{name: getattr(np, name) for name in _FUNCTIONS},
    **dict.fromkeys(("clamp", "clamp.Tensor", "clamp_min"), _clamp),
    **dict.fromkeys(("div.Tensor", "div.Scalar"), operator.truediv),
    **dict.fromkeys(("mean", "mean.dim"), _mean),
    **dict.fromkeys(("sum", "sum.dim_IntList"), partial(_reduce, np.add)),
    "_log_softmax": _log_softmax,
    "addcmul": lambda base, left, right: base + left * right,
    "amax": partial(_reduce, np.maximum),
    "amin": partial(_reduce, np.minimum),
    "any.dim": partial(_reduce, np.logical_or),
    "argmax": lambda values, dim, keepdim: values.argmax(dim, keepdims=keepdim),
    "bitwise_and.Tensor": np.bitwise_and,
    "bitwise_or.Tensor": np.bitwise_or,
    "cat": np.concatenate,
    "clone": lambda values: values.copy(),
    "copy": lambda target, source: source,
    "elu": _elu,
    "gather": lambda values, dim, index: values.take(_places(values, dim, index)),
    "huber_loss": _huber,
    "index.Tensor": _index,
    "linalg_vector_norm": lambda values, dims, keepdim: np.sqrt(values.ravel().dot(values.ravel())),
    "neg": operator.neg,
    "pow.Tensor_Scalar": operator.pow,
    "rsub.Scalar": lambda right, left: left - right,
    "scatter.value": _scatter,
    "scatter_add": _scatter_add,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "sort.stable": lambda values, dim=-1: (np.sort(values, dim), values.argsort(dim, stable=True)),
    "stack": lambda parts, dim: np.stack(parts, dim) if dim else np.array(parts),
    "where.self": np.where,
    # What autograd runs.
    "_log_softmax_backward_data": lambda grad, output, dim: grad - np.exp(output) * _reduce(np.add, grad, dim, True),
    "elu_backward": lambda grad, values: grad * np.exp(np.minimum(values, 0)),
    "huber_loss_backward": lambda grad, values, target, delta: grad * _clamp(values - target, -delta, delta),
    "slice_backward": _slice_backward,
    "softplus_backward": lambda grad, x, beta, limit: np.where(x * beta > limit, grad, grad * _sigmoid(x * beta)),
    "tanh_backward": _tanh_backward,
}
_SUMS = products.NAMES | {"addcmul", "linalg_vector_norm", "mean", "mean.dim", "scatter_add", "sum", "sum.dim_IntList"}
KNOWN = {*OPERATIONS, *VIEWS, *_MADE, *CONSTANTS, *IDENTITIES, *NOISE}
# Arguments that change no value, and those for which entries implement only one: no reduction, and the 2-norm.
_IDLE = {"device", "half_to_float", "input_dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
_FIXED = {"alpha": 1, "scale": 1, "input_scale": 1, "is_result": False, "ord": 2, "reduction": 0, "stable": True}


def bind(schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the keyword arguments for an entry."""
    given = {each.name: value for each, value in zip(schema.arguments, args, strict=False)} | kwargs
    bound = [(each, given.get(each.name, each.default_value)) for each in schema.arguments if each.name not in _IDLE]
    if any(value != _FIXED[each.name] for each, value in bound if each.name in _FIXED):
        raise ValueError(schema)
    bound = [(each, value) for each, value in bound if each.name not in _FIXED]
    keywords = {each.name: value for each, value in bound if each.kwarg_only and value != each.default_value}
    return [value for each, value in bound if not each.kwarg_only], keywords


def agrees(name: str, function: Callable[..., Any], arguments: Sequence[Any], found: Array, wanted: Array) -> bool:
    """Whether an entry's result is torch's. No rounding may say no, or the data would decide what is replayed."""
    # From bytes, NumPy computes in half precision.
    if found.shape != wanted.shape or found.dtype == np.float16:
        return False
    arrays = [each for each in arguments if isinstance(each, Array)]
    scale = np.max([0, *(np.abs(each).max(initial=0) for each in arrays)])
    if wanted.dtype.kind != "f":
        return np.array_equal(found.astype(wanted.dtype), wanted) or not np.isfinite(scale)
    if name in _SUMS:
        # Terms may cancel, and a sum's error grows with their number and their sizes.
        scale = function(*(np.abs(each) if isinstance(each, Array) else each for each in arguments))
    share = 1e-4 + max((each.size for each in arrays), default=1) * np.finfo(np.float32).eps
    # A tanh that goes through sigmoid has the same error however small its result is.
    least = 1e-6 if name == "tanh" else 1e-12
    # Beside an infinity or a NaN, the order of evaluation decides the result.
    slack = share * (2 * np.abs(wanted) + scale) + least
    return bool(np.all((np.abs(found - wanted) <= slack) | ~np.isfinite(slack)))
