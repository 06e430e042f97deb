"""A real process, stopped by real signals, with the real MLflow store."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
from mlflow import MlflowClient

from rl_lightning import make_trainer
from rl_lightning.runtime.checkpoint import read_checkpoint
from tests.probes import Drift
from tests.support import same_weights, small, small_data


class Signalling(Drift):
    """Signals its own process at the step that the environment variable names."""

    steps = 0

    def step(self, action):
        self.steps += 1
        name, _, step = os.environ.get("SIGNAL_AT", "").partition(":")
        if str(self.steps) == step:
            os.kill(os.getpid(), signal.Signals[name])
        return super().step(action)


def command_line(arguments, signal_at=""):
    command = [sys.executable, "-m", "rl_lightning", *arguments]
    return subprocess.run(command, env=os.environ | {"SIGNAL_AT": signal_at}, capture_output=True, text=True)


def the_run():
    client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("rl-lightning").experiment_id])
    return client, run


def test_one_run_survives_ctrl_c_sigterm_and_sigkill():
    start = shlex.split(
        f"fit --model ppo --model.rollout_steps 20 --model.epochs 1 --data.env {__name__}:Signalling "
        "--data.val_every 0 --data.total_steps 200 --checkpoint_every 40"
    )
    result = command_line([*start, "--run_dir", "my run"], "SIGINT:25")
    assert (result.returncode, result.stderr) == (130, "")
    assert read_checkpoint("my run/last.ckpt")["global_step"] == 40
    assert the_run()[1].info.status == "KILLED"

    program, *again = shlex.split(result.stdout.splitlines()[-1])
    assert program == "rl-lightning"
    # Resuming replays the 17 steps of the open episode first.
    assert command_line(again, f"SIGTERM:{17 + 5}").returncode == 143
    assert read_checkpoint("my run/last.ckpt")["global_step"] == 60
    assert command_line(again, "SIGKILL:90").returncode == -signal.SIGKILL
    assert read_checkpoint("my run/last.ckpt")["global_step"] == 120

    result = command_line([*again, "--data.total_steps", "300"])
    assert (result.returncode, result.stderr) == (0, "")
    client, run = the_run()
    assert (run.info.status, run.info.run_name) == ("FINISHED", "my run")
    assert {60, 300} < {point.step for point in client.get_metric_history(run.info.run_id, "train/return")}
    assert "200 -> 300" in [value for name, value in run.data.tags.items() if "total_steps" in name]
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"config.yaml", "best.ckpt"}

    assert (
        command_line(
            [*start, "--data.total_steps", "300", "--run_dir", "straight", "--trainer.logger", "false"]
        ).returncode
        == 0
    )
    assert same_weights(*(read_checkpoint(f"{folder}/last.ckpt")["state_dict"] for folder in ("my run", "straight")))


class Impatient(L.Callback):
    def __init__(self, presses):
        self.presses = presses

    def on_train_batch_start(self, *args):
        for _ in range(self.presses):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("presses", "saved_step"), [(1, 10), (2, 0)])
def test_from_python_a_second_ctrl_c_stops_at_once_and_handlers_come_back(presses, saved_step, capsys):
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(SystemExit) as stopped:
        make_trainer("run", logger=False, callbacks=[Impatient(presses)]).fit(
            small("a2c"), small_data("a2c", env=lambda: Drift())
        )
    assert stopped.value.code == 130
    assert read_checkpoint("run/last.ckpt")["global_step"] == saved_step
    assert ("trainer.fit(model, data, ckpt_path='run/last.ckpt')" in capsys.readouterr().out) == (presses == 1)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before
