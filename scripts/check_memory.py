"""Check that a long run's memory stays flat, and that saving a large buffer makes no copy of it. Needs Linux.

python scripts/check_memory.py flat --preset ppo/cartpole --total_steps 1e6
python scripts/check_memory.py save
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import lightning as L
import numpy as np

from rl_lightning import DQN, EnvDataModule, ReplayBuffer, cli, make_trainer

FRAME = (256, 256)
GIGABYTE = 10**9


def megabytes(field: str) -> float:
    """A field of the process's status: VmRSS is its memory now, and VmHWM its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


class MemoryAtValidations(L.Callback):
    readings: list[tuple[int, float]] = []  # noqa: RUF012

    def on_validation_end(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        self.readings.append((trainer.global_step, megabytes("VmRSS")))


def check_flat(preset: str, total_steps: str, folder: str) -> bool:
    callback = "__main__.MemoryAtValidations"
    cli.main(
        [
            "fit",
            "--config",
            preset,
            "--data.total_steps",
            total_steps,
            "--run_dir",
            folder,
            "--trainer.callbacks+",
            callback,
        ]
    )
    readings = MemoryAtValidations.readings
    for step, memory in readings:
        print(f"{step:>12,} steps  {memory:7.1f} MB")
    # A preset's buffer is full by the third tenth of a run ten times its length.
    growth = readings[-1][1] / readings[2][1] - 1
    print(f"Growth over the last seven tenths: {growth:+.1%}")
    return growth < 0.02


class Noise(gym.Env):
    observation_space = gym.spaces.Box(0, 255, FRAME, np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.frame = self.np_random.integers(0, 256, FRAME, np.uint8)
        return self.frame, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.frame, 0.0, self.np_random.random() < 0.01, False, {}


def check_save(folder: str) -> bool:
    rows = 2 * GIGABYTE // int(np.prod(FRAME)) + 1
    data = EnvDataModule(Noise, num_envs=16, total_steps=rows, buffer=ReplayBuffer(rows), val_every=0)
    trainer = make_trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(DQN(encoder="mlp", hidden_sizes=[1], warmup_steps=rows), data)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmHWM")
    trainer.save_checkpoint(path := Path(folder, "last.ckpt"), weights_only=False)
    added = megabytes("VmHWM") - before
    print(
        f"Saving {path.stat().st_size / GIGABYTE:.2f} GB added {added:.1f} MB to {before:,.0f} MB: {added / before:.2%}"
    )
    return added < 0.1 * before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["flat", "save"])
    parser.add_argument("--preset", default="ppo/cartpole")
    parser.add_argument("--total_steps", default="1e6")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        passed = (
            check_save(folder) if options.check == "save" else check_flat(options.preset, options.total_steps, folder)
        )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
