"""How long a robot waits for an action: one prediction of each preset's policy, for one observation.

python scripts/benchmark_latency.py [--device cuda] [PRESET ...]
"""

import argparse
import statistics
import time

import torch

from rl_lightning import TrainingCLI, make_policy

PRESETS = ["diffusion/pusht", "diffusion/simxarm", "tdmpc/pusht", "tdmpc/simxarm", "tdmpc2/pendulum"]
PREDICTIONS = 20


def measure(preset: str, device: str) -> str:
    cli = TrainingCLI(args=["--config", preset], run=False)
    data = cli.datamodule.arguments
    policy = make_policy(preset.partition("/")[0], data["env"], env_kwargs=data["env_kwargs"], **cli.model.arguments)
    policy.to(device)
    observation, times = policy.spaces.observation.space.sample(), []
    for _ in range(PREDICTIONS):
        start = time.perf_counter()
        policy.act_chunk(observation)
        times.append(time.perf_counter() - start)
    return f"| `{preset}` | {statistics.median(times) * 1e3:.1f} | {policy.n_action_steps} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Preset | Median ms a prediction | Actions from it |\n|---|---|---|")
    for preset in options.presets:
        print(measure(preset, options.device), flush=True)


if __name__ == "__main__":
    main()
