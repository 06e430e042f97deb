"""Measure what surrounds the updates: Lightning's share, growth with length and envs, and whole commands.

    python scripts/check_speed.py [--peer-python VENV/bin/python] [overhead growth commands]

The peer is Stable-Baselines3, with its zoo's settings for CartPole. It needs an idle machine.
"""

import argparse
import contextlib
import io
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback

import rl_lightning as rl
from rl_lightning.cli import running_command
from rl_lightning.runtime.coordinator import RunCoordinator

REPEATS = 3
ZOO = """
import sys, time, stable_baselines3 as sb3
from stable_baselines3.common import env_util, evaluation
model = sb3.PPO("MlpPolicy", env_util.make_vec_env("CartPole-v1", 8), lambda left: 1e-3 * left, n_steps=32,
    batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8, clip_range=lambda left: 0.2 * left, seed=int(sys.argv[1]))
model.learn(100_000).save("model")
print(time.time(), evaluation.evaluate_policy(model, model.get_env(), 16)[0])
"""


def profile(model: rl.Algorithm, total_steps: int, num_envs: int) -> tuple[float, float]:
    """The seconds of a fit's training: in all, and in collecting and learning."""
    seconds: list[float] = []

    def note(trainer: Any, _: Any) -> None:
        parts = RunCoordinator.of(trainer).timing.parts()
        seconds.extend([sum(parts.values()), trainer.train_dataloader.seconds + parts["updates"]])

    trainer: Any = rl.make_trainer(accelerator="cpu", callbacks=[LambdaCallback(on_train_end=note)])
    trainer.logger.store.connect()
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, rl.EnvDataModule("CartPole-v1", total_steps=total_steps, num_envs=num_envs, val_every=0))
    return seconds[0], seconds[1]


def overhead(_: str | None) -> None:
    for title, model, steps, envs in [
        ("PPO, rounds of 256 steps", rl.PPO(rollout_steps=32, batch_size=256, epochs=20), 50_000, 8),
        ("DQN, rounds of 64", rl.DQN(batch_size=64, round_steps=64), 20_000, 1),
        ("A2C, rounds of 40", rl.A2C(), 80_000, 8),
        ("DQN, rounds of 4", rl.DQN(batch_size=64), 20_000, 1),
    ]:
        whole, working = profile(model, steps, envs)
        print(f"{title}: {1 - working / whole:.1%} in Lightning, logging and the progress bar")


def growth(_: str | None) -> None:
    for kind, steps, envs in [(rl.A2C, 20_000, 8), (rl.DQN, 5_000, 1)]:
        costs = [profile(kind(), length, envs)[0] / length * 1e6 for length in (steps, 10 * steps)]
        print(f"{kind.__name__}: {costs[0]:.0f} µs a step over {steps:,} steps, {costs[1]:.0f} over ten times as many")
    for envs in (1, 8, 64, 512):
        steps = 4_000 + 80 * envs
        print(f"A2C with {envs} envs: {profile(rl.A2C(), steps, envs)[0] / steps * 1e6:.0f} µs a step")


def commands(peer: str | None) -> None:
    def run(line: str) -> tuple[float, str]:
        start = time.time()
        result = subprocess.run([sys.executable, "-m", "rl_lightning", *line.split()], capture_output=True, check=True)
        return time.time() - start, result.stdout.decode()

    for line in ("--version", "presets"):
        print(f"{line}: {statistics.median(run(line)[0] for _ in range(5)):.2f} s")
    run("fit --config ppo/cartpole --data.total_steps 0")
    ratios: dict[str, list[float]] = {"ppo/cartpole": [], "ppo/cartpole --data.total_steps 1e5": []}
    for seed in range(REPEATS):
        seconds = {}
        for preset in ("ppo/cartpole-vector", *ratios):
            seconds[preset], output = run(f"fit --config {preset} --seed_everything {seed}")
            print(
                f"fit --config {preset}: {seconds[preset]:.1f} s",
                *re.findall("(?:best.ckpt|Time): .*", output),
                sep="\n  ",
            )
        if peer:
            start = time.time()
            end, score = map(float, subprocess.check_output([peer, "-c", ZOO, str(seed)]).split())
            print(f"Stable-Baselines3: {end - start:.1f} s, return {score:.0f}")
            for preset, shares in ratios.items():
                shares.append(seconds[preset] / (end - start))
    for preset, shares in ratios.items() if peer else ():
        print(f"{preset}: {' / '.join(f'{share:.2f}' for share in shares)} of Stable-Baselines3's time")


def main() -> None:
    checks = {check.__name__: check for check in (overhead, growth, commands)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--peer-python", type=os.path.abspath, help="a Python that has stable-baselines3")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), running_command():
        for name in options.checks:
            checks[name](options.peer_python)


if __name__ == "__main__":
    main()
