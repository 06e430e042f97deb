"""Time PPO in turns with rsl_rl, and what collecting costs on a tensor env.

    python -m venv peers && peers/bin/pip install rsl-rl-lib envpool
    python scripts/benchmark_simulators.py --peer-python peers/bin/python

Both libraries get rsl_rl's default recipe with normalised observations, and one core for themselves and the envs. It
needs Linux and an idle machine. On the CPU the envs are EnvPool's, which need the envpool extra. With `--device cuda`
they are 4,096 on the GPU that compute nothing.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from speed.idle import Idle
from speed.robots import ROBOTS, ROLLOUT_STEPS, recipe
from speed.turns import Contestant, take_turns

import rl_lightning as rl

SCRIPTS = str(Path(__file__).resolve().parent)


def collecting_microseconds(name: str, num_envs: int, device: str) -> float:
    """For each env step, from the end of one round's learning to the next one's batch, less the env and the policy."""
    is_ppo = name == "PPO"
    model = recipe([128] * 3) if is_ppo else rl.SAC(warmup_steps=0, replay_ratio=1 / num_envs, compile=False)
    steps, costs, ended = num_envs * (ROLLOUT_STEPS if is_ppo else 1), [], [0.0]

    def timed_decision(*args: Any) -> Any:
        start, answer = time.perf_counter(), type(model.policy).forward(model.policy, *args)
        Idle.seconds += time.perf_counter() - start
        return answer

    def note(round: Any) -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        costs.append((time.perf_counter() - ended[0] - Idle.seconds) / steps * 1e6)
        model.policy.forward, Idle.seconds, ended[0] = timed_decision, 0.0, time.perf_counter()

    model.learn = note
    data = rl.EnvDataModule(
        Idle,
        env_kwargs={"device": device},
        num_envs=num_envs,
        total_steps=num_envs * 1000,
        val_every=0,
        normalize_observations="unclipped",
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    rl.make_trainer(accelerator=device, devices=1, **quiet).fit(model, data)
    return statistics.fmean(costs[1:])


def speeds(pythons: dict[str, str], name: str, seed: int, root: Path) -> dict[str, float]:
    runs = {}
    for library, python in pythons.items():
        command = [python, "-m", "speed.robots", library, name, str(seed)]
        runs[library] = Contestant(command, root / library, 1, {"PYTHONPATH": SCRIPTS})
    take_turns(*runs.values())
    return {library: ROBOTS[name].timed_steps / sum(run.turns[1:]) for library, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", type=os.path.abspath, help="a Python that has rsl_rl and EnvPool")
    parser.add_argument("--works", nargs="*", choices=ROBOTS, help="by default, all of the device's")
    parser.add_argument("--repeats", type=int, default=3, help="each with another seed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    torch.set_num_threads(1)
    for name in ("PPO", "SAC"):
        cost = collecting_microseconds(name, 4096, options.device)
        print(f"{name} collects from 4,096 envs at {cost:.2f} µs a step.")
    if options.peer_python:
        print("| Task | Envs | Widths | Ours, steps/s | rsl_rl | Ratio (range) |\n" + "|---" * 6 + "|")
        with tempfile.TemporaryDirectory() as folder:
            for name in options.works or [name for name, work in ROBOTS.items() if work.device == options.device]:
                pythons, work = {"ours": sys.executable, "rsl_rl": options.peer_python}, ROBOTS[name]
                runs = [speeds(pythons, name, seed, Path(folder)) for seed in range(options.repeats)]
                ratios = [run["ours"] / run["rsl_rl"] for run in runs]
                cells = [work.task, work.num_envs, ", ".join(map(str, work.widths))]
                cells += [f"{statistics.median(run[library] for run in runs):,.0f}" for library in pythons]
                cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})")
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
