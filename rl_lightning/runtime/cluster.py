"""What torchrun and SLURM say about this job, and how it is requeued and found again."""

import hashlib
import os
import signal
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment


def started_ranks() -> tuple[int, int] | None:
    """The ranks on each machine and the number of machines, if torchrun or srun has already started them."""
    if TorchElasticEnvironment.detect():
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return per_node, int(os.environ["WORLD_SIZE"]) // per_node
    if SLURMEnvironment.detect():
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        return int(os.environ["SLURM_NTASKS"]) // nodes, nodes
    return None


def cores_per_rank(local_ranks: int) -> int:
    import joblib  # A hundred modules, which a run with OMP_NUM_THREADS set never needs.

    cores = joblib.cpu_count()
    if not TorchElasticEnvironment.detect() and "SLURM_CPUS_PER_TASK" in os.environ and SLURMEnvironment.detect():
        return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return cores // local_ranks


def requeue_signal(trainer: Trainer) -> signal.Signals | None:
    """The signal by which SLURM warns this Trainer of the job's end."""
    environment = trainer._accelerator_connector.cluster_environment
    is_managed = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
    return environment.requeue_signal if is_managed else None  # type: ignore[attr-defined]


def requeue() -> str:
    """Put this SLURM job back in the queue, and say how that went."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        return f"Job {job} could not be requeued: {str(getattr(error, 'stderr', None) or error).strip()}"
    return f"Job {job} is requeued, and will resume by itself."


def job_mark(command: Any) -> str | None:
    """The name of the file that says which job, and which of its fits, a run folder belongs to."""
    job = os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")
    return job and f".job-{hashlib.blake2b(repr((job, command)).encode(), digest_size=8).hexdigest()}"


def earlier_attempt(mark: str | None, folders: Iterable[Path]) -> Path | None:
    """The folder that this job left when it was requeued or restarted."""
    restarts = (os.environ.get(name, "0") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    if not mark or all(count == "0" for count in restarts):
        return None
    marks = [folder / mark for folder in folders if (folder / mark).exists()]
    return max(marks, key=os.path.getmtime).parent if marks else None
