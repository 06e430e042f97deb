"""What torchrun and SLURM say about this job, and how it is requeued and found again."""

import hashlib
import os
import signal
import subprocess
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from rl_lightning import ranks
from rl_lightning.errors import ResourceError

# SLURM gives the shells of `sbatch` and `salloc` step ids from here on, or none.
_SPECIAL_STEPS = 0xFFFFFFF0


class BatchScript(LightningEnvironment):
    """A SLURM job with no `srun`. Lightning would wait for `SLURM_NTASKS` ranks, which nothing has started."""

    auto_requeue = True
    requeue_signal = getattr(signal, "SIGUSR1", None)

    @staticmethod
    def detect() -> bool:
        return _is_slurms() and not _is_srun()


def _is_slurms() -> bool:
    return not TorchElasticEnvironment.detect() and SLURMEnvironment.detect()


def _is_srun() -> bool:
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "")
    return _is_slurms() and step.isdigit() and int(step) < _SPECIAL_STEPS


def binds_gpus() -> bool:
    """Whether srun shows each task only GPUs of its own."""
    names = ("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND")
    is_asked = any(map(os.environ.get, names)) or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    return _is_srun() and is_asked


def started_ranks() -> tuple[int, int] | None:
    """The ranks on each machine and the number of machines, if torchrun or srun has already started them."""
    if TorchElasticEnvironment.detect():
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return per_node, int(os.environ["WORLD_SIZE"]) // per_node
    if _is_srun():
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        return _tasks_per_node(int(os.environ["SLURM_NTASKS"]) // nodes), nodes
    return None


def _tasks_per_node(mean: int) -> int:
    """Lightning insists on the variable that only `--ntasks-per-node` sets, and takes the job's for the step's."""
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", str(mean))
    # Such as 4(x2), or 3,2.
    if {part.partition("(")[0] for part in layout.split(",")} != {str(mean)}:
        raise ResourceError(
            f"srun has spread its tasks as {layout}. Give each machine as many, with --ntasks-per-node."
        )
    os.environ["SLURM_NTASKS_PER_NODE"] = str(mean)
    return mean


def cores_per_rank(local_ranks: int) -> int:
    import joblib  # A hundred modules, which a run with OMP_NUM_THREADS set never needs.

    cores = joblib.cpu_count()
    if "SLURM_CPUS_PER_TASK" in os.environ and _is_srun():
        return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return cores // local_ranks


def requeue_signal(trainer: Trainer) -> signal.Signals | None:
    """The signal by which SLURM warns this Trainer of the job's end."""
    environment = trainer._accelerator_connector.cluster_environment
    is_managed = isinstance(environment, SLURMEnvironment | BatchScript) and environment.auto_requeue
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


def _attempt() -> tuple[str | None, bool]:
    """The job's id, and whether it has run before. Every rank must ask, and all get the same answer."""
    counts = (os.environ.get(name, "0") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    launch, is_known = _torchrun_launch(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    job = os.environ.get("SLURM_JOB_ID") or launch or os.environ.get("TORCHELASTIC_RUN_ID")
    answers = ranks.gather((job, is_known or any(count != "0" for count in counts)))
    return answers[0][0], any(is_again for _, is_again in answers)


@cache
def _torchrun_launch(error_file: str) -> tuple[str | None, bool]:
    """An id for this launch, and whether an earlier attempt chose it.

    torchrun's own run id is by default the same for all jobs, and a machine counts only the restarts that it caused.
    But each machine's agent has a log folder, FOLDER/attempt_N/RANK/error.json, that lasts as long as the job.
    """
    if not TorchElasticEnvironment.detect():
        return None, False
    note = Path(error_file).parents[2] / "rl-lightning-job" if "attempt_" in error_file else None
    found = ranks.gather((note and note.exists() and note.read_text(), note and uuid.uuid4().hex))
    earlier = next((known for known, _ in found if known), None)
    launch = earlier or found[0][1]
    if note and launch:
        with suppress(OSError):
            note.write_text(launch)
    return launch, bool(earlier)


def job_mark(command: Any) -> str | None:
    """The name of the file that says which job, and which of its fits, a run folder belongs to."""
    job, _ = _attempt()
    return job and f".job-{hashlib.blake2b(repr((job, command)).encode(), digest_size=8).hexdigest()}"


def earlier_attempt(mark: str | None, folders: Iterable[Path]) -> Path | None:
    """The folder that this job left when it was requeued or restarted. The first rank, which marked it, decides."""
    if not mark or not _attempt()[1]:
        return None
    marks = [folder / mark for folder in folders if (folder / mark).exists()]
    return ranks.gather(max(marks, key=os.path.getmtime).parent if marks else None)[0]
