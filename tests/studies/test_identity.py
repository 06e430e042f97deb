"""What real runs record of themselves, and that `report` never puts two different things in one row."""

import random
from argparse import Namespace
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import pytest
from lightning.pytorch.callbacks import EarlyStopping

from rl_lightning import A2C, EnvDataModule, make_trainer
from rl_lightning.envs.identity import describe_env, describe_maker
from rl_lightning.runtime.settings import essentials
from rl_lightning.runtime.tracking.store import Store
from rl_lightning.studies.groups import group_runs
from rl_lightning.studies.report import Report
from rl_lightning.studies.runs import read_runs
from tests.probes import Constant
from tests.support import SMALL, quiet_trainer, small, small_data

ROUND = 5


class Stamped(Constant):
    """An episode's return is the number of the fit or the test that played it. It does not keep its arguments."""

    stamp = 0

    def __init__(self, level=0, api_key=None, seed=None):
        super().__init__(length=1)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(Stamped.stamp), *rest


@dataclass
class Physics:
    friction: float


def identity(maker):
    return describe_maker(maker, describe_env(maker()))


def heavier(mass):
    def make():
        env = gym.make("CartPole-v1")
        env.unwrapped.masscart = mass
        return env

    return make


def local_class(length):
    class Local(Constant):
        def __init__(self):
            super().__init__(length=length)

    return Local


@pytest.mark.parametrize(
    "family",
    [
        lambda n: lambda: gym.make("Pendulum-v1", g=n),
        lambda n: lambda: gym.make("Pendulum-v1", max_episode_steps=n),
        lambda n: lambda: Stamped(n),
        lambda n: lambda: Stamped(Physics(n)),
        lambda n: lambda: gym.wrappers.TransformReward(Constant(), lambda reward: n * reward),
        lambda n: lambda: gym.make_vec("Pendulum-v1", 2, g=n),
        lambda n: partial(Stamped, n),
        lambda n: partial(Stamped, level=n),
        heavier,
        local_class,
    ],
)
def test_callables_are_told_apart_by_what_they_make(family):
    assert identity(family(3)) == identity(family(3)) != identity(family(4))


def test_neither_a_seed_nor_a_secret_nor_a_lambda_makes_another_task():
    def maker(args):
        return lambda: Stamped(args.level, api_key=args.word, seed=args.number)

    first, second = (Namespace(level=1, word=f"word-{n}", number=n, folder=n) for n in (0, 1))
    assert identity(maker(first)) == identity(maker(second))
    plain = identity(lambda: gym.make("CartPole-v1"))
    assert (plain["name"], plain["arguments"], plain["wrappers"], plain["code"]) == ("CartPole-v1", {}, [], None)


def test_a_hub_id_stays_whole_and_a_folder_does_not():
    named = [essentials({"data.demonstrations": path}) for path in ("alice/pusht", "/data/pusht/", "C:\\pusht")]
    assert [each["data.demonstrations"] for each in named] == ["alice/pusht", "pusht", "pusht"]


ENVS = {"a": lambda: Stamped(1), "b": lambda: Stamped(2)}


@dataclass
class Truth:
    """What was done in a run's folder, kept apart from anything that the product records."""

    folder: str
    seed: tuple
    env: str
    lr: float
    budget: int = 2 * ROUND
    steps: int = 0
    past: tuple = ()
    validated: int = 0
    tests: dict = field(default_factory=dict)

    @property
    def kind(self):
        return self.env, self.lr, self.budget, self.past, self.steps

    def parts(self, **data):
        L.seed_everything(self.seed[0], verbose=False)
        Stamped.stamp += 1
        episodes = {"val_every": ROUND, "val_episodes": 1, "test_episodes": 1}
        model = A2C(lr=self.lr, rollout_steps=ROUND, hidden_sizes=[2], compile=False)
        return model, EnvDataModule(ENVS[self.env], total_steps=self.budget, **episodes, **data)

    def fit(self, until, weights=None, ckpt_path=None):
        model, data = self.parts()
        if weights:
            model.load_weights(weights)
        make_trainer(self.folder, max_steps=until, enable_progress_bar=False).fit(model, data, ckpt_path=ckpt_path)
        # Each fit scores higher than the one before, so it replaces best.ckpt.
        self.steps, self.validated, self.tests = until, Stamped.stamp, {}

    def evaluate(self, stage, name, level):
        run = getattr(make_trainer(enable_progress_bar=False), stage)
        run(*self.parts(eval_env=level and partial(Stamped, level)), f"{self.folder}/{name}", verbose=False)
        if stage == "test":
            self.tests[name, level] = Stamped.stamp


def happen(rng, truths):
    """One random event. A run that is made or goes on is then the last of `truths`."""
    event = rng.choice(["new", "seed", "resume", "branch", "tune", "test", "test", "validate"]) if truths else "new"
    old, folder, lr = truths and rng.choice(truths), f"run{len(truths)}", rng.choice([0.1, 0.2])
    if event in ("test", "validate"):
        level = rng.choice([None, None, 9]) if event == "test" else 9
        return old.evaluate(event, rng.choice(["best.ckpt", "last.ckpt"]), level)
    if event in ("resume", "branch"):
        new = old if event == "resume" else replace(old, folder=folder)
        budget, start = max(old.budget, old.steps + ROUND), f"{old.folder}/last.ckpt"
        if (lr, budget) != (old.lr, old.budget):
            new.past += ((old.lr, old.budget, old.steps),)
        new.lr, new.budget = lr, budget
        new.fit(budget, ckpt_path=start)
    elif event == "tune":
        new = Truth(folder, (rng.randrange(2), *old.seed), old.env, lr, past=(old.kind,))
        new.fit(new.budget, weights=f"{old.folder}/last.ckpt")
    else:
        env, lr = (old.env, old.lr) if event == "seed" else (rng.choice("ab"), lr)
        new = Truth(folder, (rng.randrange(3),), env, lr)
        new.fit(rng.choice([ROUND, new.budget, new.budget]))
    truths += [] if event == "resume" else [new]
    return None


def rows(stage):
    groups = group_runs(read_runs(Store(), (), "", (), "return"))
    report = Report(groups, "return", stage, {})
    return sorted(sorted(scores) for group in groups for scores in report._samples(group).values() if scores)


@pytest.mark.parametrize("seed", [0, 1])
def test_each_row_holds_one_kind_of_result_and_all_of_it(seed, database):
    rng, truths = random.Random(seed), []
    for _ in range(20):
        happen(rng, truths)
    validations, tests = {}, {}
    # Of a seed that was run twice, the later run counts.
    for truth in {(each.kind, each.seed): each for each in truths}.values():
        validations.setdefault(truth.kind, []).append(truth.validated)
        for scoring, stamp in truth.tests.items():
            tests.setdefault((truth.kind, scoring), []).append(stamp)
    assert rows("val") == sorted(map(sorted, validations.values()))
    assert rows("test") == sorted(map(sorted, tests.values()))


def test_early_stopping_is_part_of_a_method_and_a_second_fit_says_that_it_is_idle(capsys, database):
    for folder, callbacks in (("stops", [EarlyStopping("val/return", stopping_threshold=-1, mode="max")]), ("on", [])):
        trainer, parts = make_trainer(folder, callbacks=callbacks), Truth(folder, (0,), "a", 0.1).parts()
        trainer.fit(*parts)
    trainer.fit(*parts)
    assert "already taken 10 steps" in capsys.readouterr().out
    whole, stopped = (group.method for group in group_runs(read_runs(Store(), (), "", (), "return")))
    assert (whole, "EarlyStopping" in stopped, "cut short" in stopped) == ("A2C", True, False)


@pytest.mark.parametrize("name", SMALL)
def test_a_plain_run_is_complete_and_has_no_history(name):
    model = small(name)
    quiet_trainer().fit(model, small_data(name, total_steps=28))
    assert (model.origin["ending"], model.origin["history"]) == ("complete", [])


def test_a_test_keeps_its_score_where_it_cannot_write():
    Path("file").touch()
    trainer, parts = make_trainer("file/run", logger=False), Truth("", (0,), "a", 0.1).parts()
    assert trainer.test(*parts, verbose=False)[0]["test/return"] == Stamped.stamp
