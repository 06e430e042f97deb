"""Time a DreamerV3 update beside SheepRL's, at the same sizes on CartPole, eagerly and on one thread.

    python scripts/benchmark_dreamer.py --peer-python VENV/bin/python [--size 1M]

SheepRL has the paper's earlier recipe: a dense GRU, and no critic's loss on the replayed steps.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from speed.turns import Contestant, end_turn, take_turns

BATCH_SIZE, SEQUENCE_LENGTH, WARMUP_STEPS = 16, 64, 128
UPDATES, COLD_UPDATES, TARGET = 12, 2, 1.5


def timed(update: Callable[..., Any]) -> Callable[..., None]:
    """Makes each call a turn of its own, and ends the process after the last."""
    calls = count(1)

    def call(*args: Any) -> None:
        end_turn()
        update(*args)
        end_turn()
        if next(calls) == COLD_UPDATES + UPDATES:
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
    parser.add_argument("--peer-python", type=os.path.abspath, help="a Python that has sheeprl")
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
    command, sizes = [os.path.abspath(__file__), "--device", options.device], json.dumps(SIZES[options.size]._asdict())
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as folder:
            runs = {
                name: Contestant([python, *command, "--run", name, sizes], Path(folder, name), 1, {})
                for name, python in pythons.items()
            }
            take_turns(*runs.values())
        for name, run in runs.items():
            seconds[name].append(statistics.fmean(run.turns[1::2][COLD_UPDATES:]))
    for name, values in seconds.items():
        print(f"{name:8} {statistics.median(values):.3f} s an update ({', '.join(f'{each:.3f}' for each in values)})")
    if options.peer_python:
        ratios = [theirs / own for own, theirs in zip(*seconds.values(), strict=True)]
        ratio = statistics.median(ratios)
        print(f"{ratio:.2f}× as fast ({', '.join(f'{each:.2f}' for each in ratios)}), target {TARGET}×")
        sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
