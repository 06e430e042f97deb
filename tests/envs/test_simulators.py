"""Tensor envs, on fakes with each simulator's contract."""

import random
import sys
from functools import partial
from itertools import count

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from rl_lightning import A2C, PPO, SAC, ConfigError, EnvDataModule, ReplayBuffer, make_trainer, rollout
from rl_lightning.envs.simulators.tensor_envs import _where
from rl_lightning.errors import EnvError, NonFiniteError
from rl_lightning.objectives.returns import gae
from rl_lightning.runtime.checkpoint import read_checkpoint
from tests import simulators
from tests.simulators import IsaacLab, ManiSkill, ManiSkillVector, Mjlab, Plain, Playground, Reach
from tests.support import batches_of, fit, quiet_trainer, same_weights, score, small

FAKES = [IsaacLab, Mjlab, ManiSkill, ManiSkillVector, Playground]
RAW = {"normalize_observations": False, "normalize_rewards": False}
QUIET = {"logger": False, "enable_progress_bar": False}
ROLLOUTS = {"rollout_steps": 5, "batch_size": 10, "hidden_sizes": [4]}


@pytest.fixture(autouse=True)
def no_simulation(monkeypatch):
    monkeypatch.setattr(IsaacLab, "running", None)
    monkeypatch.setitem(sys.modules, "jax", simulators.JAX)


def plain(keys):
    indices = count()
    return lambda: Plain(next(indices), keys)


def assert_same_columns(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours.keys() - {"action"}:
        assert torch.equal(torch.as_tensor(ours[name]), torch.as_tensor(theirs[name])), name


@pytest.mark.parametrize("fake", FAKES)
@pytest.mark.parametrize("frame_stack", [1, 3])
def test_rollouts_are_those_of_plain_envs(fake, frame_stack):
    rollouts = [
        batches_of(PPO, env, 30, ROLLOUTS, num_envs=2, frame_stack=frame_stack, **RAW)
        for env in (fake, plain(getattr(fake, "KEYS", ())))
    ]
    assert len(rollouts[0]) == 3
    for ours, theirs in zip(*rollouts, strict=True):
        assert_same_columns(ours, theirs)


@pytest.mark.parametrize("fake", FAKES)
@pytest.mark.parametrize("device", [None, "cpu"])
def test_replay_holds_the_rows_of_plain_envs(fake, device, monkeypatch):
    monkeypatch.setattr(Plain, "action_space", gym.spaces.Box(-1, 1, (1,)))
    buffers = ReplayBuffer(100, device=device), ReplayBuffer(100)
    for env, buffer in zip((fake, plain(getattr(fake, "KEYS", ()))), buffers, strict=True):
        fit(small("sac", warmup_steps=8, round_steps=4), env, 24, num_envs=2, buffer=buffer)
    assert buffers[0].num_timesteps == 24 + 6 + 4
    assert_same_columns(*(buffer.state_dict()["columns"] for buffer in buffers))


@pytest.mark.parametrize("fake", FAKES)
def test_episodes_and_statistics_are_those_of_plain_envs(fake):
    seen = []
    for env in (fake, plain(getattr(fake, "KEYS", ()))):
        data = {"num_envs": 2, "normalize_observations": True, "normalize_rewards": True}
        trainer = fit(model := small("a2c", rollout_steps=6), env, 24, **data)
        moments = model.policy.normalizer.standardizers[0].moments
        rewards = model.policy.reward_unit.deviation
        seen.append(
            [*trainer.datamodule.training_episodes.recent, moments.count, *moments.mean, *moments.variance, rewards]
        )
    assert seen[0][:5] == [3, 36, 3, 3, 36]
    assert seen[0] == pytest.approx(seen[1])


@pytest.mark.parametrize("fake", FAKES)
def test_validation_and_test_score_whole_episodes(fake):
    trainer, data = quiet_trainer(), EnvDataModule(fake, num_envs=2, total_steps=20, val_episodes=4, test_episodes=6)
    trainer.fit(PPO(**ROLLOUTS), data)
    assert trainer.callback_metrics["val/return"] == score(trainer) == (3 + 36) / 2


@pytest.mark.parametrize("fake", [ManiSkill, ManiSkillVector])
def test_success_is_the_ended_episodes_and_not_the_resets(fake):
    trainer = fit(small("a2c", rollout_steps=6), fake, 12, info_metrics={"cost": "sum"})
    assert trainer.callback_metrics["train/cost"] == trainer.callback_metrics["train/length"]
    assert trainer.callback_metrics["train/success"] == pytest.approx(3 / 5)
    assert trainer.test(trainer.lightning_module, trainer.datamodule, verbose=False)[0]["test/success"] == 0.5


@pytest.mark.parametrize(
    ("fake", "term", "mean"),
    [(IsaacLab, "Episode_Reward/time", 2.4), (Mjlab, "Episode_Reward/time", 2.4), (Playground, "reward/index", 0.5)],
)
def test_terms_become_curves_and_stale_ones_count_once(fake, term, mean):
    # Three episodes of 2 steps, and two of 3.
    trainer = fit(small("a2c", rollout_steps=7), fake, 14, num_envs=2)
    assert trainer.callback_metrics[f"env/{term}"] == pytest.approx(mean)


@pytest.mark.parametrize(
    ("settings", "target"),
    [({}, 7.3), ({"compute_final_obs": False}, 5.5), ({"is_finite_horizon": True}, 1.0)],
)
def test_a_time_out_bootstraps_from_its_final_observation_or_else_from_the_one_before(settings, target):
    (rows,) = batches_of(PPO, partial(IsaacLab, **settings), 10, ROLLOUTS, **RAW)
    # By the episode's step: 100 after a reset, 5 before the time-out, and 7 at it.
    value = torch.tensor([100.0, 0, 5, 7])[rows["observation.policy"][..., 0].long()]
    targets = value + gae(torch.ones_like(value), value, rows["terminated"], rows["valid"], 0.9, 0.95)
    assert targets[1, 2] == pytest.approx(target)


def test_a_time_out_that_also_terminates_does_not_bootstrap():
    class Both(IsaacLab):
        def _move(self, action):
            self._terminated[:] = over = super()._move(action)
            return over

    (rows,) = batches_of(PPO, Both, 10, ROLLOUTS, **RAW)
    value = torch.full_like(rows["reward"], 7)
    assert (value + gae(torch.ones_like(value), value, rows["terminated"], rows["valid"], 0.9, 1))[1, 2] == 1


class Forgetful(Reach):
    def step(self, action):
        return *super().step(action)[:4], {}


@pytest.mark.parametrize(
    ("env", "mend"), [(partial(IsaacLab, compute_final_obs=False), "cfg.compute_final_obs"), (Forgetful, "final_obs")]
)
def test_replay_refuses_an_env_that_loses_its_final_observations(env, mend):
    with pytest.raises(ConfigError, match=f"Replay needs .* {'.*'}{mend}"):
        fit(small("sac"), env, 100, num_envs=2)


def test_unbounded_actions_reach_the_env_as_they_were_drawn():
    made = []
    (rows,) = batches_of(PPO, lambda: made.append(IsaacLab()) or made[0], 10, ROLLOUTS | {"initial_std": 50.0})
    sent = torch.stack(made[0].actions, 1)
    assert torch.equal(sent.flatten(), rows["action"][rows["valid"]].flatten())
    assert sent.abs().max() > 10


@pytest.mark.parametrize("fake", [IsaacLab, Mjlab])
def test_the_envs_seeding_does_not_reach_the_learner(fake):
    draws = []
    note = LambdaCallback(
        on_validation_end=lambda *_: draws.append((torch.rand(()).item(), np.random.rand(), random.random()))
    )
    quiet_trainer(callbacks=[note]).fit(
        PPO(**ROLLOUTS), EnvDataModule(fake, total_steps=30, val_every=10, val_episodes=2)
    )
    assert [len(set(each)) for each in zip(*draws, strict=True)] == [3, 3, 3]


def test_num_envs_reaches_a_callable_that_takes_it():
    sizes = []
    data = EnvDataModule(lambda num_envs: sizes.append(num_envs) or Mjlab(num_envs), num_envs=64, total_steps=64)
    quiet_trainer().fit(small("a2c", rollout_steps=1), data)
    assert sizes == [64, 10]
    with pytest.raises(ConfigError, match="give the env's callable a num_envs argument"):
        fit(small("a2c"), lambda: Mjlab(), 64, num_envs=64)


class Alone(Mjlab):
    """Nothing shows beforehand that it allows no second copy."""

    made = 0

    def __init__(self):
        type(self).made += 1
        if self.made > 1:
            raise RuntimeError("the GPU is taken")
        super().__init__()


@pytest.mark.parametrize("kind", ["known", "raises", "cached"])
def test_borrowed_envs_leave_no_trace_of_validation_in_training(kind, caplog, monkeypatch):
    monkeypatch.setattr(Alone, "made", 0)
    cached = Mjlab()
    env = {"known": IsaacLab, "raises": Alone, "cached": lambda: cached}[kind]
    data = EnvDataModule(env, total_steps=24, val_every=8, val_episodes=2, buffer=(buffer := ReplayBuffer(100)))
    (trainer := quiet_trainer(num_sanity_val_steps=-1)).fit(small("sac", warmup_steps=8), data)
    assert "Validation borrows the training envs" in caplog.text
    rows = buffer.state_dict()["columns"]
    seen, valid = rows["observation.critic"] / 2, rows["valid"]
    # Each stretch of four steps is two episodes of env 0, and one and a cut one of env 1.
    assert seen[seen[:, 1] == 1, 0].tolist() == [0, 1, 2, 3, 0, 1] * 3
    assert rows["truncated"][valid & (seen[:, 1] == 1)].tolist() == [False, False, True, True] * 3
    assert sorted(data.training_episodes.recent) == [3] * 6 + [36] * 3
    assert trainer.callback_metrics["val/return"] == (3 + 36) / 2
    if kind == "known":
        assert IsaacLab.running.common_step_counter == 12
        assert trainer.callback_metrics["env/Episode_Reward/time"] == pytest.approx(7 / 3)


def test_borrowing_is_rare_enough_for_episodes_to_end():
    steps = []
    note = LambdaCallback(on_validation_end=lambda trainer, _: steps.append(trainer.global_step))
    quiet_trainer(callbacks=[note]).fit(PPO(**ROLLOUTS), EnvDataModule(IsaacLab, total_steps=70, val_episodes=2))
    assert steps == [30, 60, 70]


def test_a_simulator_that_is_alone_cannot_validate_on_other_settings():
    with pytest.raises(ConfigError, match=r"one simulation in a process. Leave out eval_env"):
        quiet_trainer().fit(PPO(**ROLLOUTS), EnvDataModule(IsaacLab, eval_env_kwargs={"is_finite_horizon": True}))


class SharedReach(Reach):
    cfg, common_step_counter = simulators.SimpleNamespace(sim=None), 0

    def step(self, action):
        self.common_step_counter += 1
        return super().step(action + self.common_step_counter / 100)


@pytest.mark.filterwarnings("error:The envs cannot")
@pytest.mark.parametrize(
    ("name", "env", "arguments"),
    [
        ("ppo", Reach, {"random_first_lengths": True, "recurrent": True}),
        ("ppo", SharedReach, {"random_first_lengths": True}),
        ("sac", SharedReach, {}),
        ("td3", Reach, {}),
        ("xqc", Reach, {}),
    ],
)
def test_a_resume_on_the_cpu_is_exact(name, env, arguments):
    for folder, stops in (("whole", [-1]), ("parts", [96, -1])):
        for stop in stops:
            L.seed_everything(0, verbose=False)
            data = EnvDataModule(env, num_envs=4, total_steps=192, val_every=96, val_episodes=2, frame_stack=2)
            last = f"{folder}/last.ckpt" if stop == -1 and folder == "parts" else None
            make_trainer(folder, max_steps=stop, **QUIET).fit(small(name, **arguments), data, ckpt_path=last)
    assert same_weights(*(read_checkpoint(f"{folder}/last.ckpt")["state_dict"] for folder in ("whole", "parts")))


@pytest.mark.parametrize(
    ("env", "data"),
    [
        (Reach, {}),
        ("Pendulum-v1", {"env_kwargs": {"max_episode_steps": 16}}),
        (
            lambda num_envs: gym.make_vec(
                "Pendulum-v1", num_envs, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=16
            ),
            {},
        ),
    ],
)
def test_random_first_lengths_spread_the_time_outs_and_count_in_no_figure(env, data):
    model, rollouts = PPO(rollout_steps=32, random_first_lengths=True), []
    model.learn = rollouts.extend
    trainer = fit(model, env, 64 * 32, num_envs=64, val_every=64 * 32, val_episodes=2, **data)
    truncated = rollouts[0]["truncated"][rollouts[0]["valid"]].view(64, 32)
    assert len(set(truncated.int().argmax(1).tolist())) >= 14
    assert torch.equal(truncated[:, :16], truncated[:, 16:])
    assert len(trainer.datamodule.training_episodes.recent) == 64
    assert trainer.callback_metrics["train/length"] == trainer.callback_metrics["val/length"] == 16


def test_random_first_lengths_need_a_time_limit():
    with pytest.raises(ConfigError, match="this env shows none"):
        fit(PPO(random_first_lengths=True), plain(()), 10)


@pytest.mark.parametrize(
    ("model", "steps"),
    [
        (partial(PPO, rollout_steps=16, batch_size=128, epochs=4, lr=3e-3, gamma=0.8, initial_std=0.5), 6_000),
        (partial(A2C, lr=3e-3, gamma=0.8, initial_std=0.5), 10_000),
        (partial(SAC, replay_ratio=0.1, batch_size=64, lr=1e-2, gamma=0.8, initial_entropy_coef=0.05), 3_000),
    ],
)
def test_it_learns(model, steps):
    # Doing nothing scores -8.
    assert score(fit(model(hidden_sizes=[32]), Reach, steps, test_episodes=32)) > -3


class Broken(Reach):
    def __init__(self, change, at=3):
        super().__init__(4)
        self._change, self._left = change, at

    def step(self, action):
        answer, self._left = list(super().step(action)), self._left - 1
        return answer if self._left else self._change(*answer)


def spoil(values):
    return values.index_fill(0, torch.tensor([2]), torch.nan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda seen, *rest: (spoil(seen), *rest), r"Env 2: observation\[0\] is nan \(at step 12\)"),
        (lambda seen, reward, *rest: (seen, spoil(reward), *rest), r"Env 2: reward is nan \(at step 12\)"),
        (lambda seen, *rest: (seen.to("meta"), *rest), "observation is on meta, but the env's device is cpu"),
        (lambda seen, *rest: (seen.numpy(), *rest), "observation is a ndarray"),
        (lambda seen, *rest: (seen[:3], *rest), r"has shape \(3, 2\), where \(4, 2\) belongs"),
        (lambda seen, reward, done, _, info: (seen, reward, done, info), "gave 4 values"),
    ],
)
def test_a_bad_answer_is_named(change, message):
    with pytest.raises((EnvError, NonFiniteError), match=message):
        fit(PPO(**ROLLOUTS), partial(Broken, change), 40)


def test_a_fault_that_shows_at_the_rounds_end_takes_the_round_back_and_is_survived_the_second_time():
    def run(path=None):
        env = partial(Broken, lambda seen, *rest: (spoil(seen), *rest), at=8)
        (trainer := make_trainer("run", **QUIET)).fit(
            PPO(**ROLLOUTS), EnvDataModule(env, total_steps=60, val_every=0), ckpt_path=path
        )
        return trainer.global_step

    with pytest.raises(NonFiniteError):
        run()
    assert read_checkpoint("run/last.ckpt")["global_step"] == 20
    with pytest.warns(UserWarning, match="goes on with new episodes"):
        assert run("run/last.ckpt") == 60


def test_weights_that_are_not_numbers_are_blamed_and_never_saved():
    class Diverging(PPO):
        def transform_batch(self, batch):
            return batch | {"reward": batch["reward"] * (torch.nan if self.steps == 60 else 1)}

    trainer = make_trainer("run", checkpoint_every=40, log_every_n_steps=1000, **QUIET)
    with pytest.raises(NonFiniteError, match=r"loss/total.* became NaN"):
        trainer.fit(Diverging(**ROLLOUTS), EnvDataModule(Reach, num_envs=4, total_steps=200, val_every=0))
    assert read_checkpoint("run/last.ckpt")["global_step"] == 40


class Undeclared(Reach):
    def __init__(self):
        super().__init__()
        del self.episode_length_buf


class ForRslRl:
    num_actions, get_observations, episode_length_buf = 1, None, None


@pytest.mark.parametrize(
    ("env", "data", "message"),
    [
        (partial(IsaacLab, device="meta"), {}, "The env's tensors are on meta, but the model trains on cpu"),
        (Undeclared, {}, "must say how it resets"),
        (ForRslRl, {}, "made for rsl_rl.* Return the env that it wraps"),
        (Reach, {"action_repeat": 2}, "Set them in the vector env itself"),
    ],
)
def test_a_contract_that_cannot_be_met_is_refused(env, data, message):
    with pytest.raises(ConfigError, match=message):
        fit(PPO(**ROLLOUTS), env, 10, **data)


def test_a_batch_of_one_made_into_a_single_env_is_one():
    class Single(gym.Wrapper):
        observation_space, action_space = simulators.SEEN, simulators.UNBOUNDED

        def reset(self, **arguments):
            return self.env.reset(**arguments)[0][0].numpy(), {}

        def step(self, action):
            return *(each[0].numpy().copy() for each in self.env.step(torch.from_numpy(action)[None])[:4]), {}

    assert fit(PPO(**ROLLOUTS), lambda: Single(ManiSkill(1)), 15, num_envs=3).datamodule.recent_return == 3


def test_masks_on_the_device_are_obeyed():
    class Masked(Reach):
        def __init__(self):
            super().__init__(8)
            self.single_action_space = gym.spaces.Discrete(3, start=4)

        def _info(self):
            self._legal = torch.randint(3, (8,))
            return {"action_mask": torch.eye(3)[self._legal]}

        def reset(self, **arguments):
            return super().reset(**arguments)[0], self._info()

        def step(self, action):
            reward, (seen, _, *flags, info) = action == self._legal + 4, super().step(0)
            return seen, reward, *flags, info | self._info()

    assert fit(small("dqn", epsilon_fraction=1.0), Masked, 160).datamodule.recent_return == 16


def test_rows_are_picked_alike_on_a_cpu_and_on_a_device():
    flags, chosen, others = torch.tensor([True, False]), {"seen": torch.ones(2, 2)}, {"seen": torch.zeros(2, 2)}
    # A column that only one side has takes the path of a device.
    for extra in ({}, {"new": torch.ones(2)}):
        assert _where(flags, chosen | extra, others)["seen"].tolist() == [[1, 1], [0, 0]]


def test_collecting_runs_no_more_python_for_more_envs():
    def calls(num_envs):
        counted, model = [], PPO(rollout_steps=20, hidden_sizes=[4], random_first_lengths=True)
        model.learn = list
        watch = LambdaCallback(
            on_train_start=lambda *_: sys.settrace(
                lambda frame, *_: trace if "rl_lightning" in frame.f_code.co_filename else None
            ),
            on_train_end=lambda *_: sys.settrace(None),
        )

        def trace(*_):
            counted.append(1)
            return trace

        env = partial(type("Scoring", (Reach,), {"step": step}), num_envs)
        quiet_trainer(callbacks=[watch], log_every_n_steps=10**9).fit(
            model, EnvDataModule(env, total_steps=40 * num_envs, val_every=0, normalize_rewards=True)
        )
        return len(counted)

    def step(self, action):
        *answer, info = Reach.step(self, action)
        return *answer, info | {"success": answer[3]}

    assert calls(2048) < calls(256) + 500


class Shifted(gym.Wrapper):
    def __init__(self, env, how):
        super().__init__(env)
        self._how = how

    def _shift(self, seen):
        return {key: each.add_(100) if self._how == "in place" else each + 100 for key, each in seen.items()}

    def reset(self, **arguments):
        return self._shift(self.env.reset(**arguments)[0]), {}

    def step(self, action):
        seen, *outcome, info = self.env.step(action)
        if self._how == "finals too" and "final_obs" in info:
            info = info | {"final_obs": self._shift(info["final_obs"])}
        return self._shift(seen), *outcome, info


@pytest.mark.parametrize(("how", "last"), [("finals too", 103), ("copies", 102), ("in place", 102)])
def test_final_observations_that_a_wrapper_missed_are_not_mixed_in(how, last, recwarn):
    (rows,) = batches_of(PPO, lambda: Shifted(IsaacLab(), how), 10, ROLLOUTS, **RAW)
    assert rows["observation.policy"][1, 3].tolist() == [last, 101]
    assert any("not the final ones" in str(each.message) for each in recwarn) == (last == 102)


def test_a_wrapper_that_changes_nothing_keeps_the_final_observations():
    (rows,) = batches_of(PPO, lambda: gym.wrappers.OrderEnforcing(IsaacLab()), 10, ROLLOUTS, **RAW)
    assert rows["observation.policy"][1, 3].tolist() == [3, 1]


def test_a_failed_round_keeps_the_curriculum_where_the_round_began():
    class Failing(SharedReach):
        def step(self, action):
            seen, *rest = super().step(action)
            return spoil(seen) if self.common_step_counter == 13 else seen, *rest

    data, counts = partial(EnvDataModule, num_envs=4, total_steps=60, val_every=0, replay_on_resume=False), []
    with pytest.raises(NonFiniteError):
        make_trainer("run", **QUIET).fit(PPO(**ROLLOUTS), data(Failing))
    note = LambdaCallback(
        on_train_start=lambda trainer, _: counts.extend(trainer.datamodule.call("common_step_counter"))
    )
    with pytest.warns(UserWarning, match="cannot be restored"):
        quiet_trainer(callbacks=[note]).fit(PPO(**ROLLOUTS), data(SharedReach), ckpt_path="run/last.ckpt")
    assert counts == [10]


def test_a_few_episodes_are_spread_over_a_large_simulator():
    quiet_trainer().fit(model := PPO(**ROLLOUTS), EnvDataModule(IsaacLab, num_envs=8, total_steps=40, val_episodes=2))
    assert [(each["episode"], each["return"]) for each in model.episodes] == [(0, 3), (1, 83)]


def test_envs_that_only_look_like_simulators_are_read_as_they_are():
    def single(num_envs=1):
        sizes.append(num_envs)
        return type("Alike", (Plain,), {"get_observations": None, "num_actions": 1})(0)

    def arrays():
        env = gym.vector.SyncVectorEnv([partial(Plain, 0)] * 3, autoreset_mode="SameStep")
        env.device = "cpu"
        return env

    sizes = []
    for env in (single, arrays):
        assert fit(PPO(**ROLLOUTS), env, 15, num_envs=3).datamodule.recent_return == 3
    assert sizes[-3:] == [1, 1, 1]


def test_rollout_refuses_a_batch():
    with pytest.raises(ConfigError, match="rollout plays one env"):
        rollout(Mjlab, "random")
