"""Run folders, what is written to them, and what happens when that fails."""

import csv
import errno
import itertools
import os
import pickle
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import yaml

from rl_lightning import (
    CheckpointError,
    ConfigError,
    EnvDataModule,
    NonFiniteError,
    ReplayBuffer,
    load_policy,
    make_trainer,
)
from rl_lightning.runtime import keeper
from rl_lightning.runtime.checkpoint import FORMAT, read_checkpoint
from tests.probes import Counter, Faulty
from tests.support import quiet_trainer, small, small_data


def train(run_dir="run", name="a2c", data=None, ckpt_path=None, **arguments):
    trainer = make_trainer(run_dir, logger=False, enable_progress_bar=False, accelerator="cpu", **arguments)
    trainer.fit(small(name), small_data(name, **data or {}), ckpt_path=ckpt_path)
    return trainer


def step_of(path):
    return read_checkpoint(path)["global_step"]


class SavedSteps(L.Callback):
    def __init__(self):
        self.steps = []

    def on_save_checkpoint(self, trainer, *args):
        self.steps.append(trainer.global_step)


def test_last_is_written_at_the_start_by_steps_and_at_the_end():
    saved = SavedSteps()
    train(checkpoint_every=35, callbacks=[saved], data={"val_every": 40})
    assert saved.steps == [0, 40, 70, 100]


def test_last_is_written_by_time(monkeypatch):
    saved, seconds = SavedSteps(), itertools.count(step=25)
    monkeypatch.setattr(keeper, "time", type("Clock", (), {"monotonic": seconds.__next__}))
    monkeypatch.setattr("rl_lightning.runtime.rounds._SHARED_SECONDS", 0)
    train(checkpoint_minutes=1, callbacks=[saved])
    assert saved.steps == [0, 30, 60, 90, 100]


class Shrinking(Counter):
    """After the one at step 0, its second episode is the longest and its third the shortest."""

    def reset(self, **arguments):
        self.length = [5, 4, 9, 2][len(self.seeds) % 4]
        return super().reset(**arguments)


@pytest.mark.parametrize(("arguments", "step"), [({}, 50), ({"monitor": "val/cost", "monitor_mode": "min"}, 80)])
def test_any_figure_can_choose_best(arguments, step):
    train(data={"env": Shrinking, "val_every": 25, "val_episodes": 1, "info_metrics": {"cost": "sum"}}, **arguments)
    assert (step_of("run/best.ckpt"), step_of("run/last.ckpt")) == (step, 100)


def test_a_resumed_run_remembers_its_best():
    data = {"env": Shrinking, "val_every": 20, "val_episodes": 1}
    train(data=data, max_steps=80)
    train(None, data=data, ckpt_path="run/last.ckpt")
    assert (step_of("run/best.ckpt"), step_of("run/last.ckpt")) == (40, 100)


def test_an_unknown_monitor_is_refused_before_a_folder_is_made():
    with pytest.raises(ConfigError, match="Did you mean 'val/return'"):
        train(monitor="val/retrun")
    assert not Path("run").exists()


def test_best_holds_no_buffer_and_cannot_be_resumed():
    train(name="dqn", data={"env": "ALE/Pong-v5", "atari": True, "total_steps": 24, "buffer": ReplayBuffer(100)})
    assert "run" not in read_checkpoint("run/best.ckpt")["rl_lightning"]
    assert Path("run/last.ckpt").stat().st_size - Path("run/best.ckpt").stat().st_size > 16 * 84 * 84
    with pytest.raises(CheckpointError, match=r"resume from last\.ckpt.*--init_from"):
        train(None, "dqn", {"env": "ALE/Pong-v5", "atari": True, "buffer": ReplayBuffer(100)}, "run/best.ckpt")


def test_testing_and_loading_a_policy_never_read_the_buffer():
    train(name="dqn")
    checkpoint = torch.load("run/last.ckpt", weights_only=True)
    checkpoint["rl_lightning"]["run"]["ranks"][0]["data"]["feed"]["buffer"] = torch.zeros(2**26)
    torch.save(checkpoint, "large.ckpt")
    del checkpoint
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_megabytes()
    load_policy("large.ckpt")
    quiet_trainer().test(small("dqn"), small_data("dqn"), ckpt_path="large.ckpt", verbose=False)
    assert peak_megabytes() - before < 64


def peak_megabytes():
    return next(int(line.split()[1]) for line in Path("/proc/self/status").open() if "VmHWM" in line) / 1024


def test_each_test_writes_a_row_per_episode_and_keeps_the_earlier_ones():
    trainer = train(data={"env": Counter, "info_metrics": {"cost": "max"}})
    for _ in range(2):
        trainer.test(trainer.lightning_module, trainer.datamodule, ckpt_path="best", verbose=False)
    rows = list(csv.DictReader(Path("run/test_episodes.csv").read_text().splitlines()))
    assert [row | {"seed": ""} for row in rows] == [
        {"episode": episode, "seed": "", "return": "6.0", "length": "3", "success": "1.0", "cost": "1.5"}
        for episode in "01"
    ]
    assert Path("run/test_episodes-2.csv").exists()


def test_runs_never_share_a_folder():
    folders = {train(None, name="a2c").checkpoint_callback.run_dir for _ in range(3)}
    assert len(folders) == 3
    assert all(folder.name.startswith("a2c-CartPole-v1-") and (folder / "last.ckpt").exists() for folder in folders)
    first, second, _ = folders
    before = (first / "last.ckpt").read_bytes()
    for ckpt_path in (None, second / "last.ckpt"):
        with pytest.raises(ConfigError, match="already holds a run"):
            train(first, ckpt_path=ckpt_path)
    assert (first / "last.ckpt").read_bytes() == before


def test_the_same_trainer_does_not_overwrite_its_earlier_run():
    trainer = train()
    with pytest.raises(ConfigError, match="already holds a run"):
        trainer.fit(small("a2c"), small_data("a2c"))


def test_an_earlier_checkpoint_branches_off_and_never_overwrites_later_ones():
    train(max_steps=20)
    shutil.copy("run/last.ckpt", "run/early.ckpt")
    train(None, ckpt_path="run/last.ckpt")
    with pytest.raises(ConfigError, match=r"reached step 100.*new run_dir"):
        train(None, ckpt_path="run/early.ckpt")
    train("branch", ckpt_path="run/early.ckpt", max_steps=50)
    assert [step_of(path) for path in ("run/early.ckpt", "run/last.ckpt", "branch/last.ckpt")] == [20, 100, 50]


def test_a_damaged_buffer_stops_a_resume_but_not_the_policy():
    train(name="dqn")
    buffer = read_checkpoint("run/last.ckpt")["rl_lightning"]["run"]["ranks"][0]["data"]["feed"]["buffer"]
    zero_out(Path("run/last.ckpt"), buffer["columns"]["observation"])
    assert load_policy("run/last.ckpt").act([0, 0, 0, 0]) in (0, 1)
    with pytest.raises(CheckpointError, match="a checksum fails"):
        train(None, "dqn", ckpt_path="run/last.ckpt")


def zero_out(path, tensor):
    content = tensor.numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(content, bytes(len(content))))


def test_the_datamodule_is_never_built_from_a_file():
    train(data={"total_steps": 0})
    with pytest.raises(ConfigError, match="pass ckpt_path to the Trainer"):
        EnvDataModule.load_from_checkpoint("run/last.ckpt")


def test_a_name_stays_inside_the_runs_folder():
    trainer = make_trainer(name="../../a b; rm", logger=False)
    trainer.fit(small("a2c"), small_data("a2c", total_steps=0))
    assert trainer.checkpoint_callback.run_dir.parent == Path("runs")


def test_a_run_cannot_be_resumed_while_it_is_running():
    class Intruder(L.Callback):
        refused = False

        def on_train_end(self, trainer, model):
            with pytest.raises(ConfigError, match="Another process is running"):
                train(None, ckpt_path="run/last.ckpt")
            self.refused = True

    intruder = Intruder()
    train(callbacks=[intruder])
    assert intruder.refused


def test_a_moved_folder_is_resumed_in_place_and_a_stray_checkpoint_in_a_new_one():
    train(max_steps=50)
    Path("run").rename("moved")
    shutil.copy("moved/last.ckpt", "last.ckpt")
    Path("config.yaml").write_text("mine: true")
    train(None, ckpt_path="moved/last.ckpt")
    assert step_of("moved/last.ckpt") == 100
    assert train(None, ckpt_path="last.ckpt").checkpoint_callback.run_dir.parent == Path("runs")
    assert (step_of("last.ckpt"), Path("config.yaml").read_text()) == (50, "mine: true")


def test_the_config_describes_a_run_made_in_python():
    train(name="dqn", data={"env": Counter, "env_kwargs": {"length": 4}}, checkpoint_every=50)
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["model"]["class_path"], config["model"]["init_args"]["n_step"]) == ("rl_lightning.DQN", 3)
    assert (config["data"]["env"], config["data"]["env_kwargs"]) == ("tests.probes:Counter", {"length": 4})
    assert config["data"]["buffer"]["init_args"]["capacity"] == 1_000_000
    assert config["checkpoint_every"] == 50


def test_nan_from_an_env_leaves_the_last_good_checkpoint():
    with pytest.raises(NonFiniteError, match="at step 66"):
        train(data={"env": partial(Faulty, at=33)}, checkpoint_every=10)
    checkpoint = read_checkpoint("run/last.ckpt")
    assert checkpoint["global_step"] == 60
    assert all(value.isfinite().all() for value in checkpoint["state_dict"].values())


def test_a_full_disk_is_loud_and_keeps_the_previous_checkpoint():
    trainer = train(max_steps=50)
    before, limits = Path("run/last.ckpt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(
            CheckpointError, match=r"Cannot write run/last\.ckpt: File too large.*previous file is intact"
        ):
            trainer.save_checkpoint("run/last.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert Path("run/last.ckpt").read_bytes() == before
    assert not list(Path("run").glob("*.partial"))


def test_a_missing_permission_is_loud_with_the_stock_trainer_too(monkeypatch):
    def refuse(*args):
        raise PermissionError(errno.EACCES, "Permission denied")

    trainer = quiet_trainer()
    trainer.fit(small("a2c"), small_data("a2c"))
    # Tests may run as root, whom no file mode stops.
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(CheckpointError, match="Permission denied"):
        trainer.save_checkpoint("model.ckpt")


def test_a_folder_that_cannot_be_made_fails_before_training():
    Path("file").touch()
    with pytest.raises(CheckpointError, match="Cannot write to file/run"):
        train("file/run")


def test_state_that_could_never_be_loaded_is_refused_when_it_is_saved():
    class Hoarder(L.Callback):
        def state_dict(self):
            return {"level": np.float64(1)}

    with pytest.raises(CheckpointError, match=r"\['level'\] is a float64"):
        train(callbacks=[Hoarder()])


class Payload:
    def __reduce__(self):
        return open, ("executed", "w")


def newer(path):
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["rl_lightning"] |= {"format": FORMAT + 1, "version": "9.0"}
    torch.save(checkpoint, path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (newer, "newer rl-lightning 9.0.*Upgrade"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: path.write_text("model: ppo"), "not an rl-lightning checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps(Payload())), "not an rl-lightning checkpoint"),
        (lambda path: torch.save({"state_dict": {}}, path), "another program wrote it"),
        (lambda path: torch.save({"rl_lightning": Payload()}, path), "could run code"),
        (
            lambda path: zero_out(path, read_checkpoint(path)["state_dict"]["policy.network.critic.head.0.weight"]),
            "checksum",
        ),
        (lambda path: torch.save({"rl_lightning": {"format": 1}}, path), "it lacks config"),
        (Path.unlink, "No such file"),
    ],
)
def test_a_file_that_cannot_be_opened_says_why(spoil, message):
    train(data={"total_steps": 0})
    spoil(Path("run/last.ckpt"))
    with pytest.raises(CheckpointError, match=message):
        load_policy("run/last.ckpt")
    with pytest.raises(CheckpointError, match=message):
        quiet_trainer().fit(small("a2c"), small_data("a2c"), ckpt_path="run/last.ckpt")
    assert not Path("executed").exists()
