"""Measure the replay buffers against their targets, and exit with 1 if one is missed.

    python scripts/benchmark_buffers.py [--peer-python VENV/bin/python]

The peer is Stable-Baselines3, in an environment of its own. Times are process CPU time on one thread.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

OBSERVATION_SIZE, ACTION_SIZE = 17, 6  # as in HalfCheetah
BATCH_SIZE = 256
EPISODE_ROWS = 200
SMALL, LARGE = 100_000, 1_000_000
MAX_FRAMES_GB = 0.8

Call = Callable[[], Any]


def microseconds(calls: dict[str, Call], rounds: int = 15, repeats: int = 200) -> dict[str, float]:
    """The median cost of each call. They take turns, so that a change in load reaches all alike."""
    costs: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.process_time()
            for _ in range(repeats):
                call()
            costs[name].append((time.process_time() - start) / repeats * 1e6)
    return {name: statistics.median(values) for name, values in costs.items()}


def episode(observations: np.ndarray) -> dict[str, np.ndarray]:
    step = np.arange(len(observations))
    return {
        "observation": observations,
        "action": np.ones((len(step), ACTION_SIZE), np.float32),
        "reward": np.ones(len(step), np.float32),
        "first": step == 0,
        "terminated": step == step[-1] - 1,
        "truncated": np.zeros(len(step), bool),
        "valid": step < step[-1],
    }


def vector_episode() -> dict[str, np.ndarray]:
    return episode(np.random.default_rng(0).random((EPISODE_ROWS, OBSERVATION_SIZE), np.float32))


def filled(buffer: Any, rows: dict[str, np.ndarray]) -> Any:
    for _ in range(buffer.capacity // EPISODE_ROWS + 1):
        buffer.add(rows)
    return buffer


def frames_gb() -> float:
    """The growth of resident memory from filling a buffer with 100k stacked 4×84×84 frames."""
    import psutil

    from rl_lightning import ReplayBuffer, Window

    rows = episode(np.random.default_rng(0).integers(256, size=(EPISODE_ROWS, 84, 84), dtype=np.uint8))
    before = psutil.Process().memory_info().rss
    buffer = filled(ReplayBuffer(SMALL, window=Window(2, frame_stack=4)), rows)
    assert buffer.sample(32)["observation"].shape == (32, 2, 4, 84, 84)
    return (psutil.Process().memory_info().rss - before) / 1e9


def our_costs() -> dict[str, float]:
    from rl_lightning import PrioritizedReplayBuffer, ReplayBuffer, ReservoirReplayBuffer, Window

    def sampler(buffer: ReplayBuffer) -> Call:
        return lambda: {name: torch.from_numpy(rows) for name, rows in buffer.sample(BATCH_SIZE).items()}

    def adder(buffer: ReplayBuffer, envs: int) -> Call:
        step = {name: values[1 : 1 + envs] for name, values in rows.items()} | {"env": np.arange(envs)}
        return lambda: buffer.add(step)

    def updater(buffer: PrioritizedReplayBuffer) -> Call:
        priorities = np.random.default_rng(0).exponential(size=BATCH_SIZE)
        return lambda: buffer.update_priorities(buffer.sample(BATCH_SIZE)["index"], priorities)

    rows = vector_episode()
    calls = {}
    for kind in (ReplayBuffer, PrioritizedReplayBuffer):
        for capacity in (SMALL, LARGE):
            buffer = filled(kind(capacity, window=Window(2)), rows)
            calls[f"{kind.__name__} sample at {capacity:,}"] = sampler(buffer)
            if isinstance(buffer, PrioritizedReplayBuffer):
                calls[f"{kind.__name__} sample and update at {capacity:,}"] = updater(buffer)
    for kind in (ReplayBuffer, PrioritizedReplayBuffer, ReservoirReplayBuffer):
        for envs in (1, 8):
            calls[f"{kind.__name__} add of {envs}"] = adder(kind(SMALL, window=Window(2)), envs)
    return microseconds(calls)


def peer_costs() -> dict[str, float]:
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    def sampler(capacity: int) -> Call:
        buffer = ReplayBuffer(capacity, Box(0, 1, (OBSERVATION_SIZE,)), Box(0, 1, (ACTION_SIZE,)), "cpu")
        # Every page is written, as in a full buffer: untouched ones all map to one cached page of zeros.
        for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
            getattr(buffer, name)[:] = 1
        buffer.full = True
        return lambda: buffer.sample(BATCH_SIZE)

    return microseconds({f"SB3 sample at {capacity:,}": sampler(capacity) for capacity in (SMALL, LARGE)})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", help="a Python that has stable-baselines3")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.as_peer:
        print(json.dumps(peer_costs()))
        return 0

    targets = [("GB for 100,000 stacked frames", frames_gb(), MAX_FRAMES_GB)]
    costs = our_costs()
    for kind in ("ReplayBuffer", "PrioritizedReplayBuffer"):
        growth = costs[f"{kind} sample at {LARGE:,}"] / costs[f"{kind} sample at {SMALL:,}"]
        targets.append((f"{kind} sample, {LARGE:,} ÷ {SMALL:,}", growth, 2))
    if arguments.peer_python:
        costs |= json.loads(subprocess.check_output([arguments.peer_python, __file__, "--as-peer"]))
        for capacity in (SMALL, LARGE):
            ratio = costs[f"ReplayBuffer sample at {capacity:,}"] / costs[f"SB3 sample at {capacity:,}"]
            targets.append((f"ReplayBuffer ÷ SB3 at {capacity:,}", ratio, 1))

    for name, cost in costs.items():
        print(f"{name:<58}{cost:8.1f} µs")
    print()
    for name, value, limit in targets:
        print(f"{name:<58}{value:8.2f}    at most {limit:<4} {'met' if value <= limit else 'MISSED'}")
    return int(any(value > limit for _, value, limit in targets))


if __name__ == "__main__":
    sys.exit(main())
