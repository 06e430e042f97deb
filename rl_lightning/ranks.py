"""What the ranks of a data-parallel run tell each other. With one rank, each is the identity."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def total(values: Any) -> np.ndarray:
    """The element-wise sum over ranks, in float64."""
    values = np.array(values, dtype=np.float64)
    if world_size() == 1:
        return values
    summed = torch.from_numpy(values).to("cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(summed)
    return summed.cpu().numpy()


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def gather_on_first(value: Any) -> list[Any]:
    """Every rank's value on rank 0, and an empty list elsewhere."""
    if world_size() == 1:
        return [value]
    values = [None] * world_size() if dist.get_rank() == 0 else None
    # Rank 0's own value may be a whole replay buffer, which need not be pickled to stay where it is.
    dist.gather_object(None if values else value, values)
    return [value, *values[1:]] if values else []
