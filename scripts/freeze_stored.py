"""Add samples of what users store, beyond plain checkpoints, to tests/frozen/VERSION. None is ever rewritten."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
from torch import nn

from rl_lightning import PPO, ActorCritic, EnvDataModule, Schedule, __version__, cli, load_policy, log_policy

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "frozen" / __version__
RUN = (
    "--model dqn --model.hidden_sizes [4] --model.warmup_steps 16 --model.batch_size 8 --data.env CartPole-v1 "
    "--data.buffer.capacity 50 --data.val_episodes 1 --data.test_episodes 2 --trainer.accelerator cpu "
    "--data.wrappers gymnasium.wrappers.RecordEpisodeStatistics --trainer.callbacks+ EarlyStopping "
    "--trainer.callbacks.monitor val/return --trainer.callbacks.patience 100"
)
SWEEP = f"sweep {RUN} --data.total_steps 8000 --grid.model.lr [1e-3,1e-2] --seeds [0] --jobs 1 --run_dir sweep"


def write_actions(checkpoint: str, path: str) -> None:
    policy, observations = load_policy(checkpoint, trust=True), np.random.default_rng(0).normal(size=(8, 3)).round(2)
    steps = [{"observation": each.tolist(), "action": policy.act(each).tolist()} for each in observations]
    Path(path).write_text(json.dumps(steps) + "\n")


def encoder() -> None:
    """An encoder that was passed as an object, and that holds the package's own classes."""
    module = ActorCritic(gym.spaces.Box(-8, 8, (3,)), gym.spaces.Discrete(2), hidden_sizes=[4], head_sizes=[])
    holder = nn.Linear(3, 4)
    holder.network, holder.schedule = module, Schedule(2.0, "linear", 1)
    model = PPO(encoder=holder, rollout_steps=16, batch_size=16, lr=0.02)
    trainer = L.Trainer(accelerator="cpu", max_steps=64, logger=False, enable_checkpointing=False)
    trainer.fit(model, EnvDataModule("Pendulum-v1", total_steps=128, val_every=0))
    trainer.save_checkpoint("encoder/last.ckpt")
    write_actions("encoder/last.ckpt", "encoder/actions.json")


def model() -> None:
    """A logged MLflow model."""
    flags = "--model sac --model.hidden_sizes [4] --model.warmup_steps 16 --model.batch_size 8 --data.env Pendulum-v1"
    cli.main(shlex.split(f"fit {flags} --data.total_steps 64 --data.val_every 0 --run_dir trained"))
    log_policy("trained/last.ckpt")
    shutil.copytree(next(Path("mlruns").rglob("MLmodel")).parent, "model")
    write_actions("trained/last.ckpt", "model/actions.json")


def run() -> None:
    """A run that was trained and tested while its MLflow server was down."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = os.environ | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        fit = f"fit {RUN} --data.total_steps 64 --data.val_every 32 --run_dir run"
        for line in (fit, "test --config run/config.yaml --ckpt_path run/best.ckpt"):
            subprocess.run([sys.executable, "-m", "rl_lightning", *shlex.split(line)], env=variables, check=True)
    for unsent in Path("lightning_logs").rglob("*.values.*.json"):
        shutil.move(unsent, "run/mlflow-unsent")


def sweep() -> None:
    """A sweep that was stopped in its second trial."""
    with subprocess.Popen([sys.executable, "-m", "rl_lightning", *shlex.split(SWEEP)]) as process:
        while process.poll() is None and not Path("sweep/trial-1/seed-0/validations.json").exists():
            time.sleep(0.01)
        process.terminate()
    Path("sweep/command.txt").write_text(SWEEP + "\n")


if __name__ == "__main__":
    for make in (encoder, model, run, sweep):
        if not (target := FOLDER / make.__name__).exists():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                L.seed_everything(0)
                make()
                shutil.copytree(make.__name__, target, ignore=shutil.ignore_patterns(".*", "log.txt"))
