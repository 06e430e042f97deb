"""Run the same works in rl-lightning, Stable-Baselines3, SBX and TorchRL, in turn, and print medians and ratios.

    python -m venv peers && peers/bin/pip install sb3-contrib sbx-rl torchrl 'gymnasium[mujoco,atari,other]'
    python scripts/benchmark_speed.py --peer-python peers/bin/python [--device cuda] [--works ppo dqn]

It needs Linux and an idle machine. `speed/works.py` says what is run, and `speed/turns.py` how it is timed.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from speed.turns import Contestant, take_turns
from speed.works import WORKS, Work

OURS = ["ours", "ours-eager"]
PEERS = ["sb3", "sbx", "torchrl"]
# SBX has no A2C, and no TorchRL script is written for the others.
MISSING = {("sbx", "a2c"), ("torchrl", "td3"), ("torchrl", "tqc"), ("torchrl", "ppo-vector")}
SCRIPTS = str(Path(__file__).resolve().parent)


def run(pythons: dict[str, str], name: str, seed: int, device: str, root: Path) -> dict[str, dict[str, Any]]:
    """One process for each library. A library's runs share their MLflow database and compilers' caches."""
    work, runs = WORKS[name], {}
    returns = f"returns-{name}-{seed}.txt"
    for library, python in pythons.items():
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(root / library / "inductor"), "JAX_PLATFORMS": device}
        variables["PYTHONPATH"] = SCRIPTS
        command = [python, "-m", "speed.runners", library, name, str(seed), device, returns]
        runs[library] = Contestant(command, root / library, work.cores, variables)
    take_turns(*runs.values())
    return {library: figures(work, each, root / library / returns) for library, each in runs.items()}


def figures(work: Work, run: Contestant, returns: Path) -> dict[str, Any]:
    start, warm_up, *timed = run.turns
    round_seconds = sum(timed) / (work.marks[-1] - work.warm_rounds)
    by_env = [float(line) for line in returns.read_text().splitlines()]
    return {
        "speed": work.steps_per_round / round_seconds,
        "start": start,
        "compile": max(0, warm_up - work.warm_rounds * round_seconds),
        "memory": run.megabytes,
        "return": statistics.fmean(by_env) if by_env else None,
    }


def rows(work: Work, repeats: list[dict[str, dict[str, Any]]]) -> list[str]:
    """The first repeat has cold caches. A ratio compares runs that took turns."""
    lines = []
    for library in repeats[0]:
        runs = [repeat[library] for repeat in repeats]
        warm = runs[1:] or runs
        ratios = [repeat[library]["speed"] / repeat["sb3"]["speed"] for repeat in repeats if "sb3" in repeat]
        compares = ratios and library != "sb3"
        cells = [
            "" if lines else work.title,
            library,
            f"{statistics.median(each['speed'] for each in runs):,.0f}",
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})" if compares else "",
            f"{statistics.median(each['start'] for each in warm):.1f}",
            f"{runs[0]['compile']:.1f} / {statistics.median(each['compile'] for each in warm):.1f}",
            f"{max(each['memory'] for each in runs):,.0f}",
            " / ".join(f"{each['return']:.0f}" for each in runs if each["return"] is not None),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", type=os.path.abspath, help="a Python that has the peers")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--libraries", nargs="+", choices=OURS + PEERS)
    parser.add_argument("--repeats", type=int, default=3, help="each with another seed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    libraries = options.libraries or OURS + PEERS * bool(options.peer_python)
    if set(libraries) & set(PEERS) and not options.peer_python:
        parser.error("a peer needs --peer-python")

    titles = "Work", "Library", "Steps/s", "× SB3 (range)", "Start, s", "Compile, cold / cached", "MB", "Returns"
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.works:
            able = [each for each in libraries if (each, name) not in MISSING]
            pythons = {each: sys.executable if each in OURS else options.peer_python for each in able}
            repeats = [run(pythons, name, seed, options.device, Path(folder)) for seed in range(options.repeats)]
            print(*rows(WORKS[name], repeats), sep="\n", flush=True)


if __name__ == "__main__":
    main()
