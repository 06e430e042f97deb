"""How long a robot waits for an action: for one prediction of each preset's policy, and in a loop at 30 Hz.

    python scripts/benchmark_latency.py [--device cuda] [--seconds 60] [PRESET ...]

The loop runs the first preset's policy in the background, and times each `act` after the first.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from rl_lightning import ChunkPolicy, TrainingCLI, make_policy

PRESETS = ["diffusion/pusht", "diffusion/pusht-flow", "diffusion/simxarm", "act/pusht", "act/simxarm"]
PRESETS += ["tdmpc/pusht", "tdmpc/simxarm", "tdmpc2/pendulum"]
PREDICTIONS = 50
HERTZ = 30
LIMIT_MS = 5


def policy_of(preset: str, device: str, **overrides: Any) -> Any:
    cli = TrainingCLI(args=["--config", preset], run=False)
    data, arguments = cli.datamodule.arguments, cli.model.arguments | overrides
    return make_policy(preset.partition("/")[0], data["env"], device, env_kwargs=data["env_kwargs"], **arguments)


def milliseconds(act: Callable[[Any], Any], observation: Any, clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    act(observation)
    return (clock() - start) * 1e3


def prediction_time(policy: ChunkPolicy) -> float:
    observation = policy.spaces.observation.space.sample()
    # CPU time leaves out the turns that other processes take.
    clock = time.thread_time if policy.like.is_cpu else time.perf_counter
    return statistics.median(milliseconds(policy.act_chunk, observation, clock) for _ in range(PREDICTIONS))


def loop_times(policy: ChunkPolicy, seconds: float) -> list[float]:
    observation, times = policy.spaces.observation.space.sample(), []
    with policy.in_background():
        policy.act(observation)
        start = time.perf_counter()
        for step in range(1, round(seconds * HERTZ) + 1):
            time.sleep(max(0, start + step / HERTZ - time.perf_counter()))
            times.append(milliseconds(policy.act, observation))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=60, help="of the loop; 0 leaves it out")
    parser.add_argument("--sampling_steps", type=int, nargs="+", default=[], help="to time, for diffusion presets")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Preset | Median ms a prediction | Actions from it |\n|---|---|---|")
    for preset in options.presets:
        for overrides in [{"sampling_steps": steps} for steps in options.sampling_steps] or [{}]:
            policy = policy_of(preset, options.device, **overrides)
            name = " ".join([preset, *(f"--model.{key} {value}" for key, value in overrides.items())])
            print(f"| `{name}` | {prediction_time(policy):.1f} | {policy.n_action_steps} |", flush=True)
    if options.seconds:
        times = loop_times(policy_of(options.presets[0], options.device), options.seconds)
        print(
            f"\n`{options.presets[0]}` in the background at {HERTZ} Hz: act takes {statistics.median(times):.2f} ms at "
            f"the median and {max(times):.2f} at most. {sum(each > LIMIT_MS for each in times)} of {len(times):,} "
            f"calls took over {LIMIT_MS} ms."
        )


if __name__ == "__main__":
    main()
