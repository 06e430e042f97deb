"""Controllers and random actions, played, recorded and reported beside trained policies."""

import csv
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from lightning import seed_everything

from rl_lightning import Baseline, ConfigError, EnvDataModule, collect, make_trainer, rollout
from rl_lightning.cli import main
from rl_lightning.policies.baselines import name_of_policy
from tests.support import SMALL, quiet_trainer, small, small_data

HERE = "tests.studies.test_baselines"


def lean(observation):
    return int(observation[2] + observation[3] > 0)


class Counter:
    """Pushes left twice, then right twice."""

    def reset(self):
        self.steps = -1

    def __call__(self, observation):
        self.steps += 1
        return self.steps // 2 % 2


def last_legal(observations):
    return {agent: int(np.flatnonzero(seen["action_mask"])[-1]) for agent, seen in observations.items()}


class Guarded(gym.Env):
    """Pays its action, and fails on an illegal one."""

    observation_space = gym.spaces.Dict(gear=gym.spaces.Discrete(3, start=4))
    action_space = gym.spaces.Discrete(3, start=4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.gear = int(self.np_random.integers(4, 7))
        return {"gear": self.gear}, {"action_mask": np.arange(4, 7) <= self.gear}

    def step(self, action):
        assert 4 <= action <= self.gear
        return {"gear": self.gear}, float(action), True, False, {"action_mask": np.ones(3, bool)}


def played(policy, env, **data):
    model = Baseline(policy)
    quiet_trainer().test(model, EnvDataModule(env, test_episodes=4, num_eval_envs=3, **data), verbose=False)
    return model.episodes


@pytest.mark.parametrize(
    ("policy", "env"),
    [
        (f"{HERE}:lean", "CartPole-v1"),
        (Counter, "CartPole-v1"),
        (Counter().__call__, "CartPole-v1"),
        (lambda seen: -seen[2:], "Pendulum-v1"),
        (lambda seen: seen["gear"], Guarded),
        (lambda seen, action_mask: 3 + sum(action_mask), Guarded),
        (last_legal, SMALL["qmix"][2]),
    ],
)
def test_a_controller_scores_in_a_test_what_it_does_in_a_rollout(policy, env):
    for episode in played(policy, env, frame_stack=2):
        trajectory = rollout(env, policy, seed=episode["seed"])
        assert (sum(trajectory.rewards), len(trajectory)) == pytest.approx(
            (episode["return"], episode["length"]), rel=1e-4
        )


@pytest.mark.parametrize("env", [Guarded, SMALL["qmix"][2], "Pendulum-v1"])
def test_random_actions_are_legal_and_follow_the_seed(env):
    first, again = ([str(rollout(env, "random", 3, seed=seed).actions) for seed in range(8)] for _ in range(2))
    assert first == again
    assert len(set(first)) > 1
    assert played("random", env) == played("random", env)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda seen: 2, "2 is no action of Discrete"),
        (lambda seen: 0.5, "is no action"),
        (lambda seen: (1, None), "Give just the action"),
        ("randon", "A policy is random, a callable"),
        ("run/best.ckpt", "load_policy"),
    ],
)
def test_what_gives_no_action_is_refused(policy, message):
    with pytest.raises(ConfigError, match=message):
        played(policy, "CartPole-v1")


def test_a_baseline_is_not_fitted(cli):
    with pytest.raises(ConfigError, match="learns nothing"):
        quiet_trainer().fit(Baseline(), EnvDataModule("CartPole-v1"))
    assert "with test, estimate or collect" in cli("fit --config ppo/cartpole --policy random")[2]


def test_controllers_that_differ_have_different_names():
    names = [name_of_policy(each) for each in (lean, lambda seen: 0, lambda seen: 1, lambda other: 2)]
    assert (names[0], len(set(names))) == (f"{HERE}.lean", 4)


def test_a_controller_is_recorded(capsys):
    pytest.importorskip("minari")
    data = EnvDataModule("CartPole-v1", num_envs=2, env_kwargs={"max_episode_steps": 60})
    assert collect(data, lean, "lean-v0", 3) == [60] * 3
    main("collect --data.env CartPole-v1 --policy random --episodes 2 --output random-v0".split())  # noqa: SIM905
    assert "2 episodes" in capsys.readouterr().out


def test_baselines_are_reported_on_the_episodes_of_a_trained_policy():
    def rows(path):
        return list(csv.DictReader(Path(path).read_text().splitlines()))

    def report():
        main(["report"])
        return {row["method"]: (row["task"], row["scored"], float(row["iqm"])) for row in rows("report/scores.csv")}

    seed_everything(3, verbose=False)
    model, data, trainer = small("a2c"), small_data("a2c", total_steps=20, val_every=10), make_trainer("run")
    trainer.fit(model, data)
    (leaning,) = trainer.test(Baseline(lean, name="lean"), data)
    assert report()["Baseline, lean"] == ("CartPole-v1", "test of a baseline", leaning["test/return"])
    assert [row["step"] for row in rows("report/curves.csv") if row["method"] == "Baseline, lean"] == ["0", "20"]
    (trained,) = trainer.test(model, data)
    main("test --config run/config.yaml --policy random".split())  # noqa: SIM905
    randomly = rows("test_episodes.csv")
    assert [int(row["seed"]) for row in randomly] == [episode["seed"] for episode in model.episodes]
    assert report() == {
        "A2C": ("CartPole-v1", "test of last.ckpt", trained["test/return"]),
        "Baseline, lean": ("CartPole-v1", "test of a baseline", leaning["test/return"]),
        "Baseline, random": ("CartPole-v1", "test of a baseline", np.mean([float(row["return"]) for row in randomly])),
    }
