"""Record logs of Pendulum-v1 that cloning fails on: 200 episodes of uniform actions, and 50 of a good policy.

python scripts/record_mixed_logs.py runs/expert/best.ckpt mixed-v0
python scripts/run_preset.py iql/pendulum --label mixed -- --data.demonstrations mixed-v0
"""

import argparse

import numpy as np

from rl_lightning import EnvDataModule, Policy, collect, load_policy


class EveryFifthEpisode:
    def __init__(self, expert: Policy) -> None:
        self._expert, self._rng, self._episode = expert, np.random.default_rng(0), 0

    def reset(self) -> None:
        self._episode += 1

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        return self._rng.uniform(-2, 2, 1) if self._episode % 5 else self._expert.act(observation)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("expert", help="a checkpoint")
    parser.add_argument("output", help="a new folder")
    options = parser.parse_args()
    controller = EveryFifthEpisode(load_policy(options.expert))
    returns = np.sort(collect(EnvDataModule("Pendulum-v1"), controller, options.output, episodes=250))
    print(f"The best 50 episodes average {returns[-50:].mean():.0f}, and the others {returns[:-50].mean():.0f}.")
