import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch

from rl_lightning import CheckpointError, ConfigError, ReplayBuffer
from rl_lightning.envs import journal
from rl_lightning.runtime.checkpoint import read_checkpoint
from tests.conftest import ROOT
from tests.probes import Counter, Drift
from tests.runtime.resume_cases import SLOW, cases
from tests.support import quiet_trainer, same_weights, small, small_data


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Every quick or every slow case, straight and interrupted twice, with each resume in a new process."""
    root = tmp_path_factory.mktemp("resume")
    for legs in ("straight=-1 stopped=45", "stopped=125", "stopped=-1"):
        command = [sys.executable, "-m", "tests.runtime.resume_cases", request.param, *legs.split()]
        result = subprocess.run(
            command, cwd=root, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert "cannot be restored" not in result.stderr
    return root


@pytest.mark.parametrize(
    ("runs", "case"),
    [("quick", case) for case in cases() if case not in SLOW] + [("slow", case) for case in sorted(SLOW)],
    indirect=["runs"],
    scope="module",
)
def test_a_run_interrupted_twice_ends_with_the_weights_of_a_straight_one(runs, case):
    straight, stopped = (read_checkpoint(runs / folder / case / "last.ckpt") for folder in ("straight", "stopped"))
    assert straight["global_step"] == stopped["global_step"] >= 200
    assert same_weights(straight["state_dict"], stopped["state_dict"])
    assert straight["optimizer_states"][0]["state"][0]["step"] == stopped["optimizer_states"][0]["state"][0]["step"] > 0
    assert stopped["rl_lightning"]["run"]["compiled"] == case.endswith("compiled")


def stop_at(steps, name, callbacks=(), model_arguments=None, **data_arguments):
    trainer = quiet_trainer(max_steps=steps, callbacks=list(callbacks))
    trainer.fit(small(name, **model_arguments or {}), small_data(name, **data_arguments))
    trainer.save_checkpoint("half.ckpt")


def resume(name, model_arguments=None, **data_arguments):
    trainer = quiet_trainer()
    trainer.fit(small(name, **model_arguments or {}), small_data(name, **data_arguments), ckpt_path="half.ckpt")
    return trainer


def test_a_larger_budget_extends_a_run_and_leaves_its_checkpoint_alone():
    L.seed_everything(0)
    straight = small("sac")
    quiet_trainer().fit(straight, small_data("sac", total_steps=200))
    L.seed_everything(0)
    stop_at(-1, "sac", total_steps=100)
    before = Path("half.ckpt").read_bytes()
    assert same_weights(resume("sac", total_steps=200).lightning_module, straight)
    assert Path("half.ckpt").read_bytes() == before


def test_schedules_stretch_over_a_larger_budget():
    stop_at(-1, "a2c", total_steps=100)
    trainer = quiet_trainer(max_steps=150)
    trainer.fit(small("a2c", lr=1), small_data("a2c", total_steps=200), ckpt_path="half.ckpt")
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.25


def test_an_explicit_learning_rate_wins_in_the_restored_optimiser():
    stop_at(48, "ppo")
    optimizer = resume("ppo", {"lr": 0.001}).optimizers[0]
    assert optimizer.param_groups[0]["lr"] == 0.001
    assert {state["step"].item() for state in optimizer.state.values()} == {96 / 8 * 2}


def test_a_setting_that_a_resuming_script_forgets_is_named(caplog):
    stop_at(48, "ppo", model_arguments={"gamma": 0.5})
    resume("ppo", {"gamma": 0.5}, total_steps=64)
    assert "other settings" not in caplog.text
    resume("ppo", total_steps=64)
    assert "with other settings: model.gamma was 0.5 and is 0.99." in caplog.text


def test_a_change_enters_the_history_once_steps_are_taken_under_it():
    stop_at(-1, "ppo", model_arguments={"gamma": 0.5}, total_steps=48)
    for _ in range(2):
        (trainer := resume("ppo", total_steps=48)).save_checkpoint("half.ckpt")
        assert trainer.lightning_module.origin["history"] == []
    origin = resume("ppo", total_steps=96).lightning_module.origin
    assert origin["settings"]["model.gamma"] == "0.99"
    assert "gamma=0.5" in origin["history"][0]


def test_a_run_that_the_command_line_resumes_as_it_was_keeps_its_settings(cli, caplog):
    stop_at(
        48,
        "dqn",
        model_arguments={"gamma": 1, "activation": torch.nn.ReLU, "encoder": torch.nn.Linear(4, 8)},
        buffer=None,
    )
    cli("fit --ckpt_path half.ckpt --trust_checkpoint --run_dir run --trainer.logger false")
    before, after = (read_checkpoint(path)["rl_lightning"] for path in ("half.ckpt", "run/last.ckpt"))
    assert after["steps"] > before["steps"]
    assert after["origin"]["history"] == []
    assert after["origin"]["settings"].items() >= before["origin"]["settings"].items()
    assert "other settings" not in caplog.text


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("dqn", {"model_arguments": {"hidden_sizes": [9]}}, "Keep the saved hidden_sizes"),
        ("dqn", {"model_arguments": {"n_step": 1}}, "window"),
        ("dqn", {"buffer": ReplayBuffer(500)}, "capacity"),
        ("dqn", {"env": "Acrobot-v1"}, "differ in their observations"),
        ("dqn", {"frame_stack": 2}, "frame_stack=1"),
        ("dqn", {"seed": 7}, "data.seed was None"),
        ("dqn", {"clip_rewards": True}, "data.clip_rewards was None"),
        ("ppo", {}, "holds a run of DQN"),
    ],
)
def test_a_change_that_cannot_win_is_refused(name, arguments, message):
    stop_at(48, "dqn")
    with pytest.raises((CheckpointError, ConfigError), match=message):
        resume(name, **arguments)


class Unrepeatable(Counter):
    def _observe(self):
        return np.float32([1000 * np.random.default_rng().integers(1, 1000) + self.time])


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({"env": partial(Unrepeatable, 50)}, {}, "other observations"),
        ({"replay_on_resume": False}, {}, "replay_on_resume is off"),
        ({}, {"replay_on_resume": False}, "replay_on_resume is off"),
        ({}, {"num_envs": 3}, "num_envs changed"),
    ],
)
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_an_env_that_cannot_be_restored_is_truncated_with_one_warning(name, before, after, cause):
    before = {"env": partial(Counter, 50), "frame_stack": 2, "total_steps": 80} | before
    stop_at(48, name, **before)
    with pytest.warns(UserWarning, match=cause) as warned:
        trainer = resume(name, **before | after)
    assert sum("cannot be restored" in str(warning.message) for warning in warned) == 1
    assert trainer.global_step >= 80
    if name == "dqn":
        batch = trainer.datamodule.buffer.sample(2000)
        time = batch["observation"][:, :, -1, 0] % 100
        assert (np.diff(time) == batch["valid"][:, :-1]).all()
        assert set(time[batch["truncated"]]) == {23}


def test_real_hardware_is_never_sent_old_actions_but_keeps_its_own_state():
    stop_at(48, "ppo", env=Drift, num_envs=1, replay_on_resume=False)
    env = Drift()
    env.step = None
    with pytest.warns(UserWarning, match="closed as truncated"):
        resume("ppo", env=lambda: env, num_envs=1, total_steps=48, replay_on_resume=False)
    assert env.level == 3 + 1


def test_an_endless_episode_is_not_recorded_for_ever(monkeypatch):
    monkeypatch.setattr(journal, "MAX_JOURNAL_STEPS", 10)
    stop_at(48, "ppo", env=partial(Counter, 1000))
    with pytest.warns(UserWarning, match="too long"):
        resume("ppo", env=partial(Counter, 1000))


def test_a_change_to_an_env_that_cannot_be_saved_is_named():
    class Meddle(L.Callback):
        def on_train_start(self, trainer, model):
            trainer.datamodule.call("close")

    stop_at(16, "ppo", [Meddle()])
    with pytest.warns(UserWarning, match=r"through close\(\) is not in the checkpoint"):
        resume("ppo")


def test_an_env_state_that_is_not_data_is_refused_at_the_start():
    class Opaque(Drift):
        def state_dict(self):
            return {"space": gym.spaces.Discrete(2)}

    with pytest.raises(Exception, match=r"state_dict\(\) cannot be saved: a Discrete"):
        stop_at(0, "ppo", env=Opaque)


def test_a_starting_value_cannot_change_on_resume():
    stop_at(48, "sac")
    with pytest.raises(ConfigError, match=r"model\.initial_entropy_coef was 1\.0"):
        resume("sac", {"initial_entropy_coef": 0.1})


def test_a_subclassed_datamodule_still_gets_its_state():
    stop_at(48, "dqn")
    data = small_data("dqn")
    data.__class__ = type("Renamed", (type(data),), {})
    quiet_trainer(max_steps=48).fit(small("dqn"), data, ckpt_path="half.ckpt")
    assert data.buffer.num_timesteps >= 48


def test_double_precision_resumes_exactly():
    def train(max_steps, ckpt_path=None):
        L.seed_everything(0)
        trainer = quiet_trainer(precision="64-true", max_steps=max_steps)
        trainer.fit(small("ppo", recurrent=True), small_data("ppo", normalize_observations=True), ckpt_path=ckpt_path)
        trainer.save_checkpoint("half.ckpt")
        return trainer.lightning_module

    straight = train(-1)
    train(48)
    resumed = train(-1, "half.ckpt")
    assert same_weights(resumed, straight)
    assert resumed.dtype == torch.float64
