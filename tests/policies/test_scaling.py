"""What is far from unit scale is standardised, and what is near it is left alone."""

from dataclasses import replace

import gymnasium as gym
import lightning as L
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from rl_lightning import DQN, PPO, SAC, ConfigError, Policy, Spaces, export_onnx, load_policy, make_trainer
from rl_lightning.policies.reward_scaling import RewardUnit
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from tests.support import batches_of, fit, quiet_trainer, same_weights, score, small, small_data

NOISE = np.random.default_rng(0).normal(size=(300, 3))


def box(*shape, dtype=np.float32):
    return spaces.Box(-np.inf, np.inf, shape, dtype) if dtype == np.float32 else spaces.Box(0, 9999, shape, dtype)


def normalizer(space, setting="auto"):
    return Policy(replace(Spaces.of(space, spaces.Discrete(2)), normalize_observations=setting)).normalizer


def show(normalizer, **columns):
    """What a network sees of these rows, after they have moved the statistics."""
    columns = {name.replace("__", "."): np.asarray(values, np.float32) for name, values in columns.items()}
    normalizer.update(columns | {"valid": np.ones(len(next(iter(columns.values()))), bool)})
    seen = normalizer({name: torch.from_numpy(values) for name, values in columns.items()})
    return [values.numpy() for values in seen.values()]


@pytest.mark.parametrize(("scale", "shift"), [(1e4, 1e5), (1e-3, 0), (1e-9, 0), (1e-3, 1), (3, 20), (1e15, 0)])
def test_a_far_value_is_standardised_and_its_neighbours_are_not(scale, shift):
    values = NOISE * [scale, 1, 5] + [shift, 0, 3]
    (seen,) = show(normalizer(box(3)), observation=values)
    assert seen[:, 0] == pytest.approx((NOISE[:, 0] - NOISE[:, 0].mean()) / NOISE[:, 0].std(), abs=1e-3)
    assert (seen[:, 1:] == values[:, 1:].astype(np.float32)).all()


def test_near_values_constants_and_one_wild_reading_are_left_alone():
    each, values = normalizer(box(3)), NOISE * [0.05, 0, 0] + [0, 0, 1]
    for rows in [values] * 10 + [[[900, 0, 1]]]:
        assert (show(each, observation=rows)[0] == np.float32(rows)).all()
    assert each.chosen == {}


def test_a_value_that_grows_later_is_caught():
    each = normalizer(box(3))
    show(each, observation=NOISE)
    (seen,) = show(each, observation=NOISE * [1, 1e5, 1])
    assert each.chosen["observation"].tolist() == [False, True, False]
    assert seen[:, 1].std() == pytest.approx(2**0.5, rel=0.01)


@pytest.mark.parametrize("axis", [1, 3])
def test_a_grid_is_scaled_by_channel(axis):
    grid = np.moveaxis(np.tile((NOISE[:, :2] * [1, 500] + [0, 2000])[:, None, None], (1, 5, 5, 1)), 3, axis)
    (seen,) = show(normalizer(box(*grid.shape[1:])), observation=grid)
    assert (seen.take(0, axis) == grid.take(0, axis).astype(np.float32)).all()
    assert (seen.take(1, axis).mean(), seen.take(1, axis).std()) == pytest.approx((0, 1), abs=1e-4)


def test_keys_are_exempted_or_forced():
    space = spaces.Dict(a=spaces.Dict(x=box(3), y=box(3)), b=box(3), c=box(3))
    each = normalizer(space, {"a": False, "a.y": True, "b": True})
    show(each, observation__a__x=1e4 * NOISE, observation__a__y=NOISE, observation__b=NOISE, observation__c=1e4 * NOISE)
    assert list(each.chosen) == ["observation.a.y", "observation.b", "observation.c"]
    with pytest.raises(ConfigError, match=r"Did you mean 'a\.x'"):
        replace(Spaces.of(space, spaces.Discrete(2)), normalize_observations={"a.xx": False}).check_normalization()


@pytest.mark.parametrize(
    ("rounds", "unit"),
    [
        ([[1] * 300], 1),
        ([[1e3] * 300], 1e3),
        ([[-1e-3] * 300], 1e-3),
        ([[0] * 300, [0, 5e6]], 5e6),
        ([[-100], [1] * 300], 1),
        ([[1] * 300, [1e4] * 100], pytest.approx(5e3)),
        ([[1e-3] * 300, [1] * 100], 1),
        ([[1e3] * 300, [1] * 3000], 1e3),
    ],
)
def test_the_unit_of_rewards(rounds, unit):
    rewards = RewardUnit()
    for each in rounds:
        rewards.update({"reward": np.float32(each), "valid": np.ones(len(each), bool)})
    assert rewards.unit == pytest.approx(unit) if isinstance(unit, float) else rewards.unit == unit


class Valve(gym.Env):
    """Pays for opening above the middle of the range."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def __init__(self, scale=1e4, shift=1e5, pay=1e3, continuous=False):
        self.scale, self.shift, self.pay = scale, shift, pay
        self.action_space = spaces.Box(0, 1, (1,)) if continuous else self.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(-1, 1)
        return np.float32([self.shift + self.scale * self.level]), {}

    def step(self, action):
        reward = self.pay * (1 - abs(float(np.ravel(action)[0]) - (self.level > 0)))
        return np.float32([self.shift]), reward, True, False, {}


@pytest.mark.parametrize("units", [{}, {"scale": 1e-4, "shift": 0, "pay": 1e-4}])
@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_it_learns_in_any_units(name, units):
    L.seed_everything(0, verbose=False)
    replay = {"lr": 1e-2, "hidden_sizes": [16], "batch_size": 32, "round_steps": 16}
    model = {
        "ppo": lambda: PPO(lr=1e-2, rollout_steps=32, batch_size=128, epochs=4, hidden_sizes=[16]),
        "dqn": lambda: DQN(**replay),
        "sac": lambda: SAC(**replay, replay_ratio=0.25, entropy_coef=0.02),
    }[name]()
    kwargs = units | {"continuous": name == "sac"}
    trainer = fit(model, Valve, 1024, env_kwargs=kwargs, num_envs=4, test_episodes=40)
    assert 0.8 < score(trainer) / units.get("pay", 1e3) <= 1


def test_false_keeps_everything_raw():
    raw = {"normalize_observations": False, "normalize_rewards": False}
    (batch,) = batches_of(PPO, Valve, 300, {"rollout_steps": 300}, **raw)
    assert (batch["observation"].min() > 8e4, batch["reward"].max()) == (True, 1e3)


def valve_run(folder, ckpt_path=None, max_steps=-1, **arguments):
    L.seed_everything(0, verbose=False)
    model = small("dqn", round_steps=20, replay_ratio=0.05)
    trainer = make_trainer(folder, logger=False, max_steps=max_steps)
    trainer.fit(model, small_data("dqn", env=Valve, total_steps=400, **arguments), ckpt_path=ckpt_path)
    return model


def test_the_decision_is_printed_saved_resumed_and_exported(capsys):
    straight = valve_run("straight")
    assert "scale: observation.\nRewards are far from unit scale. It learns from them divided by 1,000." in (
        capsys.readouterr().out
    )
    valve_run("stopped", max_steps=100)
    valve_run("stopped", "stopped/last.ckpt", max_steps=300)
    assert same_weights(valve_run("stopped", "stopped/last.ckpt"), straight)
    policy = load_policy("stopped/best.ckpt")
    assert (policy.reward_unit.unit, list(policy.normalizer.chosen)) == (1000, ["observation"])
    export_onnx(policy, "policy.onnx")
    levels = np.linspace(8e4, 1.2e5, 9, dtype=np.float32)[:, None]
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"observation": levels})
    assert actions.tolist() == [policy.act(level) for level in levels]


@pytest.mark.parametrize("setting", [False, True])
def test_auto_resumes_a_run_as_it_was_scaled(setting):
    explicit = {"normalize_observations": setting, "normalize_rewards": setting}
    valve_run("stopped", max_steps=100, **explicit)
    assert same_weights(valve_run("stopped", "stopped/last.ckpt"), valve_run("straight", **explicit))
    assert explicit.items() <= read_checkpoint("stopped/last.ckpt")[KEY]["config"]["data"].items()


def test_a_scaled_run_cannot_go_on_in_other_units_but_a_fine_tuned_one_follows_its_env():
    valve_run("a", max_steps=300)
    with pytest.raises(ConfigError, match="divided by 1000, so normalize_rewards must stay auto"):
        valve_run("a", "a/last.ckpt", normalize_rewards=False)
    for pay, unit in ((300, 1000), (1, 1)):
        (model := small("dqn", round_steps=20)).load_weights("a/last.ckpt")
        quiet_trainer().fit(model, small_data("dqn", env=Valve, env_kwargs={"pay": pay}, total_steps=40))
        assert model.policy.reward_unit.unit == unit


def test_fine_tuning_keeps_the_units_of_the_weights():
    valve_run("raw", normalize_observations=False, normalize_rewards=False)
    model = small("dqn")
    model.load_weights("raw/best.ckpt")
    quiet_trainer().fit(model, small_data("dqn", env=Valve, total_steps=300))
    assert (model.policy.reward_unit.unit, model.policy.normalizer.chosen) == (1, {})
