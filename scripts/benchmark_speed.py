"""Run the same works in rl-lightning, Stable-Baselines3, SBX and TorchRL, in turn, and print medians and ratios.

    python -m venv peers && peers/bin/pip install stable-baselines3 sbx-rl torchrl 'gymnasium[mujoco,atari,other]'
    python scripts/benchmark_speed.py --peer-python peers/bin/python [--device cuda] [--works ppo dqn]

It needs Linux and an idle machine. `speed/works.py` says what is run, and how it is timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from speed.works import WORKS, Work

OURS = ["ours", "ours-eager"]
PEERS = ["sb3", "sbx", "torchrl"]
# SBX has no A2C.
MISSING = {("sbx", "a2c")}
RUNNERS = Path(__file__).resolve().parent / "speed" / "runners.py"


def run(python: str, library: str, name: str, seed: int, device: str, folder: Path) -> dict[str, Any]:
    """One process. Runs in the same folder share its MLflow database and compilers' caches."""
    work, result, log = WORKS[name], folder / "times.jsonl", folder / "log.txt"
    result.unlink(missing_ok=True)
    variables = {"OMP_NUM_THREADS": str(work.cores), "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "JAX_PLATFORMS": device}
    cores, start = sorted(os.sched_getaffinity(0))[-work.cores :], time.time()
    with log.open("w") as output:
        process = subprocess.Popen(
            [python, RUNNERS, library, name, str(seed), device, result],
            stdout=output,
            stderr=output,
            cwd=folder,
            env=os.environ | variables,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{library} failed on {name}:\n{log.read_text()[-3000:]}")
    envs = [json.loads(line) for line in result.read_text().splitlines()]
    first, warm, last = envs[0]["times"]
    round_seconds = (last - warm) / (work.rounds - 1 - work.warm_rounds)
    returns = [env["return"] for env in envs if env["return"] is not None]
    return {
        "speed": work.num_envs * work.round_steps / round_seconds,
        "start": first - start,
        "compile": max(0, warm - first - work.warm_rounds * round_seconds),
        "memory": usage.ru_maxrss / 1024,
        "return": statistics.fmean(returns) if returns else None,
    }


def rows(work: Work, results: dict[str, list[dict[str, Any]]]) -> list[str]:
    """The first run of each has cold caches."""
    speeds = {library: statistics.median(each["speed"] for each in runs) for library, runs in results.items()}
    lines = []
    for library, runs in results.items():
        warm = runs[1:] or runs
        cells = [
            "" if lines else work.title,
            library,
            f"{speeds[library]:,.0f}",
            f"{min(each['speed'] for each in runs):,.0f}–{max(each['speed'] for each in runs):,.0f}",
            f"{speeds[library] / speeds['sb3']:.2f}" if "sb3" in speeds else "",
            f"{statistics.median(each['start'] for each in warm):.1f}",
            f"{runs[0]['compile']:.1f} / {statistics.median(each['compile'] for each in warm):.1f}",
            f"{max(each['memory'] for each in runs):,.0f}",
            " / ".join(f"{each['return']:.0f}" for each in runs if each["return"] is not None),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", help="a Python that has the peers")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--libraries", nargs="+", choices=OURS + PEERS)
    parser.add_argument("--repeats", type=int, default=3, help="each with another seed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    libraries = options.libraries or OURS + PEERS * bool(options.peer_python)
    if set(libraries) & set(PEERS) and not options.peer_python:
        parser.error("a peer needs --peer-python")

    titles = "Work", "Library", "Steps/s", "Range", "× SB3", "Start, s", "Compile, cold / cached", "MB", "Returns"
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.works:
            results: dict[str, list[Any]] = {each: [] for each in libraries if (each, name) not in MISSING}
            for seed in range(options.repeats):
                for library, runs in results.items():
                    python = sys.executable if library in OURS else os.path.abspath(options.peer_python)
                    runs.append(run(python, library, name, seed, options.device, Path(folder)))
            print(*rows(WORKS[name], results), sep="\n", flush=True)


if __name__ == "__main__":
    main()
