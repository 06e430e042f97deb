import gymnasium as gym
import pytest

import rl_lightning
from rl_lightning.algorithms import ALGORITHMS
from tests.support import SMALL


def test_the_python_example():
    observation, _ = gym.make("CartPole-v1").reset(seed=0)

    import lightning as L

    from rl_lightning import PPO, EnvDataModule, load_policy

    L.seed_everything(0)
    model = PPO(lr=3e-4)
    data = EnvDataModule("CartPole-v1", num_envs=8, total_steps=100_000)
    trainer = L.Trainer()
    trainer.fit(model, data)
    results = trainer.test(model, data)
    trainer.save_checkpoint("ppo.ckpt")

    policy = load_policy("ppo.ckpt")
    policy.reset()
    action = policy.act(observation)

    assert action in gym.spaces.Discrete(2)
    assert list(results[0]) == ["test/return", "test/length"]
    assert results[0]["test/return"] > 300


@pytest.mark.parametrize("name", rl_lightning.__all__)
def test_every_public_name_is_what_it_says(name):
    assert getattr(rl_lightning, name).__name__ == name


def test_the_shared_tests_cover_every_algorithm():
    assert SMALL.keys() == ALGORITHMS.keys()
