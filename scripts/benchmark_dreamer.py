"""Time a DreamerV3 update beside SheepRL's, at the same sizes on CartPole, eagerly and on one thread.

    python scripts/benchmark_dreamer.py --peer-python VENV/bin/python [--size 1M]

SheepRL has the paper's earlier recipe: a dense GRU, and no critic's loss on the replayed steps.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

BATCH_SIZE, SEQUENCE_LENGTH, WARMUP_STEPS = 16, 64, 128
UPDATES, TARGET = 5, 1.5


def timed(update: Callable[..., Any]) -> Callable[..., None]:
    """Prints the median of all calls but the first, and ends the process."""
    seconds = []

    def call(*args: Any) -> None:
        start = time.perf_counter()
        update(*args)
        seconds.append(time.perf_counter() - start)
        if len(seconds) > UPDATES:
            print(f"\n{statistics.median(seconds[1:])}", flush=True)
            os._exit(0)

    return call


def ours(sizes: dict[str, Any], device: str) -> None:
    import rl_lightning as rl

    class Timed(rl.DreamerV3):
        def learn(self, round: Any) -> None:
            if round.start >= WARMUP_STEPS:
                learn(self, round)

    def learn_and_wait(model: rl.DreamerV3, round: Any) -> None:
        rl.DreamerV3.learn(model, round)
        model.return_spread.item()

    learn = timed(learn_and_wait)
    lengths = {"batch_size": BATCH_SIZE, "sequence_length": SEQUENCE_LENGTH, "warmup_steps": WARMUP_STEPS}
    model, data = Timed(**sizes, **lengths, replay_ratio=1), rl.EnvDataModule("CartPole-v1", val_every=0)
    rl.make_trainer(accelerator=device, logger=False).fit(model, data)


def sheeprl(sizes: dict[str, Any], device: str) -> None:
    from sheeprl.algos.dreamer_v3 import dreamer_v3
    from sheeprl.cli import run

    dreamer_v3.train = timed(dreamer_v3.train)
    width = sizes["hidden_sizes"][0]
    world = {"stochastic_size": sizes["num_latents"], "discrete_size": sizes["num_classes"]}
    world |= {"recurrent_model.recurrent_state_size": sizes["recurrent_size"]}
    world |= {f"{part}_model.hidden_size": width for part in ("transition", "representation")}
    world |= {f"{part}_model.mlp_layers": 1 for part in ("reward", "discount")}
    algo = {"dense_units": width, "mlp_layers": len(sizes["hidden_sizes"]), "learning_starts": WARMUP_STEPS}
    algo |= {"per_rank_batch_size": BATCH_SIZE, "per_rank_sequence_length": SEQUENCE_LENGTH}
    algo |= {"cnn_keys.encoder": "[]", "cnn_keys.decoder": "[]", "mlp_keys.encoder": "[state]"}
    algo |= {f"world_model.{key}": value for key, value in world.items()}
    sys.argv[1:] = [
        *("exp=dreamer_v3", "env=gym", "env.num_envs=1", "env.sync_env=true", "env.capture_video=false"),
        *("buffer.size=1000", "metric.log_level=0", f"fabric.accelerator={device}", "fabric.precision=32-true"),
        *(f"algo.{key}={value}" for key, value in algo.items()),
    ]
    run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", help="a Python that has sheeprl")
    parser.add_argument("--size", default="1M")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        {"ours": ours, "sheeprl": sheeprl}[options.run[0]](json.loads(options.run[1]), options.device)
        return

    from rl_lightning.algorithms.dreamerv3 import SIZES

    pythons = {"ours": sys.executable} | ({"sheeprl": options.peer_python} if options.peer_python else {})
    seconds: dict[str, list[float]] = {name: [] for name in pythons}
    for name, python in [*pythons.items()] * options.repeats:
        arguments = "--device", options.device, "--run", name, json.dumps(SIZES[options.size]._asdict())
        with tempfile.TemporaryDirectory() as folder:
            settings: dict[str, Any] = {"cwd": folder, "env": os.environ | {"OMP_NUM_THREADS": "1"}, "text": True}
            result = subprocess.run([python, os.path.abspath(__file__), *arguments], capture_output=True, **settings)
        if result.returncode:
            sys.exit(f"{name} failed:\n{result.stderr[-2000:]}")
        seconds[name].append(float(result.stdout.split()[-1]))
    for name, values in seconds.items():
        print(f"{name:8} {statistics.median(values):.3f} s an update ({', '.join(f'{each:.3f}' for each in values)})")
    if options.peer_python:
        ratio = statistics.median(seconds["sheeprl"]) / statistics.median(seconds["ours"])
        print(f"{ratio:.2f}× as fast, target {TARGET}×")
        sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
