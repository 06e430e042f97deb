from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import ALGORITHMS, ChunkPolicy, ConfigError, make_policy, rollout
from rl_lightning.data.collector import Collector
from rl_lightning.envs.making import EnvRecipe, start_envs
from rl_lightning.envs.spaces import Spaces
from tests.probes import Counter, Masked, Strict, in_turn
from tests.support import SMALL, quiet_trainer, small, small_data

ANY = spaces.Box(-np.inf, np.inf, (1,))
CHUNK = torch.zeros(1, 8, 1)


class Clock(Counter):
    """Observes the time, and takes any number."""

    def __init__(self, length=100):
        super().__init__(length)
        self.action_space = ANY


class Ahead(ChunkPolicy):
    """Action i of a chunk is the newest observation plus i / 10."""

    def __init__(self, frame_stack=1):
        super().__init__(replace(Spaces.of(ANY, ANY), frame_stack=frame_stack), n_action_steps=8)
        self.seen = []

    def predict(self, observation, memory, deterministic):
        frames = observation["observation"].flatten(1) % 100
        self.seen += frames.tolist()
        return frames[:, -1:, None] + torch.arange(8)[:, None] / 10, memory


def test_eleven_steps_take_two_predictions():
    trajectory = rollout(Clock(), policy := Ahead(), max_steps=11)
    assert policy.seen == [[0], [8]]
    assert (np.ravel(trajectory.observations) % 100).tolist() == list(range(11))
    assert np.ravel(trajectory.actions) == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 8, 8.1, 8.2])
    assert (trajectory.final_observation % 100, trajectory.terminated, trajectory.truncated) == (11, False, False)


class Stub:
    """An env of ten steps that inherits nothing."""

    observation_space, action_space = ANY, spaces.Box(-2, 2, (1,))

    def reset(self, seed=None):
        self.steps = 0
        return [0.0], {}

    def step(self, action):
        self.steps += 1
        return [0.0], 0.0, self.steps == 10, False, {}


@pytest.mark.parametrize("make", [Stub, partial(gym.make, "Pendulum-v1", max_episode_steps=10)])
def test_a_subclass_needs_only_predict(make):
    class Full(ChunkPolicy):
        def predict(self, observation, memory, deterministic):
            calls.append(None)
            return torch.ones(len(observation["observation"]), 8, 1), memory

    env, calls = make(), []
    trajectory = rollout(env, Full(Spaces.of(env.observation_space, env.action_space), n_action_steps=8))
    assert (len(calls), len(trajectory)) == (2, 10)
    assert np.ravel(trajectory.actions).tolist() == [2] * 10
    with pytest.raises(ConfigError, match=r"takes Spaces\.of"):
        Full(env.observation_space, 8)


@pytest.mark.parametrize(
    "result",
    [CHUNK, (CHUNK, None), (CHUNK.numpy(), {}), (CHUNK, {"undeclared": torch.ones(1)})],
    ids=["no memory", "none", "array", "undeclared"],
)
def test_a_prediction_of_the_wrong_form_is_named(result):
    policy = Ahead()
    policy.predict = lambda *_: result
    with pytest.raises(ConfigError, match="must return `chunk, memory`"):
        policy.act([0])


def test_an_ending_in_mid_chunk_stops_the_rollout_and_the_next_starts_afresh():
    env, policy = Clock(3), Ahead()
    for _ in range(2):
        trajectory = rollout(env, policy, max_steps=11)
        assert np.ravel(trajectory.actions) == pytest.approx([0, 0.1, 0.2])
        assert trajectory.terminated or trajectory.truncated


def test_only_the_env_that_ended_loses_its_queue_and_history():
    collector = Collector(start_envs(EnvRecipe(in_turn(Clock(3), Clock(100))), 2), lambda *_: 0)
    collector.attach(policy := Ahead(frame_stack=2))
    collector.reset()
    rows = collector.collect(9)
    first, second = (rows["action"][(rows["env"] == env) & rows["valid"], 0] for env in (0, 1))
    assert first == pytest.approx([0, 0.1, 0.2] * 3)
    assert second == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 8])
    # The history moved on in mid-chunk too.
    assert policy.seen == [[0, 0]] * 4 + [[7, 8]]


def test_a_control_loop_takes_whole_chunks():
    policy = Ahead(frame_stack=2)
    policy.act([1])
    assert np.ravel(policy.act_chunk([2])) == pytest.approx(2 + np.arange(8) / 10)
    policy.observe([9])
    policy.act_chunk([10])
    assert policy.act([11]) == 11
    policy.reset()
    policy.observe([20])
    policy.act_chunk([21])
    assert policy.seen == [[1, 1], [1, 2], [9, 10], [10, 11], [20, 21]]


def test_a_chunk_of_the_wrong_shape_is_named():
    policy = Ahead()
    policy.predict = lambda observation, memory, deterministic: (torch.zeros(1, 8), memory)
    with pytest.raises(ConfigError, match=r"must return \[1, 8, 1\], not \[1, 8\]"):
        policy.act([0])


@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_a_rollout_passes_masks_on(source):
    env = partial(Masked, source)
    assert len(rollout(env, make_policy("dqn", env), deterministic=False)) > 0


@pytest.mark.parametrize("name", ALGORITHMS)
def test_make_policy_builds_every_algorithm_fresh_and_from_a_checkpoint(name):
    _, arguments, env = SMALL[name]
    fresh = make_policy(name.upper(), env=env, device="cpu", hidden_sizes=[8], **arguments)
    assert len(rollout(env, fresh, 2)) > 0
    trainer = quiet_trainer()
    trainer.fit(model := small(name), small_data(name, total_steps=32))
    trainer.save_checkpoint("model.ckpt")
    loaded, trained = (
        rollout(env, each, 9, seed=0) for each in (make_policy(name, env, ckpt_path="model.ckpt"), model.policy)
    )
    assert loaded.rewards == pytest.approx(trained.rewards)


@pytest.mark.parametrize("name", ["sac", "tdmpc", "diffusion"])
def test_a_fresh_policy_is_scaled_by_the_bounds(name):
    actions = []
    for low, high in [(-1, 1), (1000, 3000)]:
        torch.manual_seed(0)
        env = partial(Strict, spaces.Box(low, high, (2,)), spaces.Box(low, high, (1,)))
        policy = make_policy(name, env, hidden_sizes=[8], **SMALL[name][1])
        actions.append((policy.act([low, (low + 3 * high) / 4]) - low) / (high - low))
    assert actions[0] == pytest.approx(actions[1], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "smolvla"}, "one of a2c, act, "),
        ({"name": "tdmpc", "env": "Pendulum-v1", "horizn": 2}, "Did you mean 'horizon'"),
        ({"name": "tdmpc"}, "Give env or ckpt_path"),
        ({"name": "tdmpc2", "env": "CartPole-v1"}, "continuous actions"),
        ({"name": "diffusion", "env": "CartPole-v1"}, "continuous actions"),
    ],
)
def test_make_policy_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_policy(**arguments)
