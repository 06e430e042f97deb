"""BC and IQL against known answers, and runs that have no env to collect in."""

import math

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import BC, IQL, PPO, ConfigError, EnvDataModule, collect, load_policy, make_trainer
from rl_lightning.data.demonstrations.returns import LoggedReturns
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from tests.logs import one_step, self_loop, write_log
from tests.probes import Masked, Strict
from tests.support import RECORDED, batches_of, fit, quiet_trainer, same_weights

STATE = np.zeros(1, np.float32)
QUICK = {"hidden_sizes": [8], "activation": "tanh", "lr": 0.05, "batch_size": 40}
PENDULUM = {"demonstrations": RECORDED / "pendulum-v0", "val_every": 0}


def train(model, logs, steps, **arguments):
    quiet_trainer().fit(model, EnvDataModule(demonstrations=logs, total_steps=steps, **{"val_every": 0} | arguments))
    return model.policy


def test_bc_reaches_the_recorded_shares_and_their_entropy():
    policy = train(model := BC(**QUICK), one_step([0] * 7 + [1] * 2 + [2]), 120)
    assert policy.probabilities_of(STATE) == pytest.approx([0.7, 0.2, 0.1], abs=0.01)
    batch = {"observation": torch.zeros(10, 1), "action": torch.tensor([0.0] * 7 + [1] * 2 + [2]).view(10, 1, 1)}
    assert model.loss(batch)[0].item() == pytest.approx(0.802, abs=0.002)
    assert policy.act(STATE) == 0
    with pytest.raises(ConfigError, match="no value of a state"):
        policy.value_of(STATE)


@pytest.mark.parametrize(("centre", "unit"), [(0, 1), (5000, 400)])
def test_bc_averages_two_habits_in_any_units(centre, unit):
    policy = train(BC(**QUICK), one_step([[centre - 0.5 * unit], [centre + 0.5 * unit]] * 5), 60)
    assert policy.act(STATE)[0] == pytest.approx(centre, abs=0.01 * unit)
    peak = policy.log_prob_of(STATE, np.float32([centre]))
    assert math.exp(-peak) / math.sqrt(2 * math.pi) == pytest.approx(0.5 * unit, rel=0.02)


def test_an_expert_who_never_varies_leaves_a_deviation():
    env = lambda: Strict(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)))  # noqa: E731
    model = BC(**QUICK | {"lr": 0.2, "lr_schedule": "constant"})
    policy = train(model, one_step([[1.0]] * 4), 60, eval_env=env)
    assert policy.network.actor.head.continuous.log_std.item() == -5
    assert policy.act(STATE)[0] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("algorithm", [BC, IQL])
def test_actions_on_the_bounds_of_every_kind_of_space_are_learned(algorithm):
    parts = {"a": spaces.Box(-2, 3, (2,)), "b": spaces.Discrete(3, start=1), "c": spaces.MultiDiscrete([2, 4])}
    action_space = spaces.Dict(parts | {"d": spaces.MultiBinary(2)})
    extreme = {"a": np.float32([-2, 3]), "b": 3, "c": np.array([0, 3]), "d": np.int8([1, 0])}
    env = lambda: Strict(spaces.Box(0, 255, (3, 8, 8), np.uint8), action_space)  # noqa: E731
    collect(EnvDataModule(env), lambda observation: extreme, "extreme-v0", episodes=2)
    model = algorithm(**QUICK | {"batch_size": 4}, channels=[2], image_features=4)
    policy = train(model, "extreme-v0", 30, eval_env=env, frame_stack=2, num_workers=0)
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)
    action = policy.act(np.zeros((3, 8, 8), np.uint8))
    assert action["a"] == pytest.approx([-2, 3], abs=0.3)
    assert all(np.array_equal(action[key], extreme[key]) for key in "bcd")


def test_masks_come_before_the_softmax():
    """Action 2 is taken whenever it is legal, which is in a tenth of the steps."""
    masks = np.array([[1, 1, 0]] * 9 + [[1, 1, 1]], bool)
    policy = train(BC(**QUICK), one_step([0] * 6 + [1] * 3 + [2], action_mask=masks), 100)
    assert policy.probabilities_of(STATE, [1, 1, 1])[2] > 0.9
    assert policy.probabilities_of(STATE, [1, 1, 0]) == pytest.approx([2 / 3, 1 / 3, 0], abs=0.02)


def test_new_logs_widen_the_range_of_unbounded_actions():
    model = BC(**QUICK)
    train(model, one_step([[0.0], [1.0]], path="first.npz"), 1)
    model.trainer.save_checkpoint("first.ckpt")
    tuned = BC.load_from_checkpoint("first.ckpt")
    assert train(tuned, one_step([[8.0], [9.0]]), 80).act(STATE)[0] == pytest.approx(8.5, abs=0.3)


class Settling(IQL):
    """Its values start at 0, so that they have to be learned, and settle soon under falling rates with no momentum."""

    def initialize(self, demonstrations):
        pass

    def configure_optimizers(self):
        network = self.policy.network
        return [self.adam(each, betas=(0.0, 0.9)) for each in (network.actor, network.critic, self.critic)]


IMPLICIT = QUICK | {"tau": 0.5, "compile": False}


@pytest.mark.parametrize("unit", [1, 1e-4, 1e4])
def test_iql_weighs_two_actions_by_their_advantage_in_any_units(unit):
    policy = train(IQL(**IMPLICIT), one_step([0, 1] * 4, [0, unit] * 4), 110)
    assert policy.value_of(STATE) == pytest.approx(0.7 * unit, abs=0.02 * unit)
    assert policy.probabilities_of(STATE)[1] == pytest.approx(1 / (1 + math.exp(-3)), abs=0.01)


@pytest.mark.parametrize(("expectile", "choice"), [(0.5, 0), (0.9, 1)])
def test_the_expectile_decides_whether_a_gamble_is_taken(expectile, choice):
    safe = ([([-1.0], 0, 0.6)], None)
    gambles = [([([-1.0], 1, 0.0), ([1.0], action, float(action))], None) for action in (0, 1)]
    model = Settling(**IMPLICIT | {"batch_size": 6}, expectile=expectile, beta=10, gamma=1)
    policy = train(model, write_log([safe, safe, *gambles]), 80, normalize_rewards=False)
    assert policy.value_of(np.float32([1])) == pytest.approx(expectile, abs=0.03)
    assert policy.act(np.float32([-1])) == choice


@pytest.mark.parametrize(("is_cut", "value"), [(True, 10), (False, 3.57)])
def test_iql_bootstraps_through_a_time_limit_alone(is_cut, value):
    model = Settling(**IMPLICIT | {"tau": 1, "batch_size": 5}, expectile=0.5, gamma=0.9, actor_delay=50)
    policy = train(model, write_log([self_loop(is_cut)]), 200, normalize_rewards=False)
    assert policy.value_of(STATE) == pytest.approx(value, rel=0.03)


def test_iql_never_prefers_an_action_that_was_not_recorded():
    env = lambda: Strict(spaces.Box(-1, 1, (1,)), spaces.Discrete(3))  # noqa: E731
    policy = train(IQL(**IMPLICIT), one_step([0, 1] * 4, [-9, -8] * 4), 60, eval_env=env)
    assert policy.act(STATE) == 1


def logged(*episodes, terminated=False, gamma=0.99):
    first = np.concatenate([np.arange(len(each)) == 0 for each in episodes])
    return LoggedReturns(np.concatenate(episodes).astype(float), first, np.roll(first, -1) & terminated, gamma)


def test_the_rewards_unit_is_the_papers_and_ignores_a_level_that_all_steps_share():
    assert logged([1] * 1000, [3] * 400, terminated=True, gamma=0).unit == pytest.approx(0.2, rel=0.2)
    assert logged([1] * 1000, [4] * 1000).unit == pytest.approx(3000 / 1000)
    noise = np.random.default_rng(0).normal(size=600)
    near, far = (logged(level + noise[:500], level + noise[500:]) for level in (0, 1000))
    assert far.unit == pytest.approx(near.unit) == pytest.approx(0.25 * noise.std())
    assert far.typical_value == pytest.approx(100 * (1000 + noise.mean()))
    assert logged([0, 0], [0]).unit > 0
    assert logged([1, 2], [4], gamma=0.5).discounted.tolist() == [2, 4]


@pytest.mark.parametrize(("env", "actors_rate"), [(None, 0), ("Pendulum-v1", 3e-4)])
def test_only_the_policys_rate_falls_and_only_offline(env, actors_rate):
    online = {"offline_steps": 4} if env else {}
    trainer = quiet_trainer()
    trainer.fit(model := IQL(hidden_sizes=[4], batch_size=4), EnvDataModule(env, total_steps=12, **PENDULUM, **online))
    assert [each.param_groups[0]["lr"] for each in trainer.optimizers] == pytest.approx([actors_rate, 3e-4, 3e-4])
    # The buffer has its first transition after two steps.
    assert [update.steps_taken for update in model.updates.values()] == [11 if env else 12] * 3


def test_collected_rewards_get_the_logs_unit():
    class Paying(Strict):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 700.0, *rest

    env = lambda: Paying(spaces.Box(-1, 1, (1,)), spaces.Discrete(2))  # noqa: E731
    logs = {"demonstrations": one_step([0, 1], [0, 100]), "offline_steps": 1}
    batches = batches_of(IQL, env, 300, {"hidden_sizes": [4], "batch_size": 8, "replay_ratio": 0.02}, **logs)
    assert set(batches[-1]["reward"][:, 0].tolist()) == {0, 1, 7}


def test_an_eval_env_alone_validates_by_rollouts_and_nothing_is_collected():
    made = []

    def env():
        made.append(gym.make("Pendulum-v1", max_episode_steps=5))
        return made[-1]

    data = EnvDataModule(eval_env=env, total_steps=6, **PENDULUM | {"val_every": 3}, val_episodes=1)
    trainer = make_trainer("run", logger=False, enable_progress_bar=False, accelerator="cpu")
    trainer.fit(model := IQL(hidden_sizes=[4], batch_size=4), data)
    assert (len(made), data.buffer, model.updates["critic"].steps_taken) == (1, None, 6)
    assert model.policy.spaces.action.space == made[0].action_space
    assert read_checkpoint("run/best.ckpt")[KEY]["chosen_by"]["monitor"] == ["val/return", "max"]
    assert trainer.callback_metrics["val/length"] == 5
    with pytest.raises(ConfigError, match="Use eval_env_kwargs"):
        EnvDataModule(eval_env="Pendulum-v1", env_kwargs={"g": 1}, **PENDULUM)
    with pytest.raises(ConfigError, match="offline_steps is for runs that go on to collect"):
        train(IQL(), PENDULUM["demonstrations"], 6, eval_env=env, offline_steps=2)


def test_an_eval_env_alone_says_whether_there_are_masks():
    collect(EnvDataModule(Masked), "random", "masked-v0", episodes=3)
    assert train(BC(hidden_sizes=[4]), "masked-v0", 2, eval_env=Masked, val_every=1, val_episodes=1).spaces.masked


def test_with_no_env_iqls_last_weights_are_its_best_and_no_sweep_ranks_them(cli):
    class Spoiling(L.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            model.critic.critics.layers[-1].bias.data += 100

    logs = write_log([([([float(index)], index % 2, 1.0)], None) for index in range(10)])
    trainer = make_trainer("run", logger=False, enable_progress_bar=False, accelerator="cpu", callbacks=Spoiling())
    trainer.fit(IQL(hidden_sizes=[4]), EnvDataModule(demonstrations=logs, total_steps=4, val_every=1))
    assert same_weights(load_policy("run/best.ckpt"), load_policy("run/last.ckpt"))
    code, _, error = cli(f"sweep --model IQL --data.demonstrations {logs} --grid.model.beta [1,3]")
    assert (code, "does not say which trial is best" in error) == (2, True)


def test_short_held_out_episodes_share_a_batch_and_keep_their_own_losses():
    episodes = [([([index + time / 9], index % 3, 0.0) for time in range(1 + index % 4)], None) for index in range(40)]
    data = EnvDataModule(demonstrations=write_log(episodes), total_steps=3, val_every=0, demo_test_fraction=0.5)
    trainer = quiet_trainer()
    trainer.fit(model := BC(**QUICK | {"batch_size": 16}), data)
    trainer.test(model, data, verbose=False)
    assert trainer.num_test_batches[0] <= 5
    assert len(model.episodes) == 20
    for row in model.episodes:
        steps = episodes[row["episode"]][0]
        likelihoods = [model.policy.log_prob_of(np.float32(seen), action) for seen, action, _ in steps]
        assert row["loss"] == pytest.approx(-np.mean(likelihoods), abs=1e-5)


@pytest.mark.parametrize("name", ["BC", "IQL"])
def test_ppo_starts_from_its_checkpoint_with_settings_of_its_own(cli, name):
    logs = f"--data.demonstrations {PENDULUM['demonstrations']} --data.eval_env Pendulum-v1"
    quiet = "--data.val_every 0 --trainer.logger false"
    assert cli(f"fit --model {name} {logs} --model.hidden_sizes [4] --data.total_steps 5 --run_dir a {quiet}")[0] == 0
    tune = f"fit --model PPO --init_from a/best.ckpt --data.env Pendulum-v1 --data.total_steps 0 --run_dir b {quiet}"
    assert cli(tune)[0] == 0
    cloned, tuned = load_policy("a/best.ckpt"), PPO.load_from_checkpoint("b/last.ckpt")
    observation = np.float32([0.6, 0.8, 3])
    assert tuned.policy.act(observation) == cloned.act(observation)
    assert (tuned.lr, tuned.lr_schedule, tuned.batch_size) == (3e-5, "constant", 64)
    assert all(weight.requires_grad for weight in tuned.parameters())


def test_ppo_keeps_the_recorded_range_of_actions_that_have_no_bounds():
    model, form = BC(**QUICK), {"hidden_sizes": [8], "activation": "tanh", "bound_mean": True}
    train(model, one_step([[500.0], [700.0]]), 1)
    model.trainer.save_checkpoint("bc.ckpt")
    (tuned := PPO(**form)).load_weights("bc.ckpt")
    assert tuned.policy.act(STATE) == model.policy.act(STATE) == pytest.approx(600, abs=20)
    (implicit := IQL(**form)).load_weights("bc.ckpt")
    assert (implicit.policy.act(STATE), bool(implicit.is_calibrated)) == (model.policy.act(STATE), False)


def test_bc_starts_from_ppo_and_keeps_its_scaling():
    fit(model := PPO(hidden_sizes=[4], rollout_steps=8), "Pendulum-v1", 0).save_checkpoint("ppo.ckpt")
    (tuned := BC(hidden_sizes=[4], activation="tanh", bound_mean=False)).load_weights("ppo.ckpt")
    assert train(tuned, PENDULUM["demonstrations"], 1, eval_env="Pendulum-v1").spaces.normalize_observations == "auto"
    assert not same_weights(tuned.policy, model.policy)


def test_vectors_are_standardised_and_so_are_grids_in_large_units():
    seen = spaces.Dict(heat=spaces.Box(0, 5000, (3, 8, 8)), speed=spaces.Box(-1, 1, (2,)))
    env = lambda: Strict(seen, spaces.Discrete(2))  # noqa: E731
    collect(EnvDataModule(env), "random", "grids-v0", episodes=2)
    policy = train(BC(hidden_sizes=[4], channels=[2], batch_size=2), "grids-v0", 1, eval_env=env, num_workers=0)
    assert policy.normalizer.chosen.keys() == {"observation.heat", "observation.speed"}


def test_a_run_whose_eval_env_has_no_name_asks_for_that_one(cli):
    data = EnvDataModule(eval_env=lambda: gym.make("Pendulum-v1"), total_steps=1, **PENDULUM)
    make_trainer("run", logger=False, enable_progress_bar=False, accelerator="cpu").fit(BC(hidden_sizes=[4]), data)
    resume = "fit --ckpt_path run/last.ckpt --data.total_steps 2 --trainer.logger false"
    assert "Add --data.eval_env, which" in cli(resume)[2]
    assert cli(f"{resume} --data.eval_env Pendulum-v1")[0] == 0


@pytest.mark.parametrize("algorithm", [BC, PPO])
def test_a_policy_from_logs_alone_acts_in_their_units_in_an_env_with_bounds(algorithm):
    taken = []

    class Noting(Strict):
        def step(self, action):
            taken.append(action[0])
            return super().step(action)

    train(model := BC(**QUICK), one_step([[70.5], [71.5]]), 1)
    model.trainer.save_checkpoint("bc.ckpt")
    data = EnvDataModule(lambda: Noting(spaces.Box(-1, 1, (1,)), spaces.Box(0, 100, (1,))), total_steps=8, val_every=0)
    if algorithm is BC:
        data.test_episodes = 1
        quiet_trainer().test(BC(**QUICK), data, ckpt_path="bc.ckpt", verbose=False)
    else:
        form = {"hidden_sizes": [8], "bound_mean": True, "rollout_steps": 4}
        (tuned := PPO(**form)).load_weights("bc.ckpt")
        (trainer := quiet_trainer(max_steps=4)).fit(tuned, data)
        trainer.save_checkpoint("ppo.ckpt")
        quiet_trainer().fit(resumed := PPO(**form), data, ckpt_path="ppo.ckpt")
        assert resumed.steps == 8
    assert taken == pytest.approx([71] * max(1, len(taken)), abs=2.5)
