"""A replay's matrix products, each by the quickest way for its shapes."""

from collections.abc import Callable

import numpy as np
import torch

Array = np.ndarray
Product = Callable[[Array, Array], Array]

NAMES = frozenset({"addmm", "baddbmm", "bmm", "mm"})
# From this many values, a quicker pass over them repays a call to torch.
LARGE = 2**18

# Torch's MKL beats NumPy's OpenBLAS on Intel's processors, for which it is tuned.
_IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_PREFERS_TORCH = _IS_INTEL and torch.backends.mkl.is_available()
# From this many multiplications, a call to torch or a search for rows of zeros costs a few per cent of a product.
_WORTH_TORCH, _WORTH_SEARCHING = 2**22, 2**24


def _outer(left: Array, right: Array) -> Array:
    """`matmul` leaves an inner axis of one to a loop of its own, which is many times slower than BLAS."""
    result = np.empty((*left.shape[:-1], right.shape[-1]), left.dtype)
    for each in zip(left, right, result, strict=True):
        np.dot(*each)
    return result


def as_tensor(values: Array) -> torch.Tensor:
    """Torch cannot share an array that is read-only or reversed."""
    return torch.from_numpy(values if values.flags.writeable and min(values.strides) >= 0 else values.copy())


def _in_torch(left: Array, right: Array) -> Array:
    first, second = as_tensor(left), as_tensor(right)
    # With `out`, autocast leaves the dtype alone.
    return torch.matmul(first, second, out=first.new_empty(0)).numpy()


def _quickest(left: Array, right: Array) -> Product:
    if _PREFERS_TORCH and left.size * right.shape[-1] >= _WORTH_TORCH:
        return _in_torch
    return np.ndarray.dot if left.ndim == 2 else np.matmul if left.shape[-1] > 1 else _outer


def _of_nonzero_rows(left: Array, right: Array) -> Array:
    """The gradient of an ensemble's minimum reaches only one member for each sample."""
    # Several times as fast as `any`. A row that it overlooks has nothing above 1e-22.
    is_nonzero = np.vecdot(left, left) != 0
    if np.count_nonzero(is_nonzero) > 0.75 * is_nonzero.size:
        return _quickest(left, right)(left, right)
    result = np.zeros((*left.shape[:-1], right.shape[-1]), left.dtype)
    for rows, values, weight, into in zip(is_nonzero, left, right, result, strict=True):
        kept = values[rows]
        into[rows] = _quickest(kept, weight)(kept, weight)
    return result


def specialize(name: str, left: Array, right: Array) -> Callable[..., Array]:
    """An operation's function for factors `[rows, inner]` and `[inner, columns]`, or for batches of them."""
    if name == "bmm" and left.flags.c_contiguous and left.size * right.shape[-1] >= _WORTH_SEARCHING:
        return _of_nonzero_rows
    product = _quickest(left, right)

    def with_bias(bias: Array, left: Array, right: Array) -> Array:
        result = product(left, right)
        if result.size >= LARGE:
            torch.from_numpy(result).add_(as_tensor(bias))
        else:
            result += bias
        return result

    def one_row(bias: Array, left: Array, right: Array) -> Array:
        return (left[0].dot(right) + bias).reshape(1, -1)

    if "add" not in name:
        return product
    return one_row if left.shape[:-1] == (1,) else with_bias
