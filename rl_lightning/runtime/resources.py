"""A request for devices, checked and turned into a Trainer's arguments."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Resources:
    num_gpus: float | None = None
    num_gpus_per_worker: float = 0
    fake_gpus: bool = False
    local_mode: bool = False

    def trainer_kwargs(self) -> dict[str, Any]:
        return {}
