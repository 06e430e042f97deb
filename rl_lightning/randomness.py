"""Seeds that share no stream, and the global generators' state."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

import numpy as np
import torch

from rl_lightning.plain import pack, unpack

_STAGES = ("train", "val", "test")


def run_seed() -> int:
    """The seed given to `seed_everything`, or else torch's."""
    return int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed() % 2**32))


def derive_seed(*parts: int | str) -> int:
    """A 29-bit seed. Hashing keeps neighbouring runs, ranks and envs apart, as adding an offset does not."""
    digest = blake2b("/".join(map(str, parts)).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 3


def episode_seed(seed: int, stage: str, *parts: int) -> int:
    """A seed below 2³¹, which every simulator takes. No two stages ever get the same one."""
    return derive_seed(seed, stage, *parts) * len(_STAGES) + _STAGES.index(stage)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def torch_state(device: torch.device) -> dict[str, Any]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_torch_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"].clone())
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].clone(), device)


def global_state(device: torch.device) -> dict[str, Any]:
    return {"python": random.getstate(), "numpy": pack(np.random.get_state()), **torch_state(device)}


def restore_global_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(unpack(state["numpy"]))
    restore_torch_state(state, device)


@contextmanager
def forked(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were, so that evaluating never changes what training does."""
    state = global_state(device)
    try:
        yield
    finally:
        restore_global_state(state, device)
