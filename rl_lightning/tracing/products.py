"""A replay's matrix products, each by the quickest way for its shapes."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

Array = np.ndarray
Product = Callable[[Array, Array], Array]

# Torch's MKL beats NumPy's OpenBLAS on Intel's processors, for which it is tuned.
_IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_PREFERS_TORCH = _IS_INTEL and torch.backends.mkl.is_available()
# From this many multiplications, a call to torch or a search for rows of zeros costs a few per cent of a product.
_WORTH_TORCH, _WORTH_SEARCHING = 2**22, 2**24


def _batched(left: Array, right: Array) -> Array:
    """`matmul` leaves an inner axis of one to a loop of its own, which is many times slower than BLAS."""
    if left.shape[-1] > 1:
        return np.matmul(left, right)
    result = np.empty((*left.shape[:-1], right.shape[-1]), left.dtype)
    for each in zip(left, right, result, strict=True):
        np.dot(*each)
    return result


def _in_torch(left: Array, right: Array) -> Array:
    # Torch cannot share an array that is read-only or reversed.
    arrays = (each if each.flags.writeable and min(each.strides) >= 0 else each.copy() for each in (left, right))
    first, second = map(torch.from_numpy, arrays)
    # With `out`, autocast leaves the dtype alone.
    return torch.matmul(first, second, out=first.new_empty(0)).numpy()


def _quickest(left: Array, right: Array) -> Product:
    if _PREFERS_TORCH and left.size * right.shape[-1] >= _WORTH_TORCH:
        return _in_torch
    return np.ndarray.dot if left.ndim == 2 else _batched


def _of_nonzero_rows(left: Array, right: Array) -> Array:
    """The gradient of an ensemble's minimum reaches only one member for each sample."""
    is_nonzero = np.asarray(left.any(-1))
    if np.count_nonzero(is_nonzero) > 0.75 * is_nonzero.size:
        return _quickest(left, right)(left, right)
    result = np.zeros((*left.shape[:-1], right.shape[-1]), left.dtype)
    for rows, values, weight, into in zip(is_nonzero, left, right, result, strict=True):
        kept = values[rows]
        into[rows] = _quickest(kept, weight)(kept, weight)
    return result


def _with_bias(product: Product, bias: Array, left: Array, right: Array) -> Array:
    result = product(left, right)
    result += bias
    return result


def specialize(name: str, left: Array, right: Array) -> Callable[..., Array]:
    """An operation's function for factors `[rows, inner]` and `[inner, columns]`, or for batches of them."""
    if name == "bmm" and left.flags.c_contiguous and left.size * right.shape[-1] >= _WORTH_SEARCHING:
        return _of_nonzero_rows
    product = _quickest(left, right)
    return partial(_with_bias, product) if "add" in name else product
