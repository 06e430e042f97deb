"""Evaluation and deployment meet the env as training did, and a resume does it no harm."""

import json
import time
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit

from rl_lightning import ConfigError, EnvError, NonFiniteError, load_policy, rollout
from rl_lightning.runtime import datamodule
from tests.probes import Constant, Ramp
from tests.support import fit, quiet_trainer, same_weights, score, small, small_data


def resumed(steps, before, after=None):
    trainer = quiet_trainer(max_steps=steps)
    trainer.fit(small("ppo"), small_data("ppo", **before))
    trainer.save_checkpoint("half.ckpt")
    quiet_trainer().fit(model := small("ppo"), small_data("ppo", **before | (after or {})), ckpt_path="half.ckpt")
    return model


@pytest.mark.parametrize("workers", [0, 2])
def test_normalising_wrappers_are_frozen_for_evaluation_and_saved_with_the_policy(workers):
    wrappers = [NormalizeObservation, NormalizeReward]
    trainer = fit(small("ppo"), Ramp, 480, wrappers=wrappers, num_envs=2, num_env_workers=workers, test_episodes=3)
    assert trainer.datamodule.recent_return == score(trainer) == 5
    trainer.save_checkpoint("policy.ckpt")
    policy = load_policy("policy.ckpt")
    played = rollout(NormalizeReward(NormalizeObservation(Ramp())), policy)
    times = np.arange(6)
    assert np.concatenate(played.observations) == pytest.approx(((times - times.mean()) / times.std())[:5], abs=0.02)
    assert sum(played.rewards) == 5
    (shipped,) = json.loads(policy.env_setup.metadata()["wrapper_statistics"])
    assert shipped["mean"] == pytest.approx([25], abs=0.3)
    with pytest.raises(ConfigError, match="trained under NormalizeObservation"):
        rollout(Ramp, policy)


def test_a_run_under_normalising_wrappers_resumes_exactly():
    data = {"env": "CartPole-v1", "wrappers": [NormalizeObservation, NormalizeReward]}
    L.seed_everything(0)
    quiet_trainer().fit(straight := small("ppo"), small_data("ppo", **data))
    L.seed_everything(0)
    assert same_weights(resumed(48, data), straight)


@pytest.mark.parametrize("env", [partial(Constant, 10), Constant(10)], ids=["made", "given"])
def test_a_rollout_repeats_actions_as_training_did(env):
    fit(small("ppo"), Constant, 16, action_repeat=4).save_checkpoint("policy.ckpt")
    assert rollout(env, load_policy("policy.ckpt")).rewards == [4, 4, 2]


def test_one_env_object_cannot_both_train_and_validate():
    env = Constant()
    with pytest.raises(ConfigError, match="same env object"):
        fit(small("ppo"), lambda: TimeLimit(env, 3), 32, val_every=16)


def test_evaluation_plays_to_the_envs_own_limit_and_marks_a_cut(monkeypatch):
    monkeypatch.setattr(datamodule, "_EVAL_MAX_STEPS", 20)
    settings = {"eval_max_steps": 20, "test_episodes": 1}
    assert score(fit(small("ppo"), lambda: TimeLimit(Constant(99), 30), 16, **settings)) == 30
    trainer = fit(small("ppo"), partial(Constant, 99), 16, **settings)
    with pytest.warns(UserWarning, match="was cut"):
        assert score(trainer) == 20
    assert trainer.lightning_module.episodes[0]["cut"] == 1


class Robot(Constant):
    """From step `slips_at` on it is not where it was, or is paid otherwise."""

    def __init__(self, slips_at=None, part=0):
        super().__init__(length=1000)
        self.slips_at, self.part, self.moves = slips_at, part, 0

    def step(self, action):
        self.moves += 1
        answer = list(super().step(action))
        if self.slips_at and self.time >= self.slips_at:
            answer[self.part] = answer[self.part] / 2
        return tuple(answer)


@pytest.mark.parametrize("part", [0, 1], ids=["observation", "reward"])
def test_a_replay_stops_at_the_first_answer_that_differs(part):
    robot = Robot(slips_at=3, part=part)
    with pytest.warns(UserWarning, match="other observations or rewards"):
        resumed(48, {"env": Robot, "num_envs": 1, "total_steps": 48}, {"env": lambda: robot})
    assert robot.moves == 3


def test_nothing_is_replayed_into_an_env_that_says_it_is_nondeterministic():
    robot = Robot()
    robot.spec = EnvSpec("Robot-v0", nondeterministic=True)
    with pytest.warns(UserWarning, match="nondeterministic"):
        resumed(48, {"env": Robot, "num_envs": 1, "total_steps": 48}, {"env": lambda: robot})
    assert robot.moves == 0


def test_a_reward_that_would_overflow_is_named():
    wrapper = partial(gym.wrappers.TransformReward, func=lambda _: -1e300)
    with pytest.raises(NonFiniteError, match=r"Env 0: reward is -1e\+300"):
        fit(small("dqn"), Constant, 32, wrappers=[wrapper])


def test_a_timeout_holds_without_workers():
    wrapper = partial(gym.wrappers.TransformReward, func=lambda _: time.sleep(60))
    with pytest.raises(EnvError, match=r"Env 0: it gave no answer for 0\.2 s"):
        fit(small("ppo"), Constant, 16, wrappers=[wrapper], env_timeout=0.2)
