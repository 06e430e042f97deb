"""EnvPool itself."""

from contextlib import closing

import envpool
import lightning as L
import numpy as np
import pytest
import torch

from rl_lightning import PPO, ConfigError, EnvDataModule, make_trainer
from rl_lightning.envs.making import EnvRecipe, start_envs
from rl_lightning.runtime.checkpoint import read_checkpoint
from tests.support import batches_of, fit, quiet_trainer, same_weights, small

RAW = {"normalize_observations": False, "normalize_rewards": False}


def starts(env, seed):
    with closing(start_envs(EnvRecipe(env), 4)) as envs:
        return {tuple(row) for row in envs.reset([seed])["observation"].tolist()}


@pytest.mark.parametrize(
    "env", ["envpool/CartPole-v1", lambda num_envs: envpool.make_gymnasium("CartPole-v1", num_envs=num_envs)]
)
def test_a_seed_repeats_and_its_neighbour_shares_no_stream(env):
    assert starts(env, 0) == starts(env, 0)
    assert len(starts(env, 0) | starts(env, 1)) == 8


def test_its_rows_follow_gymnasiums_physics_through_every_ending():
    import gymnasium as gym

    arguments = {"rollout_steps": 60}
    (rows,) = batches_of(
        PPO, "envpool/CartPole-v1", 240, arguments, num_envs=4, env_kwargs={"max_episode_steps": 15}, **RAW
    )
    assert rows["valid"].sum(1).tolist() == [60] * 4
    assert rows["terminated"].any()
    assert rows["truncated"].any()
    physics = gym.make("CartPole-v1").unwrapped
    for env, time in rows["valid"].nonzero().tolist():
        physics.reset()
        physics.state = rows["observation"][env, time].double().numpy()
        seen, *_ = physics.step(int(rows["action"][env, time]))
        assert seen == pytest.approx(rows["observation"][env, time + 1].numpy(), abs=1e-5)
    assert rows["observation"][rows["first"]].abs().max() <= 0.05


def test_validations_repeat_and_test_plays_other_episodes():
    model = small("ppo")
    data = EnvDataModule("envpool/Pendulum-v1", num_envs=4, total_steps=32, val_episodes=4, test_episodes=4)
    (trainer := quiet_trainer()).fit(model, data)
    returns = []
    for stage in (trainer.validate, trainer.validate, trainer.test):
        stage(model, data, verbose=False)
        returns.append({episode["return"] for episode in model.episodes})
    assert returns[0] == returns[1]
    assert len(returns[0] | returns[2]) == 8


@pytest.mark.filterwarnings("error:The envs cannot")
def test_a_resume_is_exact_with_random_first_lengths():
    for folder, stops in (("whole", [-1]), ("parts", [64, -1])):
        for stop in stops:
            L.seed_everything(0, verbose=False)
            data = EnvDataModule(
                "envpool/Pendulum-v1", num_envs=4, total_steps=192, val_every=0, env_kwargs={"max_episode_steps": 30}
            )
            trainer = make_trainer(folder, max_steps=stop, logger=False, enable_progress_bar=False)
            last = "parts/last.ckpt" if (folder, stop) == ("parts", -1) else None
            trainer.fit(small("ppo", random_first_lengths=True), data, ckpt_path=last)
    assert same_weights(*(read_checkpoint(f"{folder}/last.ckpt")["state_dict"] for folder in ("whole", "parts")))


def test_random_first_lengths_spread_the_time_outs():
    arguments = {"rollout_steps": 32, "random_first_lengths": True}
    (rows,) = batches_of(PPO, "envpool/Pendulum-v1", 2048, arguments, num_envs=64, env_kwargs={"max_episode_steps": 16})
    truncated = rows["truncated"][rows["valid"]].view(64, 32)
    assert len(set(truncated.int().argmax(1).tolist())) >= 14
    assert torch.equal(truncated[:, :16], truncated[:, 16:])


def test_reward_terms_become_curves():
    model, rollouts = PPO(rollout_steps=8), []
    model.learn = rollouts.extend
    metrics = fit(model, "envpool/HalfCheetah-v5", 16, num_envs=2, **RAW).callback_metrics
    terms = [value.item() for name, value in metrics.items() if name.startswith("env/reward_")]
    assert len(terms) == 2
    assert sum(terms) == pytest.approx(np.mean(rollouts[0]["reward"][:, :8].numpy()), abs=1e-5)


@pytest.mark.parametrize(
    ("env", "data", "message"),
    [
        ("envpool/Cartpole-v1", {}, "EnvPool has no env 'Cartpole-v1'.*CartPole-v1"),
        ("envpool/CartPole-v1", {"env_kwargs": {"seed": 1}}, "cannot set EnvPool's seed"),
        ("envpool/CartPole-v1", {"env_kwargs": {"gravity": 1}}, "Cannot make the env .*gravity"),
        (lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2), {}, "no batch_size"),
        (lambda: envpool.make_dm("CartPole-v1", num_envs=4), {}, "must come from make_gymnasium"),
    ],
)
def test_mistakes_are_named(env, data, message):
    with pytest.raises(ConfigError, match=message):
        fit(small("ppo"), env, 16, **data)
