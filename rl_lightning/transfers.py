"""Moving columns between the host and a device, with as few waits as can be."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

# Devices that read pinned memory while the host goes on.
PINNING_DEVICES = {"cuda"}

Key = TypeVar("Key")


def send(values: np.ndarray | Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The values on a device. A plain copy to a GPU would first wait for all the work that is queued there."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if tensor.is_cpu and device.type in PINNING_DEVICES:
        # Pinning copies, so the caller may overwrite its array at once.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True).to(dtype or tensor.dtype)
    return tensor.to(device, dtype)


def fill(target: Tensor, values: Any) -> None:
    target.copy_(send(np.array(values), target.device, target.dtype))


def fetch(columns: Mapping[Key, Any]) -> dict[Key, Any]:
    """The columns, with every tensor as an array. Those of one device travel together, and so cost one wait."""
    tensors = {key: value.detach() for key, value in columns.items() if isinstance(value, Tensor)}
    away = {key: tensor for key, tensor in tensors.items() if not tensor.is_cpu}
    if away:
        # A tensor of one value counts as contiguous with any stride, but cannot then be viewed as bytes.
        flat = (tensor.contiguous().as_strided([tensor.numel()], [1]) for tensor in away.values())
        packed = torch.cat([each.view(torch.uint8) for each in flat]).cpu()
        bounds = pairwise(accumulate((tensor.nbytes for tensor in away.values()), initial=0))
        for (key, tensor), (start, end) in zip(away.items(), bounds, strict=True):
            tensors[key] = packed[start:end].clone().view(tensor.dtype).view(tensor.shape)
    return {key: tensors[key].numpy() if key in tensors else value for key, value in columns.items()}
