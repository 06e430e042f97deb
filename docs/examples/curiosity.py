"""PPO with a bonus for what is new: random network distillation (Burda et al., 2018, arXiv:1810.12894).

A predictor learns to copy a fixed random network on the states that the agent visits. Its error is large where the
agent has seldom been, and is paid as a reward. Both networks are part of the model, so the run resumes exactly.
"""

import gymnasium as gym
import lightning as L
import torch
from torch import nn

from rl_lightning import PPO, EnvDataModule, ObservationEncoder, make_trainer


class CuriousPPO(PPO):
    def __init__(self, curiosity: float = 10.0, **kwargs):
        super().__init__(**kwargs)
        self.curiosity = curiosity

    def build(self, spaces):
        super().build(spaces)
        self.predictor, self.fixed = (self.make_features(spaces) for _ in range(2))
        self.fixed.requires_grad_(False)

    def make_features(self, spaces):
        encoder = ObservationEncoder(spaces, hidden_sizes=[64])
        return nn.Sequential(encoder, nn.Linear(encoder.size, 32))

    def novelty(self, batch):
        """The predictor's error [batch, time]."""
        return (self.predictor(batch) - self.fixed(batch)).square().mean(-1)

    @torch.no_grad()
    def transform_batch(self, rollout):
        # An action earns the novelty of the state that it led to, which is in the next row.
        bonus = self.novelty(rollout).roll(-1, 1)
        return rollout | {"reward": rollout["reward"] + self.curiosity * bonus * rollout["valid"]}

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        error = self.novelty(batch).mean()
        return loss + error, metrics | {"loss/novelty": error}


def far_goal(size: int = 20):
    """An open field that pays only in its far corner, with little time to spare."""
    rows = ["S".ljust(size, "F"), *["F" * size] * (size - 2), "G".rjust(size, "F")]
    return gym.make("FrozenLake-v1", desc=rows, is_slippery=False, max_episode_steps=3 * size)


def main(algorithm=CuriousPPO, seed=0, total_steps=60_000):
    L.seed_everything(seed)
    model = algorithm(lr=2e-3, gamma=0.95, rollout_steps=64, batch_size=256, epochs=4, entropy_coef=0.01)
    data = EnvDataModule(far_goal, num_envs=16, total_steps=total_steps, val_episodes=1, test_episodes=1)
    trainer = make_trainer()
    trainer.fit(model, data)
    return trainer.test(model, data, ckpt_path="best")[0]["test/return"]


if __name__ == "__main__":
    main()
