"""Whether a buffer fits, asked before it fills: the system hands out memory that it does not have."""

import shutil
from pathlib import Path

import psutil
import torch

from rl_lightning.errors import ConfigError

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_memory(size: int) -> None:
    free = psutil.virtual_memory().available
    for path in CONTAINER_LIMITS:
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit))
    _require(size, free, "in memory", "Lower its capacity, or give it a directory to keep its columns on disk.")


def require_disk(size: int, directory: str) -> None:
    free = shutil.disk_usage(directory).free
    _require(size, free, f"on disk in {directory}", "Lower its capacity, or choose another directory.")


def require_cuda_memory(size: int, device: torch.device) -> None:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    _require(size, free, f"on {device}", "Lower its capacity, or leave its device unset.")


def _require(size: int, free: int, where: str, mend: str) -> None:
    if size > free:
        raise ConfigError(
            f"The buffer cannot fit {where}: it needs {size / 1e9:,.2f} GB and {free / 1e9:,.2f} GB are free. {mend}"
        )
