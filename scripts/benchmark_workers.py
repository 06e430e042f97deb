"""Measure collection with env workers on a CPU-heavy env, and exit with 1 if a target is missed.

    python scripts/benchmark_workers.py [--peer-python VENV/bin/python] [--uneven]

The peer is Stable-Baselines3's SubprocVecEnv, in an environment of its own. Both libraries collect rollouts
with PPO's default network on one thread. Times are wall-clock, so it needs two idle cores.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

NUM_ENVS, NUM_WORKERS = 8, 2
ROLLOUT_STEPS = 32
ROUNDS = 15
EPISODE_STEPS = 200
MIN_SPEED_UP = 1.7

Collect = Callable[[], Any]


class Work(NamedTuple):
    """The loop turns of a step. If `is_uneven`, that is the mean of an exponential distribution."""

    turns: int
    is_uneven: bool


class HeavyEnv(gym.Env):
    """A step is some arithmetic. Spinning on a clock would get cheaper when cores are shared."""

    observation_space = gym.spaces.Box(-1, 1, (17,))
    action_space = gym.spaces.Box(-1, 1, (6,))

    def __init__(self, turns: int, is_uneven: bool) -> None:
        self.turns, self.is_uneven = turns, is_uneven

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(17, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        state = 0.3
        for _ in range(round(self.turns * self.np_random.exponential()) if self.is_uneven else self.turns):
            state = 3.9 * state * (1.0 - state)
        self.steps += 1
        return np.full(17, state, np.float32), state, False, self.steps == EPISODE_STEPS, {"state": state}


def ours(stack: ExitStack, work: Work, num_workers: int) -> Collect:
    import torch

    from rl_lightning.data.training_collector import TrainingCollector
    from rl_lightning.envs.making import EnvRecipe, start_envs
    from rl_lightning.envs.workers import WorkerPool
    from rl_lightning.networks.actor_critic import ActorCritic
    from rl_lightning.policies.model_free import ActorCriticPolicy

    torch.set_num_threads(1)
    recipe = EnvRecipe(HeavyEnv, work._asdict())
    start = partial(WorkerPool, num_workers=num_workers) if num_workers else start_envs
    envs = stack.enter_context(closing(start(recipe, NUM_ENVS)))
    collector = TrainingCollector(envs, lambda env, episode: episode * NUM_ENVS + env, replay=True)
    network = ActorCritic(envs.spaces, share_encoder=False, hidden_sizes=(64, 64), head_sizes=(), activation="tanh")
    collector.attach(ActorCriticPolicy(envs.spaces, network))
    collector.reset()
    return partial(collector.collect, ROLLOUT_STEPS)


def _step_alone(work: Work) -> None:
    env = HeavyEnv(*work)
    env.reset()
    for _ in range(NUM_ENVS * ROLLOUT_STEPS // NUM_WORKERS):
        env.step(np.zeros(6))


def ceiling(stack: ExitStack, work: Work) -> Collect:
    """The same steps in bare processes, with no policy and no waiting: virtual cores often share a real one."""
    pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(NUM_WORKERS))
    return partial(pool.map, _step_alone, [work] * NUM_WORKERS, 1)


def peer(stack: ExitStack, work: Work, python: str) -> Collect:
    command = [python, __file__, "--as-peer", "--work", str(work.turns), *["--uneven"] * work.is_uneven]
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0))

    def collect() -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        process.stdin.write(b"\n")
        if not process.stdout.readline():
            sys.exit(f"The peer stopped. Is stable-baselines3 installed for {python}?")

    return collect


def serve_as_peer(work: Work) -> None:
    """Collect a rollout for each line of input."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv

    torch.set_num_threads(1)
    # Forking only shortens the start, which is not measured: otherwise each env's process imports torch.
    with closing(SubprocVecEnv([partial(HeavyEnv, *work)] * NUM_ENVS, start_method="fork")) as envs:
        model = PPO("MlpPolicy", envs, n_steps=ROLLOUT_STEPS, device="cpu")
        _, callback = model._setup_learn(total_timesteps=1)
        for _ in sys.stdin:
            model.collect_rollouts(envs, callback, model.rollout_buffer, ROLLOUT_STEPS)
            print(flush=True)


def steps_per_second(collectors: dict[str, Collect]) -> dict[str, float]:
    """Median rates. The collectors take turns, so that a change in load reaches all alike."""
    for collect in collectors.values():
        collect()
    rates: dict[str, list[float]] = {name: [] for name in collectors}
    for _ in range(ROUNDS):
        for name, collect in collectors.items():
            start = time.perf_counter()
            collect()
            rates[name].append(NUM_ENVS * ROLLOUT_STEPS / (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in rates.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", help="a Python that has stable-baselines3")
    parser.add_argument("--work", type=int, default=20_000, help="loop turns in one env step")
    parser.add_argument("--uneven", action="store_true", help="vary each step's cost, with --work as the mean")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    work = Work(args.work, args.uneven)
    if args.as_peer:
        serve_as_peer(work)
        return 0

    workers = f"{NUM_WORKERS} workers"
    with ExitStack() as stack:
        collectors = {"SubprocVecEnv": peer(stack, work, args.peer_python)} if args.peer_python else {}
        collectors |= {"no workers": ours(stack, work, 0), workers: ours(stack, work, NUM_WORKERS)}
        rates = steps_per_second(collectors | {"bare processes": ceiling(stack, work)})

    print(f"{NUM_ENVS} envs, {args.work:,} loop turns a step{' on average' * args.uneven}")
    for name, rate in rates.items():
        print(f"{name:<15}{rate:>9,.0f} steps/s{1e3 / rate:>8.2f} ms a step")
    print(f"The machine's ceiling: {rates['bare processes'] / rates['no workers']:.2f}×")
    missed = False
    for name, target in (("no workers", MIN_SPEED_UP), ("SubprocVecEnv", 1.0)):
        if name in rates:
            ratio = rates[workers] / rates[name]
            missed |= ratio < target
            print(f"{workers} against {name}: {ratio:.2f}×, target {target}×: {'MISSED' if ratio < target else 'met'}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
