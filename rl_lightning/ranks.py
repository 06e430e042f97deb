"""What the ranks of a data-parallel run tell each other. With one rank, each is the identity."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rl_lightning.errors import RankError, Stopped

_CAN_DISTRIBUTE = dist.is_available()


def world_size() -> int:
    return dist.get_world_size() if _CAN_DISTRIBUTE and dist.is_initialized() else 1


def total(values: Any) -> np.ndarray:
    """The element-wise sum over ranks, in float64."""
    values = np.array(values, dtype=np.float64)
    if world_size() == 1:
        return values
    summed = torch.from_numpy(values).to("cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(summed)
    return summed.cpu().numpy()


def sums(*numbers: float) -> Sequence[float]:
    """`total` for a few plain numbers, which costs one rank nothing."""
    return numbers if world_size() == 1 else total(numbers).tolist()


def largest(number: float) -> float:
    if world_size() == 1:
        return number
    return float(total([number if rank == dist.get_rank() else 0 for rank in range(world_size())]).max())


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def together() -> Iterator[None]:
    """If the block fails on any rank, it fails on all, which can then still save. It must hold no collective."""
    failure: BaseException | None = None
    try:
        yield
    except (Exception, Stopped) as error:
        failure = error
    if failure is not None or world_size() > 1:
        _agree_on(failure)


def _agree_on(failure: BaseException | None) -> None:
    if total(failure is not None):
        # None for a rank that is well, the number of a signal, and 0 for an error.
        codes = gather(failure.number if isinstance(failure, Stopped) else None if failure is None else 0)
        if 0 not in codes:
            failure = Stopped(max(filter(None, codes)))
        elif failure is None or isinstance(failure, Stopped):
            failure = RankError(f"Rank {codes.index(0)} failed.")
        failure.is_on_every_rank = True  # type: ignore[attr-defined]
        raise failure


def failed_together(error: BaseException) -> bool:
    return getattr(error, "is_on_every_rank", False)


def gather_on_first(value: Any) -> list[Any]:
    """Every rank's value on rank 0, and an empty list elsewhere."""
    if world_size() == 1:
        return [value]
    group = _gloo_twin(dist.group.WORLD) if dist.get_backend() == "nccl" else None
    # `gather_object` would copy rank 0's replay buffer too, and its pickle cannot carry unsigned tensors.
    if dist.get_rank() == 0:
        return [value, *(_receive(rank, group) for rank in range(1, world_size()))]
    torch.save(value, file := io.BytesIO())
    dist.send(torch.tensor([file.tell()]), 0, group)
    dist.send(torch.frombuffer(file.getbuffer(), dtype=torch.uint8), 0, group)
    return []


def _receive(rank: int, group: Any) -> Any:
    dist.recv(size := torch.tensor([0]), rank, group)
    message = bytearray(int(size))
    dist.recv(torch.frombuffer(message, dtype=torch.uint8), rank, group)
    return torch.load(io.BytesIO(message), map_location="cpu", weights_only=False)


@cache
def _gloo_twin(group: Any) -> Any:
    """NCCL would carry every rank's buffer through rank 0's GPU memory."""
    return dist.new_group(dist.get_process_group_ranks(group), backend="gloo")
