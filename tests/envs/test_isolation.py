"""An env's generators, gradients and settings are its own."""

import random
import sys
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import cloudpickle
import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch

from rl_lightning import ConfigError, EnvDataModule, make_policy, randomness, rollout
from rl_lightning.envs import isolation
from rl_lightning.envs.arguments import overlaid
from rl_lightning.envs.making import EnvRecipe, start_envs
from rl_lightning.envs.reach import generators_among, reachable
from rl_lightning.envs.workers import WorkerPool
from tests.probes import Constant, in_turn
from tests.support import quiet_trainer, same_weights, score, small, small_data

cloudpickle.register_pickle_by_value(sys.modules[__name__])
SPACE = gym.spaces.Box(0, 1, (1,))
DRAWS = {
    "random": lambda env: random.gauss(),
    "numpy": lambda env: np.random.normal(),
    "torch": lambda env: torch.rand(()).item(),
    "the class's space": lambda env: env.observation_space.sample()[0],
    "a new space": lambda env: gym.spaces.Box(0, 1, (1,)).sample()[0],
}
SEEDS = {"random": random.seed, "numpy": np.random.seed, "torch": torch.manual_seed}


class Drawing(gym.Env):
    """Observes a draw at every `every`-th step and at its start, beside one from its constructor."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(2)

    def __init__(self, draw, every=1):
        self.draw, self.every, self.layout = draw, every, draw(self)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return [self.layout, self.draw(self) if self.every == 1 else 0], {}

    def step(self, action):
        self.time += 1
        return [self.layout, 0 if self.time % self.every else self.draw(self)], 0.0, False, self.time == 7, {}


def play(envs, seeds, steps=6):
    """[time, env, (the constructor's draw, the step's)]"""
    seen = [envs.reset(seeds)["observation"]]
    return np.array(seen + [envs.step(np.zeros((len(seeds), 1))).observation["observation"] for _ in range(steps)])


def learners_draws():
    return random.gauss(), np.random.normal(), torch.rand(()).item()


@pytest.fixture
def unwatched(monkeypatch):
    monkeypatch.setattr(isolation, "_WATCHED_STEPS", -99)


@pytest.mark.parametrize("every", [1, 5], ids=["seen", "named"])
@pytest.mark.parametrize("source", DRAWS)
def test_draws_follow_the_episodes_seed_and_reach_nobody_else(source, every, unwatched):
    Drawing.observation_space.sample()
    expected = [learners_draws() for _ in range(2)]
    randomness.seed_globals(0)
    # The first draw leaves a spare normal waiting.
    assert learners_draws() == expected[0]
    recipe = EnvRecipe(Drawing, {"draw": DRAWS[source], "every": every})
    pair, single = start_envs(recipe, 2), start_envs(recipe, 1)
    together, alone = play(pair, [3, 4]), play(single, [4])
    assert learners_draws() == expected[1]
    assert np.array_equal(together[:, 1, 1], alone[:, 0, 1])
    assert together[0, 0, 0] == alone[0, 0, 0] != together[0, 1, 0]
    drawn = together[every::every]
    assert len(set(drawn[..., 1].ravel())) == drawn[..., 1].size


def test_a_draw_that_no_code_names_is_seen():
    recipe = EnvRecipe(Drawing, {"draw": eval("lambda env: getattr(__import__('numpy').random, 'rand')()")})
    envs = start_envs(recipe, 1)
    assert not generators_among(reachable(envs.envs, ()))
    first = play(envs, [1], 99)
    assert first[:, 0, 1] == pytest.approx(np.random.RandomState(1).rand(100))


@pytest.mark.parametrize("source", SEEDS)
def test_an_env_that_seeds_itself_draws_what_it_would_alone(source):
    class Repeatable(Drawing):
        def reset(self, **arguments):
            SEEDS[source](42)
            return super().reset(**arguments)

    alone = Repeatable(DRAWS[source])
    expected = [alone.reset()[0][1], *(alone.step(0)[0][1] for _ in range(6))]
    seen = play(start_envs(EnvRecipe(partial(Repeatable, DRAWS[source])), 2), [1, 2])
    assert seen[:, 0, 1].tolist() == seen[:, 1, 1].tolist() == np.float32(expected).tolist()


@pytest.mark.parametrize("env", ["CartPole-v1", "predator-prey", "tests.probes:Drift"])
def test_a_careful_env_is_soon_called_directly(env):
    envs = start_envs(EnvRecipe(env), 64 if env == "CartPole-v1" else 22)
    envs.reset(range(envs.num_envs))
    for _ in range(4):
        envs.step(np.zeros((envs.num_envs, envs.spaces.action.size)))
    assert not envs._isolation.begin_step()


def test_workers_draw_the_same():
    SPACE.sample()
    recipe = EnvRecipe(Drawing, {"draw": lambda env: random.random() + np.random.rand() + SPACE.sample()[0]})
    with closing(WorkerPool(recipe, 3, 2)) as pool:
        assert np.array_equal(play(pool, [5, 6, 7]), play(start_envs(recipe, 3), [5, 6, 7]))


@pytest.mark.filterwarnings("error:The envs cannot be restored")
def test_a_run_on_such_an_env_resumes_exactly_and_a_rollout_plays_its_test_episode():
    class Paid(Drawing):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, observation[1], *rest

    env, models = partial(Paid, lambda env: sum(draw(env) for draw in DRAWS.values())), []
    for steps, path in [(-1, None), (48, None), (-1, "half.ckpt")]:
        L.seed_everything(0)
        models.append(small("ppo"))
        (trainer := quiet_trainer(max_steps=steps)).fit(models[-1], small_data("ppo", env=env), ckpt_path=path)
        trainer.save_checkpoint("half.ckpt")
    assert same_weights(models[0], models[2])
    trainer.test(model := models[2], trainer.datamodule, verbose=False)
    episode = model.episodes[1]
    assert sum(rollout(env, model.policy, seed=episode["seed"]).rewards) == pytest.approx(episode["return"])


class Tuning(Constant):
    def reset(self, **arguments):
        self.weight = torch.ones(2, 2, requires_grad=True)
        self.descend()
        return super().reset(**arguments)

    def step(self, action):
        _, _, *rest = super().step(action)
        return self.weight[0, :1], self.descend(), *rest

    def descend(self):
        loss = (self.weight @ torch.eye(2)).sum()
        assert loss.dtype == torch.float32
        loss.backward()
        return loss


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_an_env_has_gradients_and_its_own_precision_in_every_stage(precision, unwatched, monkeypatch):
    monkeypatch.setattr(isolation, "generators_among", lambda items: set())
    trainer, model = quiet_trainer(precision=precision), small("dqn", compile=False)
    trainer.fit(model, small_data("dqn", env=Tuning, total_steps=32, val_every=32))
    assert trainer.callback_metrics["val/return"] == score(trainer) == 20
    with torch.inference_mode():
        assert sum(rollout(Tuning(), model.policy).rewards) == 20


def test_torchs_settings_stay_with_the_env_that_changed_them(unwatched):
    class Simulator(Constant):
        def __init__(self):
            super().__init__()
            torch.set_grad_enabled(False)
            torch.set_default_dtype(torch.float64)
            L.seed_everything(42)

        def step(self, action):
            assert (torch.is_grad_enabled(), torch.get_default_dtype()) == (False, torch.float64)
            return super().step(action)

    play(start_envs(EnvRecipe(Simulator), 2), [0, 1], 2)
    assert (torch.is_grad_enabled(), torch.get_default_dtype()) == (True, torch.float32)
    assert torch.initial_seed() == randomness.run_seed() == 0


def test_a_module_that_seeds_as_it_is_imported_does_not_seed_the_learner(tmp_path, monkeypatch):
    (tmp_path / "seeding_env.py").write_text("import torch\nfrom tests.probes import Constant\ntorch.manual_seed(42)")
    monkeypatch.syspath_prepend(tmp_path)
    make_policy("ppo", "seeding_env:Constant")
    assert torch.initial_seed() == 0


@dataclass
class Settings:
    start: np.ndarray
    levels: list


def test_each_copy_gets_its_own_settings_but_the_same_live_objects():
    def make(config, settings, connection, bound):
        made.append((config["maze"].pop("size"), settings.start[0], settings.levels.pop(), bound.pop(), connection))
        settings.start += 1
        return Constant()

    def wrap(env, scales):
        assert scales.pop() == 2
        return env

    made, connection = [], object()
    kwargs = {"config": {"maze": {"size": 9}}, "settings": Settings(np.zeros(1), [3]), "connection": connection}
    start_envs(EnvRecipe(partial(make, bound=[4]), kwargs, [partial(wrap, scales=[2])]), 2)
    assert made == [(9, 0, 3, 4, connection)] * 2


def test_evaluation_settings_are_laid_over_nested_ones():
    kwargs = {"config": {"size": 9, "noise": 0.5, "sensor": {"type": "lidar", "rays": 8}}}
    data = EnvDataModule(Constant, env_kwargs=kwargs, eval_env_kwargs={"config": {"noise": 0}})
    assert data.stage_envs.eval_recipe.kwargs == {"config": kwargs["config"] | {"noise": 0}}
    assert overlaid(kwargs, {"config": {"sensor": {"type": "eye"}}})["config"]["sensor"] == {"type": "eye"}


def test_copies_with_other_action_bounds_are_refused():
    weak = Constant(continuous=True)
    weak.action_space = gym.spaces.Box(-0.1, 0.1, (1,))
    with pytest.raises(ConfigError, match=r"Envs 0 and 1 differ in their actions.*RescaleAction"):
        start_envs(EnvRecipe(in_turn(Constant(continuous=True), weak)), 2)
