"""How many of a sweep's runs fit on this machine at once, and what each of them sees of it."""

import math
import os
from collections.abc import Mapping
from typing import Any

from rl_lightning.errors import ResourceError
from rl_lightning.runtime import cluster, gpus
from rl_lightning.runtime.resources import Resources

_PLACEMENT = ("accelerator", "devices")


def plan_slots(
    resources: Resources, trainer: Mapping[str, Any], workers: int, jobs: int | None
) -> list[dict[str, str]]:
    """The environment variables of each run that may go on at the same time. Each has `resources` to itself."""
    placed = resources.trainer_kwargs(**{name: trainer[name] for name in _PLACEMENT if name in trainer})
    devices, workers = placed.get("devices", 1), 0 if resources.local_mode else workers
    # GPUs are placed as a list of indices, and CPU ranks as a count.
    ranks = len(devices) if isinstance(devices, list) else devices
    need = (resources.num_gpus or ranks) if isinstance(devices, list) else 0
    need += 0 if resources.fake_gpus else ranks * workers * (resources.num_gpus_per_worker or 0)
    cores, processes = cluster.cores_per_rank(1), ranks * (1 + workers)
    places = _gpu_places(need, devices if isinstance(trainer.get("devices"), list) else None) if need else None
    if places is not None and (jobs or 1) > len(places):
        raise ResourceError(
            f"Found {gpus.count()} GPUs on your machine, with room for {len(places)} runs of {need:g} each, but the "
            f"sweep asks for {jobs or 1} at once. Lower --jobs, or share a GPU as in --resources.num_gpus 0.25."
        )
    count = jobs or min(max(1, cores // processes), len(places or range(cores)))
    threads = {"OMP_NUM_THREADS": str(max(1, cores // (count * processes)))}
    shared = threads if count > 1 and "OMP_NUM_THREADS" not in os.environ else {}
    return [shared | (places[index] if places else {}) for index in range(count)]


def _gpu_places(need: float, named: list[int] | None) -> list[dict[str, str]]:
    """Shares are dealt to the GPUs in turn. A run that names its devices has just those."""
    if named:
        return [{}]
    names, whole = gpus.names(), math.ceil(need - gpus.ROUNDING)
    groups = [",".join(names[start : start + whole]) for start in range(0, len(names) - whole + 1, whole)]
    return [{"CUDA_VISIBLE_DEVICES": group} for group in groups] * int(whole / need + gpus.ROUNDING)
