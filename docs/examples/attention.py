"""PPO with an attention encoder over a table of objects, whose rows may come in any order."""

import gymnasium as gym
import numpy as np
from torch import Tensor, nn

from rl_lightning import PPO, EnvDataModule, make_trainer


class Attention(nn.Module):
    """A table [batch, objects, features] to [batch, width]. Taking `observation_space` keeps it a table."""

    def __init__(self, observation_space: gym.spaces.Box, width: int = 32, heads: int = 2) -> None:
        super().__init__()
        _, features = observation_space.shape
        self.embed = nn.Sequential(nn.Linear(features, width), nn.ReLU())
        self.attend = nn.MultiheadAttention(width, heads, batch_first=True)

    def forward(self, table: Tensor) -> Tensor:
        objects = self.embed(table)
        context, _ = self.attend(objects, objects, objects, need_weights=False)
        return (objects + context).amax(1)


class FindTheMarked(gym.Env):
    """Each row is an object: its position, and whether it is the marked one. Say on which side that one is."""

    observation_space = gym.spaces.Box(-1, 1, (6, 2))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.marked = self.np_random.integers(6)
        self.table = np.float32([self.np_random.uniform(-1, 1, 6), np.arange(6) == self.marked]).T
        return self.table, {}

    def step(self, action):
        return self.table, float(action == (self.table[self.marked, 0] > 0)), True, False, {}


def main(total_steps: int = 10_000) -> float:
    """Train, and return the share of test episodes that were answered rightly."""
    model = PPO(encoder=Attention, share_encoder=True, hidden_sizes=[32], lr=3e-3, rollout_steps=32, epochs=4)
    data = EnvDataModule(FindTheMarked, num_envs=8, total_steps=total_steps)
    trainer = make_trainer()
    trainer.fit(model, data)
    return trainer.test(model, data)[0]["test/return"]


if __name__ == "__main__":
    main()
