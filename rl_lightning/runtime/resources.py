"""A request for devices, checked and turned into a Trainer's arguments."""

import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment

from rl_lightning import checks
from rl_lightning.errors import ConfigError, ResourceError
from rl_lightning.runtime import cluster, gpus
from rl_lightning.runtime.datamodule import EnvDataModule
from rl_lightning.runtime.lockstep import NO_SPAWNING
from rl_lightning.runtime.strategies import ManyRanks, OneRank

_MAX_RANKS = 256
# Of the threads that a user has asked for, one with so many images to act on saves more than it takes from a worker.
_ENVS_WORTH_A_THREAD = 8
_GPU = ("gpu", "cuda")
_ACCELERATORS = ("auto", "cpu", "mps", *_GPU)
_PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy")


@dataclass
class Resources:
    """The devices that a run asks for on each machine. It gets them or fails at once; it never waits.

    Args:
        num_gpus: The learner's GPUs: 0 for the CPU, a fraction for that share of one GPU's memory, or a whole number
            for a rank on each. By default the Trainer's `accelerator` and `devices` decide.
        num_gpus_per_worker: Each env worker's GPUs, for its simulator or renderer. It sees no others. By default
            workers see what the learner sees.
        fake_gpus: Train on a CPU rank for each GPU asked for, to try data-parallel training without the hardware.
        local_mode: Run everything in this process and on the CPU, for a debugger.
        tf32: Multiply float32 matrices in TF32 on a GPU that has it, which is faster and keeps ten bits of each.
    """

    num_gpus: float | None = None
    num_gpus_per_worker: float | None = None
    fake_gpus: bool = False
    local_mode: bool = False
    tf32: bool = False

    def __post_init__(self) -> None:
        for name in ("num_gpus", "num_gpus_per_worker"):
            if (value := getattr(self, name)) is not None:
                share = checks.number(name, value, 0, _MAX_RANKS)
                if share > 1 and share % 1 and not (self.fake_gpus or self.local_mode):
                    raise ConfigError(f"{name} must be a fraction of one GPU or a whole number, not {value!r}.")

    def trainer_kwargs(self, **others: Any) -> dict[str, Any]:
        """Arguments for `Trainer(...)`. Later changes to this object do not affect them.

        Args:
            others: More of the Trainer's arguments. They come back too, once checked against the request.
        """
        request = replace(self)
        given = {name: others[name] for name in _PLACEMENT if others.get(name) not in (None, "auto")}
        if any(word in str(given.get("strategy")).lower() for word in ("ddp_spawn", "ddp_fork", "ddp_notebook")):
            raise ConfigError(NO_SPAWNING)
        chosen = request._locally(given) if request.local_mode else request._place(given)
        if cluster.BatchScript.detect():
            if int(chosen.get("num_nodes", 1)) > 1:
                raise ResourceError("This SLURM job has started one process, on one machine. Put srun before it.")
            plugins = others.get("plugins") or []
            plugins = plugins if isinstance(plugins, list) else [plugins]
            own = [*plugins, getattr(given.get("strategy"), "cluster_environment", None)]
            if not any(isinstance(each, ClusterEnvironment) for each in own):
                chosen["plugins"] = [*plugins, cluster.BatchScript()]
        return others | chosen

    def _locally(self, given: dict[str, Any]) -> dict[str, Any]:
        if math.prod(cluster.started_ranks() or ()) > 1:
            raise ConfigError("local_mode runs one process, but torchrun or srun started several. Start it directly.")
        asked = {name: value for name, value in vars(self).items() if value and name != "local_mode"}
        asked |= {name: value for name, value in given.items() if value not in ("cpu", 1)}
        if asked:
            warnings.warn(f"local_mode runs one CPU process, and ignores {_listed(asked)}.", stacklevel=3)
        return {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": OneRank(self._reserve)}

    def _place(self, given: dict[str, Any]) -> dict[str, Any]:
        accelerator, devices = self._learner(given)
        strategy = given.get("strategy", "ddp")
        is_ours = accelerator in _ACCELERATORS and strategy == "ddp"
        if not is_ours and (self.num_gpus_per_worker is not None or self._memory_share or self.tf32):
            raise ConfigError(
                "Fractions, tf32 and num_gpus_per_worker need the default strategy, on CPUs or CUDA GPUs. Remove them, "
                "or the Trainer's strategy and accelerator."
            )
        if accelerator not in _ACCELERATORS or (not isinstance(strategy, str) and self == Resources()):
            # Other hardware is Lightning's to place, and a strategy object may bring its own devices.
            return {}
        started = cluster.started_ranks()
        per_node, nodes = started or (1, 1)
        # Such a task sees its own GPU as the first, and none of the others'.
        is_bound = is_ours and accelerator != "cpu" and cluster.binds_gpus() and 0 < gpus.count() < per_node
        is_bound = is_bound and _number(devices) in (None, -1, per_node)
        devices = self._existing(accelerator, 1 if is_bound else devices or per_node)
        count = per_node if is_bound else len(devices) if isinstance(devices, list) else devices
        nodes = checks.count("num_nodes", given.get("num_nodes", nodes))
        if started and started != (count, nodes):
            raise ResourceError(
                f"torchrun or srun started {started[0]} ranks on each of {started[1]} machines, but the run asks for "
                f"{count} on each of {nodes}. Make them agree, or leave out devices, num_nodes and num_gpus."
            )
        if count * nodes > 1 and hasattr(sys, "ps1"):
            raise ConfigError("Each rank runs the script again, and a notebook has none. Use one device here.")
        if is_ours:
            strategy = ManyRanks(self._reserve) if count * nodes > 1 else OneRank(self._reserve)
        if is_bound:
            # Lightning takes each local rank's device from this list, and refuses the same index twice in `devices`.
            accelerator, strategy.parallel_devices = "cuda", [torch.device("cuda", 0)] * count
        return {"accelerator": accelerator, "devices": devices, "num_nodes": nodes, "strategy": strategy}

    def _existing(self, accelerator: str, devices: Any) -> list[int] | int:
        """The indices of CUDA devices, or else a number of ranks."""
        means_gpu = accelerator == "gpu" or (accelerator == "auto" and (gpus.count() or isinstance(devices, list)))
        if accelerator == "cuda" or (means_gpu and not torch.backends.mps.is_available()):
            asked = {"num_gpus": self.num_gpus} if self.num_gpus else {"accelerator": accelerator, "devices": devices}
            return gpus.choose(devices, _listed(asked))
        return checks.count("devices", _number(devices), maximum=_MAX_RANKS)

    def _learner(self, given: dict[str, Any]) -> tuple[Any, Any]:
        """The accelerator, and the devices if anything names them."""
        accelerator, devices = given.get("accelerator", "auto"), given.get("devices")
        if devices in (0, "0", []):
            raise ConfigError("devices must be at least 1. For no GPU, use accelerator=cpu or num_gpus=0.")
        if self.num_gpus is None and not self.fake_gpus:
            return accelerator, devices
        kinds = _GPU if self.num_gpus and not self.fake_gpus else ("cpu",)
        count = math.ceil(self.num_gpus or 0)
        named = len(devices) if isinstance(devices, list) else _number(devices)
        agrees = not count or named in (None, count)
        if accelerator not in ("auto", *kinds) or not agrees:
            ours = {"num_gpus": self.num_gpus, "fake_gpus": self.fake_gpus or None}
            theirs = {"accelerator": accelerator} if agrees else {"devices": devices}
            raise ConfigError(f"{_listed(ours)} contradicts the Trainer's {_listed(theirs)}. Keep one of them.")
        return kinds[-1], devices or count

    @property
    def _memory_share(self) -> float | None:
        is_real = not (self.fake_gpus or self.local_mode)
        return self.num_gpus if is_real and self.num_gpus and self.num_gpus < 1 else None

    @contextmanager
    def _reserve(self, trainer: Trainer, data: EnvDataModule) -> Iterator[None]:
        """Check the total, now that the number of workers is known, and apply the request until the run is over."""
        devices: list[torch.device] = trainer.strategy.parallel_devices  # type: ignore[attr-defined]
        workers = 0 if self.local_mode else data.num_env_workers
        with ExitStack() as undo:
            for name in ("num_envs", "num_env_workers", "worker_devices", "acting_threads"):
                undo.callback(setattr, data, name, getattr(data, name))
            if self.local_mode and data.num_env_workers:
                data.num_envs, data.num_env_workers = data.num_envs or data.num_env_workers, 0
            if self.num_gpus_per_worker and not workers and not self.local_mode:
                raise ConfigError("num_gpus_per_worker is set, but there are no workers. Set num_env_workers too.")
            if self.num_gpus_per_worker is not None and workers:
                learner = {device.index: self._memory_share or 1.0 for device in devices if device.type == "cuda"}
                each = 0 if self.fake_gpus else self.num_gpus_per_worker
                # The ranks that see the same GPUs as this one.
                sharers = len(learner) or len(devices)
                everyones = gpus.share_out(learner, workers * sharers, each)
                data.worker_devices = everyones[trainer.local_rank % sharers * workers :][:workers]
            if self._memory_share:
                torch.cuda.set_per_process_memory_fraction(float(self._memory_share), devices[0])
                undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0, devices[0])
            if self.tf32:
                undo.enter_context(gpus.tf32())
            if not (is_chosen := "OMP_NUM_THREADS" in os.environ):
                undo.callback(torch.set_num_threads, threads := torch.get_num_threads())
                torch.set_num_threads(max(1, min(threads, cluster.cores_per_rank(len(devices)))))
            if workers and torch.get_num_threads() > 1:
                # A worker has one thread. Torch's spin for milliseconds after each decision, on the workers' cores.
                earned = (data.num_envs or workers) // _ENVS_WORTH_A_THREAD if is_chosen else 0
                data.acting_threads = max(1, earned, cluster.cores_per_rank(len(devices)) - workers)
            yield


def _number(devices: Any) -> Any:
    return int(devices) if isinstance(devices, str) and devices.isdigit() else devices


def _listed(settings: dict[str, Any]) -> str:
    shown = {name: f"{value:g}" if isinstance(value, float) else value for name, value in settings.items()}
    return ", ".join(f"{name}={value}" for name, value in shown.items() if value is not None)
