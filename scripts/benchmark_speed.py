"""Run the same works in rl-lightning, Stable-Baselines3, SBX, rejax and TorchRL, in turn, and print ratios.

    python -m venv peers
    peers/bin/pip install sb3-contrib sbx-rl torchrl distrax matplotlib pyyaml seaborn 'gymnasium[mujoco,atari,other]'
    peers/bin/pip install --no-deps rejax gymnax==0.0.9
    python scripts/benchmark_speed.py --peer-python peers/bin/python [--device cuda] [--works ppo dqn]

With `--libraries ours sb3 sbx rejax --repeats 2`, all the works take 20 to 30 minutes, over half of it to start.
These runs are short, so `ours` does not compile. `ours-compiled` is what a long run gets.
It needs Linux and an idle machine. `speed/works.py` says what is run, and `speed/turns.py` how it is timed.
rejax steps its own envs, and `speed/with_rejax.py` says how else its work differs.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from speed.tables import DEFAULTS, NAMES, Figures, closing_lines, header, rows
from speed.turns import Contestant, take_turns
from speed.works import WORKS, Work

OURS = ["ours", "ours-compiled", "ours-eager"]
PEERS = ["sb3", "sbx", "rejax", "torchrl"]
MISSING = {
    "sbx": {"a2c"},
    # It has no A2C, TQC, MuJoCo or Atari, and its DQN updates at every step. No script is written for its TD3.
    "rejax": {"a2c", "dqn", "td3", "tqc", "halfcheetah", "pong"},
    # No script is written for these.
    "torchrl": {"ppo-vector", "td3", "tqc"},
}
SCRIPTS = str(Path(__file__).resolve().parent)


def run(pythons: dict[str, str], name: str, seed: int, device: str, root: Path) -> dict[str, Figures]:
    """One process for each library. A library's runs share their MLflow database and compilers' caches."""
    work, runs = WORKS[name], {}
    returns = f"returns-{name}-{seed}.txt"
    inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    for library, python in pythons.items():
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(root / library / "inductor"), "JAX_PLATFORMS": device}
        variables["JAX_COMPILATION_CACHE_DIR"] = str(root / library / "jax")
        variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        variables["PYTHONPATH"] = os.pathsep.join([SCRIPTS, *inherited])
        command = [python, "-m", "speed.runners", library, name, str(seed), device, returns]
        runs[library] = Contestant(command, root / library, work.cores, variables, len(work.marks))
    take_turns(*runs.values())
    return {library: figures(work, each, root / library / returns) for library, each in runs.items()}


def figures(work: Work, run: Contestant, returns: Path) -> Figures:
    if len(run.turns) != len(work.marks):
        sys.exit(f"{returns.parent.name} took {len(run.turns)} of the {len(work.marks)} turns of {work.title}")
    start, warm_up, *timed = run.turns
    round_seconds = sum(timed) / (work.marks[-1] - work.warm_rounds)
    by_env = [float(line) for line in returns.read_text().splitlines()]
    return Figures(
        speed=work.steps_per_round / round_seconds,
        start=start,
        compile=max(0, warm_up - work.warm_rounds * round_seconds),
        megabytes=run.megabytes,
        recent_return=statistics.fmean(by_env) if by_env else None,
    )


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
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    print(header())
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.works:
            able = [each for each in libraries if name not in MISSING.get(each, ())]
            pythons = {each: sys.executable if each in OURS else options.peer_python for each in able}
            results[name] = [run(pythons, name, seed, options.device, Path(folder)) for seed in range(options.repeats)]
            for line in rows(WORKS[name], results[name]):
                print(line, flush=True)
    for library in DEFAULTS:
        if lines := closing_lines(results, library):
            print(f"\n{NAMES.get(library, library)}:", *lines, sep="\n")


if __name__ == "__main__":
    main()
