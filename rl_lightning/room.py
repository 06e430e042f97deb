"""Whether something fits, asked before it is filled: the system hands out memory that it does not have."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from rl_lightning.errors import ConfigError, ResourceError

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for cgroups v2 and v1: the limit's file, the usage's, and the prefix of the counts in memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# torch reports these as plain RuntimeErrors.
_ALLOCATOR_FAILURES = ("can't allocate memory", "not enough memory", "out of memory", "std::bad_alloc")


class Need(NamedTuple):
    """`what` takes `size` bytes. The `mend` is a sentence that names the arguments behind it."""

    what: str
    size: float
    mend: str


def require(needs: Sequence[Need], free: float, where: str) -> None:
    """Refuse needs that do not fit together, in the name of the largest."""
    if (total := sum(need.size for need in needs)) > free:
        what, size, mend = max(needs, key=lambda need: need.size)
        rest = f", the rest of the run {(total - size) / 1e9:,.2f} GB," if size <= free else ""
        raise ConfigError(
            f"{what} cannot fit {where}: it needs {size / 1e9:,.2f} GB{rest} and {free / 1e9:,.2f} GB are free. {mend}"
        )


def require_memory(needs: Sequence[Need], ranks: int = 1) -> None:
    """`ranks` processes on this machine each need as much."""
    shared = min([psutil.virtual_memory().available, *_free_in_cgroups()])
    where = "in memory" if ranks == 1 else f"in each of {ranks} ranks' share of memory"
    require(needs, max(0, min(shared / ranks, _free_under_rlimits())), where)


def require_cuda_memory(needs: Sequence[Need], device: Any) -> None:
    from torch import cuda

    (free, total), used = cuda.mem_get_info(device), cuda.memory_allocated(device)
    cap = total * cuda.get_per_process_memory_fraction(device)
    require(needs, min(free + cuda.memory_reserved(device), cap) - used, f"on {device}")


def _free_in_cgroups() -> Iterator[int]:
    """What the process's own group and each of its parents have left. Cached files give way, so they count as free."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            (limit, usage, prefix), own = _CGROUP_FILES[controller], Path(path.lstrip("/"))
            for folder in (CGROUP_ROOT / controllers / group for group in (own, *own.parents)):
                # A container sees only some of these folders, and no limit is written as "max".
                with suppress(OSError, ValueError):
                    left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield left + sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))


def _free_under_rlimits() -> float:
    """What `ulimit -v` and `ulimit -d` leave."""
    if sys.platform != "linux":
        return math.inf
    process = psutil.Process()
    used = process.memory_info()
    pairs = (process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data)
    return min(math.inf if limit == psutil.RLIM_INFINITY else limit - taken for limit, taken in pairs)


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = type(error).__name__ in ("RuntimeError", "OutOfMemoryError")
    return isinstance(error, MemoryError) or (is_torchs and any(text in str(error) for text in _ALLOCATOR_FAILURES))


@contextmanager
def naming_shortage(what: str, mend: Callable[[], str]) -> Iterator[None]:
    """An allocator's failure, where no estimate saw it coming, as one line."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ResourceError(f"{what} cannot fit: memory ran out. {mend()}") from error
