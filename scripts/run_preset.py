"""Train a preset on several seeds, test each best.ckpt, and print the row for docs/results.md.

    python scripts/run_preset.py ppo/cartpole
    python scripts/run_preset.py ppo/repeat-previous --seeds 0 1 2 --label no-gru -- --model.recurrent false

Arguments after `--` go to `fit`. Run it again after an interruption, and each seed goes on where it was.
"""

import argparse
import csv
import os
import resource
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import yaml


def run(log: Path, *arguments: object) -> None:
    command = [sys.executable, "-m", "rl_lightning", *map(str, arguments)]
    with log.open("a") as output:
        status = subprocess.run(command, stdout=output, stderr=output, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if status.returncode:
        sys.exit(f"{arguments[0]} failed with status {status.returncode}. See {log}.")


def train_and_test(preset: str, root: Path, overrides: list[str], metric: str, seed: int) -> tuple[float, float]:
    """The mean of `metric` over the test episodes, and the CPU seconds that training took."""
    folder, log = root / f"seed{seed}", root / f"seed{seed}.log"
    episodes, seconds = folder / "test_episodes.csv", root / f"seed{seed}.seconds"
    if not episodes.exists():
        config, last = folder / "config.yaml", folder / "last.ckpt"
        fresh = ["--config", preset, *overrides, "--seed_everything", seed, "--run_dir", folder]
        name = ["--name", f"{root.name}-seed{seed}"]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        try:
            run(log, "fit", *(["--config", config, "--ckpt_path", last] if last.exists() else fresh + name))
        finally:
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            with seconds.open("a") as file:
                print(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, file=file)
        run(log, "test", "--config", config, "--ckpt_path", folder / "best.ckpt")
    with episodes.open() as file:
        score = statistics.fmean(float(row[metric]) for row in csv.DictReader(file))
    return score, sum(map(float, seconds.read_text().split()))


def main() -> None:
    own, overrides = sys.argv[1:], []
    if "--" in own:
        own, overrides = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset", help="a preset's name, or a config file")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="seeds to run at once, with one thread each")
    parser.add_argument("--metric", default="return", help="a column of test_episodes.csv")
    parser.add_argument("--label", default="", help="keeps a variant's runs apart from the preset's own")
    parser.add_argument("--output", type=Path, default=Path("runs/presets"))
    options = parser.parse_args(own)
    if overrides and not options.label:
        parser.error("give a --label with overrides, so that their runs are not taken for the preset's")

    root = options.output / "-".join(filter(None, [*Path(options.preset).with_suffix("").parts[-2:], options.label]))
    root.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.jobs) as pool:
        work = partial(train_and_test, options.preset, root, overrides, options.metric)
        scores, seconds = zip(*pool.map(work, options.seeds), strict=True)

    steps = yaml.safe_load((root / f"seed{options.seeds[0]}" / "config.yaml").read_text())["data"]["total_steps"]
    digits = 2 if max(map(abs, scores)) < 10 else 1
    cells = [
        f"`{' '.join([options.preset, *overrides])}`",
        f"{int(steps):,}",
        f"**{statistics.median(scores):,.{digits}f}**",
        " / ".join(f"{score:,.{digits}f}" for score in scores),
        f"{statistics.median(seconds) / 60:.1f}",
    ]
    print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
