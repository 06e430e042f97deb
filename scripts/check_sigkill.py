"""Kill a run with SIGKILL at random moments, resume it each time, and compare it with a straight run.

    python scripts/check_sigkill.py

Checkpoints are so frequent that many kills land in the middle of a write. It takes about ten minutes.
"""

import argparse
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch

from rl_lightning.runtime.checkpoint import read_checkpoint

FIT = [sys.executable, "-m", "rl_lightning", "fit"]
RUN = "--config dqn/lunarlander --data.total_steps 3e4 --data.val_episodes 1 --model.compile false"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}


def start(folder: Path, *arguments: str) -> subprocess.Popen[bytes]:
    last = folder / "run" / "last.ckpt"
    command = (
        [*FIT, "--ckpt_path", str(last)] if last.exists() else [*FIT, *RUN.split(), "--run_dir", "run", *arguments]
    )
    return subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.DEVNULL)


def kill_at_random(folder: Path, rng: random.Random) -> None:
    """Most kills come during training, and one in five at any moment of the start.

    MLflow starts seconds after training does, so a third of them wait until its database is being written.
    """
    watched = folder / ("mlflow.db" if rng.random() < 1 / 3 else "run/last.ckpt")
    written = watched.stat().st_mtime_ns if watched.exists() else None
    process = start(folder, "--checkpoint_every", "16")
    deadline = time.monotonic() + (rng.uniform(0, 10) if rng.random() < 0.2 else 300)
    while time.monotonic() < deadline and process.poll() is None:
        if watched.exists() and watched.stat().st_mtime_ns != written:
            time.sleep(rng.uniform(0, 2))
            break
        time.sleep(0.01)
    if process.poll() is not None:
        sys.exit(f"The run ended by itself, with status {process.returncode}.")
    process.kill()
    process.wait()


def count_mlflow_runs(folder: Path) -> int:
    if not (folder / "mlflow.db").exists():
        return 0
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        if database.execute("pragma integrity_check").fetchone() != ("ok",):
            sys.exit("The MLflow database is damaged.")
        return database.execute("select count(*) from runs").fetchone()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="chooses the moments")
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as root:
        killed, straight = Path(root, "killed"), Path(root, "straight")
        for folder in (killed, straight):
            folder.mkdir()
        for kill in range(1, options.kills + 1):
            kill_at_random(killed, rng)
            last = killed / "run" / "last.ckpt"
            step = read_checkpoint(last)["global_step"] if last.exists() else None
            writing = ", killed while writing" if any(killed.glob("run/.*.partial")) else ""
            print(f"Kill {kill}: last.ckpt at step {step}, {count_mlflow_runs(killed)} MLflow run{writing}", flush=True)
        if start(killed).wait() or start(straight).wait():
            sys.exit("A run failed.")
        first, second = (read_checkpoint(folder / "run" / "last.ckpt")["state_dict"] for folder in (killed, straight))
        same, runs = all(torch.equal(first[name], second[name]) for name in first), count_mlflow_runs(killed)
        print(f"After {options.kills} kills the weights {'are identical' if same else 'DIFFER'}, in {runs} MLflow run.")
        sys.exit(not same or runs != 1)


if __name__ == "__main__":
    main()
