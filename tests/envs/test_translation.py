"""A policy that learned from a table alone, in an env that says the same with other spaces."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
from gymnasium import spaces

from rl_lightning import (
    BC,
    IQL,
    PPO,
    ConfigError,
    Distillation,
    EnvDataModule,
    HindsightReplayBuffer,
    collect,
    load_policy,
    rollout,
)
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.translation import Translation
from tests.probes import Strict
from tests.support import fit, quiet_trainer, same_weights

OBSERVED = spaces.Dict(level=spaces.Box(0, 50, (1,)), grade=spaces.Discrete(3, start=1), shift=spaces.Discrete(2))
OBSERVED["is_hot"] = spaces.Box(0, 1, (), bool)
ACTIONS = spaces.Dict(mode=spaces.Discrete(2), pump=spaces.Box(-9, 9, ()), valve=spaces.Box(0, 100, (1,)))
COLUMNS = {"action.valve": "valve", "action.mode": "mode", "action.pump": "pump", "discrete": ["grade"]}
FORM = {"hidden_sizes": [8], "activation": "tanh"}


def learn(model, **arguments):
    rng, lines = np.random.default_rng(0), ["episode,is_hot,level,grade,shift,valve,mode,pump,reward"]
    for row in range(60):
        level, grade, shift = rng.uniform(0, 50), rng.integers(1, 4), rng.integers(2)
        lines.append(f"{row // 3},{row % 2},{level},{grade},{shift},{20 + level},{shift},{grade - 2.5},1")
    Path("log.csv").write_text("\n".join(lines))
    data = EnvDataModule(demonstrations="log.csv", demo_columns=COLUMNS, total_steps=20, val_every=0, **arguments)
    (trainer := quiet_trainer()).fit(model, data)
    trainer.save_checkpoint("log.ckpt")


def noting(steps):
    class Noting(Strict):
        def reset(self, **arguments):
            self.seen, info = super().reset(**arguments)
            return self.seen, info

        def step(self, action):
            steps.append((self.seen, action))
            self.seen, *rest = super().step(action)
            return self.seen, *rest

    return partial(Noting, OBSERVED, ACTIONS)


@pytest.mark.parametrize("way", ["test", "rollout", "collect"])
def test_the_env_gets_what_act_gives_for_its_observation(way):
    learn(BC(lr=0.05, **FORM))
    policy, steps = load_policy("log.ckpt"), []
    data = EnvDataModule(noting(steps), test_episodes=6, num_eval_envs=2)
    if way == "test":
        quiet_trainer().test(BC(**FORM), data, ckpt_path="log.ckpt", verbose=False)
    elif way == "rollout":
        for seed in range(6):
            rollout(noting(steps), policy, seed=seed)
    else:
        with pytest.raises(ConfigError, match="learned without bounds"):
            collect(data, policy, "noisy-v0", 6, noise=0.1)
        collect(data, policy, "played-v0", 6)
    assert len(steps) == 18
    assert np.std([action["valve"] for _, action in steps]) > 1
    for seen, action in steps:
        for key, wanted in policy.act(seen).items():
            assert action[key].item() == pytest.approx(wanted.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("first", "second"), [(BC, partial(PPO, bound_mean=True, rollout_steps=4)), (IQL, partial(IQL, batch_size=4))]
)
def test_it_is_fine_tuned_there_and_resumes_exactly(first, second):
    learn(first(**FORM), frame_stack=2)

    def tune(ckpt_path=None, **arguments):
        L.seed_everything(0)
        model, trainer = second(**FORM), quiet_trainer(**arguments)
        if not ckpt_path:
            model.load_weights("log.ckpt")
        logs = {"demonstrations": "log.csv", "demo_columns": COLUMNS} if first is IQL else {}
        data = EnvDataModule(partial(Strict, OBSERVED, ACTIONS), frame_stack=2, total_steps=16, val_every=0, **logs)
        trainer.fit(model, data, ckpt_path=ckpt_path)
        trainer.save_checkpoint("tuned.ckpt")
        return model

    straight = tune()
    assert not same_weights(tune(max_steps=8), straight)
    assert same_weights(tune("tuned.ckpt"), straight)


def check(ours, theirs, actions=(ACTIONS, ACTIONS), from_logs=True):
    policy, env = (
        Spaces.of(spaces.Dict(same=spaces.Discrete(2), x=seen), action)
        for seen, action in zip((ours, theirs), actions, strict=True)
    )
    Translation(replace(policy, from_logs=from_logs), env).check(acting=True)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (spaces.Discrete(64), spaces.Discrete(16), r"\(observation.x: categorical \[64\]\) against"),
        (spaces.Discrete(4), spaces.Discrete(4, start=1), r"against \(observation.x: categorical \[4\] from \[1\]\)"),
        (spaces.Discrete(3), spaces.Box(0, 2, ()), "vector"),
        (spaces.Box(0, 1, ()), spaces.Box(0, 1, (2,)), r"vector \[2\]"),
    ],
)
def test_other_observations_are_refused_by_the_entries_that_differ(ours, theirs, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        check(ours, theirs)
    assert "same" not in str(refusal.value)


@pytest.mark.parametrize(
    "actions",
    [
        (spaces.Box(0, 1, (1,)), spaces.Box(0, 2, (1,))),
        (spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)),
        (spaces.Discrete(2), spaces.Discrete(2, start=1)),
        tuple(spaces.Dict([(key, spaces.Discrete(2)) for key in keys]) for keys in ("ab", "ba")),
    ],
)
def test_other_actions_are_refused(actions):
    with pytest.raises(ConfigError, match="differ in their actions"):
        check(spaces.Discrete(2), spaces.Discrete(2), actions)


@pytest.mark.parametrize(
    "pair", [(spaces.Box(0, 1, ()), spaces.Discrete(500)), (spaces.Discrete(16), spaces.Discrete(4, start=12))]
)
def test_the_observations_of_a_policy_that_learned_in_an_env_are_not_translated(pair):
    check(*pair)
    with pytest.raises(ConfigError, match="differ in their observations"):
        check(*pair, from_logs=False)


def test_a_teacher_is_not_shown_categories_with_another_start():
    fit(PPO(**FORM), partial(Strict, spaces.Discrete(4)), 0).save_checkpoint("teacher.ckpt")
    with pytest.raises(ConfigError, match=r"would be given observation: categorical \[4\] from \[1\]"):
        fit(Distillation(teacher="teacher.ckpt", **FORM), partial(Strict, spaces.Discrete(4, start=1)), 0)


def test_hindsight_refuses_goals_in_another_form_than_its_env_rewards():
    class Goals(Strict):
        def compute_reward(self, achieved, desired, info):
            return -np.abs(achieved - desired).sum(-1)

    rows = [f"{row // 3},{row / 20},{1 - row / 20},{row % 2},-1" for row in range(18)]
    Path("log.csv").write_text("\n".join(["episode,achieved_goal,desired_goal,action,reward", *rows]))
    quiet_trainer().fit(model := IQL(**FORM), EnvDataModule(demonstrations="log.csv", total_steps=0, val_every=0))
    goal = spaces.Box(0, 1, (1,))
    env = partial(Goals, spaces.Dict(achieved_goal=goal, desired_goal=goal), spaces.Discrete(2))
    with pytest.raises(ConfigError, match="achieved_goal from logs in another form"):
        fit(model, env, 0, buffer=HindsightReplayBuffer(100))
