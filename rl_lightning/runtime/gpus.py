"""Which of a machine's GPUs go to the learner and to each env worker, and how they compute."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rl_lightning import checks
from rl_lightning.errors import ResourceError

# Ten tenths must fit on one device.
ROUNDING = 1e-9


def count() -> int:
    return torch.cuda.device_count()


@contextmanager
def tf32() -> Iterator[None]:
    # Not `fp32_precision`: once that is set, torch refuses the question that Lightning asks of every GPU.
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def arithmetic(device: torch.device) -> dict[str, Any]:
    """All that decides how a device rounds."""
    if device.type != "cuda":
        return {"device": device.type}
    return {
        "device": torch.cuda.get_device_name(device),
        "tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def why_inexact(before: dict[str, Any] | None, now: dict[str, Any]) -> str:
    """Why a run that computed as `before` would not go on bit for bit. An old checkpoint does not say how it did."""
    for name, value in now.items():
        if before and before.get(name) != value:
            return f"its {name} was {before.get(name)}, and is {value}"
    if now["device"] != "cpu" and not now.get("deterministic"):
        return "some GPU kernels vary from run to run. A run that starts with --trainer.deterministic true avoids them"
    return ""


def names() -> list[str]:
    """What CUDA_VISIBLE_DEVICES calls each GPU that this process sees."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")][: count()] if visible else list(map(str, range(count())))


def choose(devices: Any, asked: str) -> list[int]:
    """The indices that a Trainer's `devices` stands for: a count, -1 for all, a list, or a list as text."""
    if isinstance(devices, str):
        numbers = [int(part) if part.strip().lstrip("-").isdigit() else part for part in devices.split(",") if part]
        devices = numbers if "," in devices or not numbers else numbers[0]
    if isinstance(devices, list | tuple):
        indices = [checks.count("Each of devices", index, 0) for index in devices]
    else:
        indices = list(range(max(1, count()) if devices == -1 else checks.count("devices", devices, maximum=4096)))
    if max(indices, default=0) >= count():
        raise _too_few(asked)
    return indices


def share_out(learner: dict[int, float], workers: int, each: float) -> list[str]:
    """Each worker's CUDA_VISIBLE_DEVICES: the first devices with room, beside the learner's share of each index."""
    free = [1 - learner.get(index, 0) for index in range(count())]
    known = names()
    part, places = min(each, 1), []
    for _ in range(workers):
        place = [index for index, room in enumerate(free) if room + ROUNDING >= part][: math.ceil(each)]
        if len(place) < math.ceil(each):
            own = sum(learner.values())
            total = own + workers * each
            split = ", and a share cannot span two devices" if total <= count() + ROUNDING else ""
            raise _too_few(f"{total:g}: {own:g} for the learner and {each:g} for each of {workers} workers{split}")
        for index in place:
            free[index] -= part
        places.append(",".join(known[index] for index in place))
    return places


def _too_few(asked: str) -> ResourceError:
    if count():
        mend = "Ask for less"
    else:
        mend = "Ask for none" if torch.backends.cuda.is_built() else "Install a CUDA build of torch, ask for none"
    return ResourceError(
        f"Found {count()} GPU{'s' * (count() != 1)} on your machine, but the run asks for {asked}. "
        f"{mend}, or try it on CPUs with --resources.fake_gpus."
    )
