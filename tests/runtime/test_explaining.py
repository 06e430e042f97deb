"""A run says what it is, has a baseline, and names what goes wrong."""

import io
import subprocess
import sys
import time

import gymnasium as gym
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from mlflow import MlflowClient

from rl_lightning import DQN, PPO, ConfigError, EnvDataModule, make_trainer
from rl_lightning.runtime.coordinator import RunCoordinator
from tests.probes import Constant, Mimic, small_hunt
from tests.support import quiet_trainer, same_weights, small, small_data


def test_a_command_answers_before_its_imports():
    start = time.monotonic()
    with subprocess.Popen([sys.executable, "-m", "rl_lightning", "fit"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"rl-lightning ")
        seconds = time.monotonic() - start
        process.kill()
    assert seconds < 1


def test_the_opening_lines_and_the_baseline_reach_mlflow(capsys):
    trainer = make_trainer("a")
    trainer.fit(small("ppo"), small_data("ppo", val_every=48))
    lines = capsys.readouterr().out.splitlines()
    assert lines[:4] == [
        f"PPO on CartPole-v1 (gymnasium {gym.__version__})",
        "  Observes observation: vector [4]",
        "  Acts in  Discrete(2)",
        f"  Network  {2 * (4 * 8 + 8) + 8 * 2 + 2 + 8 + 1} weights",
    ]
    client = MlflowClient(trainer.logger.store.uri)
    tags = client.get_run(trainer.logger.run_id).data.tags
    assert tags["mlflow.note.content"].splitlines()[:4] == [f"    {line}" for line in lines[:4]]
    assert tags["env_version.gymnasium"] == gym.__version__
    assert [point.step for point in client.get_metric_history(trainer.logger.run_id, "val/return")] == [0, 48, 96]


def test_a_run_that_would_not_gain_from_compiling_still_counts_its_updates(capsys):
    model = small("qmix", warmup_steps=16, replay_ratio=0.25)
    trainer = make_trainer(logger=False, callbacks=LambdaCallback(on_train_batch_end=_stop))
    trainer.fit(model, small_data("qmix", total_steps=1_000_016))
    assert "and about 250,000 updates" in capsys.readouterr().out
    assert not any(update.compiled for update in model.updates.values())


def _stop(trainer, *_):
    trainer.should_stop = True


def test_the_baseline_changes_no_weight_and_stops_nothing():
    models, steps = [], []
    for baseline in (0, 2):
        L.seed_everything(0, verbose=False)
        look = LambdaCallback(on_validation_end=lambda _, model: steps.append((model.steps, len(model.episodes))))
        stop = EarlyStopping("val/return", mode="max", stopping_threshold=0)
        trainer = quiet_trainer(num_sanity_val_steps=baseline, callbacks=[look, stop])
        trainer.fit(model := small("ppo"), small_data("ppo", val_every=48, val_episodes=7))
        models.append(model)
    assert steps == [(48, 7), (0, 7), (48, 7)]
    assert same_weights(*models)


def test_a_baseline_that_fails_is_reported_and_changes_nothing(caplog):
    failures, models = [OSError("offline")], []

    class Late(Constant):
        def step(self, action):
            if failures:
                raise failures.pop()
            return super().step(action)

    for folder in "ab":
        L.seed_everything(0, verbose=False)
        models.append(small("ppo", encoder=torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout())))
        trainer = make_trainer(folder, logger=False)
        trainer.fit(models[-1], small_data("ppo", env=Constant, eval_env=Late, val_every=48))
        assert trainer.callback_metrics["val/return"] == 5
    assert caplog.text.count("step 0 failed, and training goes on without it. Env 0 raised OSError: offline") == 1
    assert same_weights(*models)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"warmup_steps": 96}, r"warmup_steps \(96\) takes all"), ({"replay_ratio": 0.001}, "at this replay_ratio")],
)
def test_a_budget_with_no_update_is_refused_before_its_first_step(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        (trainer := quiet_trainer()).fit(small("dqn", **arguments), small_data("dqn"))
    assert trainer.global_step == 0
    quiet_trainer().fit(small("dqn", **arguments), small_data("dqn", total_steps=0))


def test_a_default_warm_up_gives_way_to_a_short_budget(caplog):
    (trainer := quiet_trainer()).fit(DQN(), small_data("dqn", total_steps=40))
    assert {float(each["step"]) for each in trainer.optimizers[0].state.values()} == {5}
    assert "warms up for 20" in caplog.text
    trainer.save_checkpoint("short.ckpt")
    (trainer := quiet_trainer()).fit(DQN(), small_data("dqn", total_steps=120), ckpt_path="short.ckpt")
    assert {float(each["step"]) for each in trainer.optimizers[0].state.values()} == {25}


def test_an_envs_own_names_confuse_neither_curves_nor_a_narrow_terminal(monkeypatch):
    class Portfolio(gym.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"entropy": 1e5}

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    trainer, data = make_trainer("θ", logger=False), {"wrappers": [Portfolio], "info_metrics": {"entropy": "last"}}
    trainer.fit(small("ppo"), small_data("ppo", env=Constant, **data))
    assert trainer.callback_metrics["train/info_entropy"] == 1e5
    assert trainer.callback_metrics["train/entropy"] < 1


def test_a_run_that_never_had_a_sample_does_not_finish(capsys):
    data = EnvDataModule(small_hunt, num_envs=8, total_steps=8, val_every=0)
    with pytest.raises(ConfigError, match="makes no update: no episode has ended"):
        make_trainer("a", logger=False).fit(small("qmix", warmup_steps=0), data)
    assert "Finished" not in capsys.readouterr().out


class Unpaid(Constant):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.0, *rest


def biased(pick, bias):
    return LambdaCallback(on_train_start=lambda _, model: torch.nn.init.constant_(pick(model), bias))


def last_bias(model):
    return [weight for name, weight in model.policy.named_parameters() if "bias" in name and "critic" not in name][-1]


def ppo():
    return PPO(rollout_steps=64, batch_size=256, epochs=2, hidden_sizes=[8], lr=1e-2)


@pytest.mark.parametrize(
    ("make_model", "env", "callback", "findings"),
    [
        (ppo, Mimic, None, []),
        (ppo, Constant, None, ["It is no better than at step 0"]),
        (ppo, Unpaid, None, ["No reward other than 0", "It is no better"]),
        (ppo, lambda: Constant(length=10**6), None, ["No episode has ended in 192 steps"]),
        (ppo, lambda: Constant(continuous=True), biased(last_bias, 30), ["Actions are stuck", "It is no better"]),
        (ppo, Constant, biased(lambda model: last_bias(model)[:1], 30), ["Entropy is gone", "It is no better"]),
        (lambda: DQN(round_steps=64), Constant, biased(last_bias, 1e4), ["Values are diverging", "It is no better"]),
    ],
)
def test_it_names_what_goes_wrong(make_model, env, callback, findings, capsys, caplog):
    L.seed_everything(0, verbose=False)
    trainer = make_trainer("a", logger=False, callbacks=callback)
    validates = not any("episode has" in each for each in findings)
    trainer.fit(
        make_model(), EnvDataModule(env, num_envs=4, total_steps=768, val_every=256 * validates, val_episodes=20)
    )
    found, closing = RunCoordinator.of(trainer).diagnosis.findings, capsys.readouterr().out.partition("Finished")[2]
    assert [text[: len(start)] for text, start in zip(found, findings, strict=True)] == findings
    assert closing.count("Note:") == len(findings)
    assert ("target network has moved only 0 times" in closing) == isinstance(trainer.lightning_module, DQN)
    assert all(start[:14] in closing and caplog.text.count(start[:14]) == 1 for start in findings)


@pytest.mark.parametrize(("env", "is_stalled"), [(Constant, True), (Mimic, False)])
def test_without_validation_the_first_training_episodes_are_the_baseline_after_a_resume_too(env, is_stalled):
    L.seed_everything(0, verbose=False)
    for ckpt_path, max_steps in ((None, 256), ("a/last.ckpt", -1)):
        trainer = make_trainer("a", logger=False, max_steps=max_steps)
        trainer.fit(ppo(), EnvDataModule(env, num_envs=4, total_steps=2048, val_every=0), ckpt_path=ckpt_path)
    assert ["its training episodes" in each for each in RunCoordinator.of(trainer).diagnosis.findings] == [
        True
    ] * is_stalled
