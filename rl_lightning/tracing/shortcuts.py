"""Quicker forms of some operations, for the shapes and settings that a recording has fixed.

Each maker gets the result and the arguments as they were recorded. It returns a function with the signature of the
table's entry, or None to leave that in place. The recorder checks either against torch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from rl_lightning.tracing import products
from rl_lightning.tracing.operations import OPERATIONS, along
from rl_lightning.tracing.products import LARGE, as_tensor

Array = np.ndarray
Function = Callable[..., Any]

# NumPy loops over the last axis anew for each row, which costs more than the arithmetic of a shorter one.
_SHORT_AXIS, _MANY_ROWS = 16, 32
# Up to here, a copy is quicker than `broadcast_to`.
_SMALL_COPY = 4096
_CACHED = 2**15
# Without AVX-512, either library's tanh takes three times as long as torch's sigmoid.
HAS_SLOW_TANH, _WORTH_SIGMOID = torch.backends.cpu.get_cpu_capability() == "AVX2", 2**13


def specialize(name: str, arguments: tuple[Any, ...], result: Any) -> Function:
    """The operation's function for arguments like these."""
    if name in products.NAMES:
        return products.specialize(name, *arguments[-2:])
    return (name in _MAKERS and _MAKERS[name](result, *arguments)) or OPERATIONS[name]


def _is_float(values: Array) -> bool:
    return values.dtype.kind == "f"


def _reshaping(result: Array, *_: Any) -> Function:
    shape = result.shape
    return lambda values, *_: values.reshape(shape)


def _indexing(index: tuple[Any, ...]) -> Function:
    return lambda values, *_: values[index]


def _expand(result: Array, values: Array, _: Any) -> Function:
    shape, dtype = result.shape, result.dtype

    def fill(values: Array, _: Any) -> Array:
        (filled := np.empty(shape, dtype))[...] = values
        return filled

    if result.size == values.size:
        return _reshaping(result)
    return fill if result.size <= _SMALL_COPY else lambda values, _: np.broadcast_to(values, shape)


def _with_number(ufunc: np.ufunc, result: Array, values: Any, number: Any) -> Function | None:
    """NumPy makes an array of a Python number at every call."""
    if not (isinstance(values, Array) and values.ndim and _is_float(values) and isinstance(number, int | float)):
        return None
    operand = np.array(number, values.dtype)
    return lambda values, _: ufunc(values, operand)


def _divide(result: Array, values: Any, divisor: Any) -> Function | None:
    """A count would make the quotient a double."""
    is_count = isinstance(divisor, Array) and not divisor.ndim and divisor.dtype.kind == "i"
    if is_count and isinstance(values, Array) and _is_float(values):
        return lambda values, count: values / int(count)
    return _with_number(np.divide, result, values, divisor)


def _clamp(result: Array, values: Array, low: Any = None, high: Any = None) -> Function | None:
    if not values.ndim and isinstance(low, int | float) and high is None and result.dtype == values.dtype:
        floor = result.dtype.type(low)
        return lambda value, *_: floor if value < floor else +value
    if not (values.ndim and _is_float(values) and isinstance(low, int | float)):
        return None
    low = np.array(low, values.dtype)
    if high is None:
        return lambda values, *_: np.maximum(values, low)
    high = np.array(high, values.dtype)
    return lambda values, *_: np.minimum(np.maximum(values, low), high)


def _masked_fill(result: Array, values: Array, mask: Array, number: float) -> Function:
    filling = np.array(number).astype(result.dtype)
    return lambda values, mask, _: np.where(mask, filling, values)


def _power(result: Array, values: Array, exponent: float) -> Function | None:
    if exponent == 1:
        return lambda values, _: values.copy()
    return (lambda values, _: values * values) if exponent == 2 and _is_float(values) else None


def _sum(result: Array, values: Array, dims: Any = None, keepdim: bool = False, mean: bool = False) -> Function | None:
    """As a product with ones, it is up to ten times as fast."""
    if not values.size or not values.ndim or dims == ():
        return None
    if values.dtype == bool and not result.ndim:
        return lambda values, *_: np.int64(np.count_nonzero(values))
    if not _is_float(values) or result.dtype != values.dtype:
        return None
    shape, count = result.shape, values.size // result.size
    if count == 1:
        return lambda values, *_: values.copy().reshape(shape)
    weights = np.full(count, 1 / count if mean else 1, values.dtype)
    if not shape:
        return lambda values, *_: weights.dot(values.ravel())
    axes = sorted(dim % values.ndim for dim in dims or range(values.ndim))
    before, after = math.prod(values.shape[: axes[0]]), math.prod(values.shape[axes[-1] + 1 :])
    if before * count * after != values.size:
        return None
    if after == 1:
        return lambda values, *_: values.reshape(before, count).dot(weights).reshape(shape)
    if before == 1:
        return lambda values, *_: weights.dot(values.reshape(count, after)).reshape(shape)
    return lambda values, *_: (weights @ values.reshape(before, count, after)).reshape(shape)


def _has_short_rows(values: Array, dim: int) -> bool:
    is_last = values.ndim > 0 and dim % values.ndim == values.ndim - 1
    return is_last and 0 < values.shape[-1] <= min(_SHORT_AXIS, values.size // _MANY_ROWS)


def _log_softmax(result: Array, values: Array, dim: int) -> Function | None:
    def by_column(values: Array, _: int) -> Array:
        columns = values.reshape(-1, len(ones)).T.copy()
        columns -= np.maximum.reduce(columns)
        columns -= np.log(ones.dot(np.exp(columns)))
        return columns.T.copy().reshape(values.shape)

    ones = np.ones(values.shape[-1:], values.dtype)
    return by_column if _has_short_rows(values, dim) else None


def _log_softmax_backward(result: Array, gradient: Array, output: Array, dim: int) -> Function | None:
    if not _has_short_rows(result, dim):
        return None
    shape, ones = result.shape, np.ones(2 * result.shape[-1:], result.dtype)
    return lambda grad, output, _: grad - np.exp(output) * grad.reshape(-1, len(ones)).dot(ones).reshape(shape)


def _in_torch(operation: Any, result: Array) -> Function | None:
    """Torch passes over the memory once, where NumPy needs a pass for each part of the formula."""

    def function(*arguments: Any) -> Array:
        return operation(*[as_tensor(each) if isinstance(each, Array) else each for each in arguments]).numpy()

    return function if result.size >= LARGE else None


def _tanh(result: Array, values: Array) -> Function | None:
    """2·sigmoid(2x) − 1, whose error is about 1e-7."""

    def through_sigmoid(values: Array) -> Array:
        torch.from_numpy(result := values + values).sigmoid_()
        return np.subtract(np.add(result, result, result), one, result)

    one = np.ones((), values.dtype)
    return through_sigmoid if values.dtype == np.float32 and HAS_SLOW_TANH and values.size >= _WORTH_SIGMOID else None


def _relu(result: Array, _: Array) -> Function:
    # A maximum with one number is not vectorised, and a large array of zeros would crowd the cache.
    shape = result.shape if result.size <= _CACHED else result.shape[-1:]
    return _in_torch(torch.relu, result) or partial(np.maximum, np.zeros(shape, result.dtype))


def _threshold_backward(result: Array, gradient: Array, values: Array, threshold: float) -> Function:
    limit, dtype = np.array(threshold, values.dtype), result.dtype
    in_torch = _in_torch(torch.ops.aten.threshold_backward.default, result)
    return in_torch or (lambda gradient, values, _: gradient * (values > limit).astype(dtype))


def _to_copy(result: Array, _: Array) -> Function:
    wanted = result.dtype
    return lambda values, dtype=None: values.astype(wanted, "C")


_UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_UFUNCS |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_MAKERS: dict[str, Callable[..., Function | None]] = {
    **{f"{name}.{kind}": partial(_with_number, _UFUNCS[name]) for name in _UFUNCS for kind in ("Tensor", "Scalar")},
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    **dict.fromkeys(("mean", "mean.dim"), partial(_sum, mean=True)),
    **dict.fromkeys(("sum", "sum.dim_IntList"), _sum),
    **dict.fromkeys(("view", "_unsafe_view", "squeeze.dim", "unsqueeze"), _reshaping),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "_to_copy": _to_copy,
    "div.Tensor": _divide,
    "expand": _expand,
    "masked_fill.Scalar": _masked_fill,
    "pow.Tensor_Scalar": _power,
    "relu": _relu,
    "select.int": lambda _, values, dim, index: _indexing(along(values, dim, index)),
    "slice.Tensor": lambda _, values, dim, *bounds: _indexing(along(values, dim, slice(*bounds))),
    "tanh": _tanh,
    "tanh_backward": lambda result, *_: _in_torch(torch.ops.aten.tanh_backward.default, result),
    "threshold_backward": _threshold_backward,
}
