"""What an algorithm is fed, row by row."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rl_lightning import A2C, DQN, ConfigError, EnvError, NonFiniteError
from rl_lightning.policies.normalizers import RunningMoments
from tests.probes import Constant, Counter, Drift, Faulty, Masked, in_turn
from tests.support import batches_of, fit, quiet_trainer, same_weights, score, small, small_data


def transitions(rollouts, env):
    """Each step as (observation, reward, next observation, first, terminated)."""
    found = []
    for rollout in rollouts:
        rows = {name: column[env].flatten().tolist() for name, column in rollout.items()}
        observation = rows["observation"]
        found += [
            (observation[t], rows["reward"][t], observation[t + 1], rows["first"][t], rows["terminated"][t])
            for t in np.flatnonzero(rows["valid"])
        ]
    return found


def vector(mode, makers):
    return lambda: SyncVectorEnv(makers, autoreset_mode=mode)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("rollout_steps", [1, 4])
def test_every_autoreset_mode_gives_the_same_transitions(mode, rollout_steps):
    env = vector(mode, [partial(Counter, 2), partial(Counter, 3)]) if mode else in_turn(Counter(2), Counter(3))
    rollouts = batches_of(A2C, env, 32, {"rollout_steps": rollout_steps}, num_envs=2, normalize_observations=False)
    for index, length in enumerate([2, 3]):
        found = transitions(rollouts, index)
        expected = [
            (100 * episode + t, t + 1, 100 * episode + t + 1, t == 0, t == length - 1)
            for episode in range(9)
            for t in range(length)
        ]
        assert len(found) == 16 or (mode is AutoresetMode.NEXT_STEP and len(found) > 10)
        assert found == expected[: len(found)]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_replay_never_joins_a_final_observation_to_the_next_episode(mode):
    env = vector(mode, [partial(Counter, 2), partial(Counter, 3)])
    batches = batches_of(DQN, env, 60, {"warmup_steps": 10}, normalize_observations=False)
    observations = torch.cat([batch["observation"] for batch in batches]).squeeze(-1)
    assert (observations[:, 1] - observations[:, 0]).unique().tolist() == [1]
    assert (observations[:, 0] % 100).unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_vector_envs_give_masks_and_whole_evaluation_episodes(mode, source):
    trainer = fit(small("ppo"), vector(mode, [partial(Masked, source)] * 2), 48, test_episodes=5)
    score(trainer)
    assert trainer.lightning_module.policy.spaces.masked
    assert [episode["length"] for episode in trainer.lightning_module.episodes] == [4] * 5


@pytest.mark.parametrize(
    "arguments",
    [
        {"env": "CartPole-v1", "native_vector": True, "num_envs": 4},
        {"env": lambda: AsyncVectorEnv([partial(Constant, 12)] * 2)},
    ],
)
def test_native_vector_envs_train_and_test(arguments):
    trainer = fit(small("a2c"), total_steps=200, test_episodes=6, **arguments)
    assert trainer.callback_metrics["train/return"] == trainer.callback_metrics["train/length"]
    assert score(trainer) > 8


def test_stacked_frames_reach_into_the_previous_rollout_but_not_the_previous_episode():
    rollouts = batches_of(
        A2C, partial(Counter, 4), 6, {"rollout_steps": 3}, frame_stack=3, normalize_observations=False
    )
    assert [rollout["observation"][0, :, :, 0].tolist() for rollout in rollouts] == [
        [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]],
        [[1, 2, 3], [2, 3, 4], [100, 100, 100], [100, 100, 101], [100, 101, 102]],
    ]


def test_running_moments_are_those_of_everything_seen():
    values, moments = np.random.default_rng(0).normal(1e6, 0.5, (1000, 3)), RunningMoments((3,))
    for part in np.array_split(values, [1, 1, 10, 500]):
        moments.update(part)
    np.testing.assert_allclose([moments.mean, moments.variance], [values.mean(0), values.var(0)], rtol=1e-6)


def test_observations_are_standardised_from_the_first_batch():
    rollouts = batches_of(
        A2C, partial(Drift, 1000), 400, {"rollout_steps": 25}, num_envs=8, normalize_observations=True
    )
    seen = rollouts[0]["observation"][rollouts[0]["valid"]]
    torch.testing.assert_close(
        torch.stack([seen.mean(0), seen.std(0)]), torch.tensor([[0.0, 0], [1, 1]]), atol=0.01, rtol=0
    )


def test_rewards_are_scaled_by_the_deviation_of_the_return_but_reported_raw():
    (rollout,) = batches_of(A2C, Counter, 6, {"rollout_steps": 6, "gamma": 0.5}, normalize_rewards=True)
    expected = np.array([1, 2, 3, 1, 2, 3]) / np.std([1, 2.5, 4.25])
    assert rollout["reward"][rollout["valid"]].tolist() == pytest.approx(expected)
    assert fit(A2C(), Counter, 10, normalize_rewards=True).callback_metrics["train/return"] == 6


def test_a_callback_reaches_the_training_envs_only():
    class Curriculum(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            data = trainer.datamodule
            data.set_attr("wind", 0.25)
            data.call("promote")
            self.levels, self.winds = data.call("level"), data.call("wind")
            with pytest.raises(ConfigError, match="Did you mean 'wind'"):
                data.set_attr("wnid", 1)

    callback, envs = Curriculum(), [Drift() for _ in range(3)]
    fit(A2C(), in_turn(*envs), 20, [callback], num_envs=2, val_every=10, val_episodes=1)
    assert (callback.levels, callback.winds, envs[2].wind) == ([5, 5], [0.25, 0.25], 0)


def test_envs_stages_and_neighbouring_seeds_share_no_episode_seed():
    seeds = []
    for seed in (0, 1):
        envs = [Counter() for _ in range(12)]
        score(fit(A2C(), in_turn(*envs), 120, num_envs=4, seed=seed, val_every=120, val_episodes=4, test_episodes=8))
        seeds += [each for env in envs for each in env.seeds]
    assert len(set(seeds)) == len(seeds) == 2 * (4 * 11 + 4 + 8)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_seed_repeats_a_run_whether_or_not_it_validates(name):
    def train(seed, **arguments):
        L.seed_everything(seed)
        model = small(name)
        quiet_trainer(num_sanity_val_steps=1).fit(model, small_data(name, normalize_observations=True, **arguments))
        return model

    assert same_weights(train(3), train(3, val_every=40, eval_deterministic=False))
    assert not same_weights(train(3), train(4))


@pytest.mark.parametrize(
    ("field", "value", "error", "message"),
    [
        ("observation", np.nan, NonFiniteError, r"Env 1: observation\[0\] is nan \(at step 14\)"),
        ("reward", -np.inf, NonFiniteError, r"Env 1: reward is -inf \(at step 14\)"),
        ("exception", None, EnvError, r"Env 1 raised OSError: the arm is unplugged \(at step 14\)"),
    ],
)
def test_a_faulty_env_is_named_with_the_step_and_every_env_is_closed(field, value, error, message):
    envs, closed = [Constant(), Faulty(field, 7, value)], []
    for env in envs:
        env.close = partial(closed.append, env)
    with pytest.raises(error, match=message):
        fit(A2C(), in_turn(*envs), 100, num_envs=2)
    assert closed == envs
