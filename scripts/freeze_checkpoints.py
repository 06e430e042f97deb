"""Add the checkpoints that tests/frozen lacks for the current format. Existing ones are never rewritten."""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

from rl_lightning import cli, load_policy
from rl_lightning.runtime.checkpoint import FORMAT

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "frozen" / f"format{FORMAT}"
COMMON = (
    "--model.hidden_sizes [4] --model.lr 0.02 --data.num_envs 2 --data.total_steps 128 --trainer.max_steps 64 "
    "--data.val_every 64 --data.val_episodes 1 --data.normalize_observations true --trainer.accelerator cpu"
)
REPLAY = "--model.warmup_steps 16 --model.batch_size 8"
RUNS = {
    "a2c": "--model a2c --model.rollout_steps 4 --data.env Pendulum-v1 --data.normalize_rewards true",
    "ppo": "--model ppo --model.rollout_steps 16 --model.recurrent true --model.recurrent_size 4 "
    "--data.env Pendulum-v1 --data.frame_stack 2",
    "dqn": f"--model dqn {REPLAY} --model.dueling true --model.n_step 2 --data.env CartPole-v1 --data.frame_stack 2 "
    "--data.buffer PrioritizedReplayBuffer --data.buffer.capacity 50",
    "dqn-reservoir": f"--model dqn {REPLAY} --data.env Acrobot-v1 --data.buffer ReservoirReplayBuffer "
    "--data.buffer.capacity 50",
    "sac": f"--model sac {REPLAY} --data.env Pendulum-v1 --data.buffer.capacity 50",
}


def freeze(name: str, arguments: str) -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        cli.main(f"fit {arguments} {COMMON} --run_dir run".split())
        shutil.copy("run/last.ckpt", FOLDER / f"{name}.ckpt")
    policy = load_policy(FOLDER / f"{name}.ckpt")
    observations = np.random.default_rng(0).normal(size=(8, *policy.spaces.observation.space.shape)).round(2)
    steps = [{"observation": each.tolist(), "action": policy.act(each).tolist()} for each in observations]
    (FOLDER / f"{name}.json").write_text(json.dumps(steps) + "\n")


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, arguments in RUNS.items():
        if not (FOLDER / f"{name}.ckpt").exists():
            freeze(name, arguments)
