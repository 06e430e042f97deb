"""Time the loading of logs of two sizes, ten times apart, in each format. It needs Linux.

    python scripts/benchmark_loading.py [--steps 2e6] [--formats npz csv]

Loading is all that precedes a fit's first update: opening the file, finding the spaces, hashing and splitting the
episodes, and making the tables of all three stages. Each figure is from a process of its own.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from rl_lightning import EnvDataModule, Policy, Replay, Window

# Episodes of a robot are never as short as a clinic's.
LENGTHS = {"npz": (10, 1000), "hdf5": (10, 1000), "csv": (10, 1000), "parquet": (10, 1000), "robomimic": (400,)}


def write(path: Path, steps: int, length: int) -> None:
    """Eight observed values and one of 25 actions."""
    rng, time_step = np.random.default_rng(0), np.arange(steps) % length
    seen = rng.standard_normal((steps, 8), np.float32)
    rest = {"actions": rng.integers(0, 25, steps), "rewards": rng.random(steps, np.float32)}
    flags = {"terminals": time_step == length - 1, "timeouts": np.zeros(steps, bool)}
    if path.suffix == ".npz":
        np.savez(path, observations=seen, **rest, **flags)
    elif path.suffix == ".hdf5":
        with h5py.File(path, "w") as file:
            file.update({"observations": seen} | rest | flags)
    elif path.suffix == ".robomimic":
        with h5py.File(path, "w") as file:
            for start in range(0, steps, length):
                for name, values in ({"obs/object": seen} | rest).items():
                    file[f"data/demo_{start // length}/{name}"] = values[start : start + length]
    else:
        columns = {"episode": np.arange(steps) // length, "step": time_step}
        table = pa.table(columns | {f"obs_{index}": seen[:, index] for index in range(8)} | rest | flags)
        (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(table, path)


def load(path: Path) -> tuple[float, float]:
    """Seconds of CPU, and the most megabytes that it added."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    data = EnvDataModule(demonstrations=path)
    data.observe_as(None)
    policy, replay = Policy(data.spaces), Replay(Window(2, "stop"), 256, 1, 1.0, 0, list)
    tables = [data.demonstrations.table(stage, policy, replay, clip=False) for stage in ("train", "val", "test")]
    assert all(tables)
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=float, default=2e6)
    parser.add_argument("--formats", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    arguments = parser.parse_args()
    sizes = int(arguments.steps) // 10, int(arguments.steps)
    print(f"| Format | Steps in an episode | {sizes[0]:,} steps | {sizes[1]:,} steps |\n|---|---|---|---|")
    for name in arguments.formats:
        for length in LENGTHS[name]:
            costs = []
            for steps in sizes:
                with tempfile.TemporaryDirectory() as folder:
                    apart(write, path := Path(folder, f"log.{name}"), steps, length)
                    costs.append("{:.2f} s, {:,.0f} MB".format(*apart(load, path)))
            print(f"| {name} | {length:,} | {' | '.join(costs)} |", flush=True)


if __name__ == "__main__":
    main()
