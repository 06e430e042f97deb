import errno
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.loggers.logger import DummyLogger
from mlflow import MlflowClient

from rl_lightning import PPO, CheckpointError, ConfigError, EnvDataModule, EnvError, NonFiniteError, make_trainer
from rl_lightning.runtime import checkpoint
from rl_lightning.runtime.checkpoint import read_checkpoint
from rl_lightning.runtime.ending import ENDING_TAG
from tests.probes import Constant, Flaky
from tests.support import RECORDED, SHORT, SMALL, same_weights, small, small_data


def throw(error):
    raise error


ACTS = {
    "raise": lambda: throw(RuntimeError("snapped")),
    "exit": lambda: sys.exit(0),
    "pipe": lambda: throw(BrokenPipeError()),
    "full": lambda: throw(OSError(errno.ENOSPC, "No space left on device")),
    **{name: lambda name=name: os.kill(os.getpid(), getattr(signal, name)) for name in ("SIGHUP", "SIGTERM", "SIGINT")},
}
ENDINGS = [
    *(("env", act) for act in ("raise", "exit", "SIGHUP")),
    *(("eval_env", act) for act in ("raise", "exit", "SIGTERM")),
    *((hook, "raise") for hook in ("on_train_batch_start", "on_train_batch_end", "on_validation_end")),
    ("on_train_batch_end", "pipe"),
    ("on_train_batch_start", "SIGINT"),
    ("logger", "raise"),
    ("disk", "full"),
]


class Fuse:
    """Goes off once, the first time that its place is passed at or after its step."""

    place = trainer = None

    @classmethod
    def passes(cls, place):
        if place == cls.place and cls.trainer.global_step >= cls.step:
            cls.place, cls.fired_at = None, cls.trainer.global_step
            ACTS[cls.act]()


class Wired(gym.Wrapper):
    place = "env"

    def step(self, action):
        Fuse.passes(self.place)
        return self.env.step(action)


class WiredEvaluation(Wired):
    place = "eval_env"


class WiredLogger(DummyLogger):
    def log_metrics(self, metrics, step=None):
        if "train/lr" in metrics and "speed/steps_per_second" in metrics:
            Fuse.passes("logger")


@pytest.fixture(autouse=True)
def wiring(monkeypatch):
    monkeypatch.setattr(Fuse, "place", None)
    save = torch.save
    monkeypatch.setattr(checkpoint.torch, "save", lambda *args: (Fuse.passes("disk"), save(*args)))
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


def fit(name, folder, resume=False, **arguments):
    L.seed_everything(0, verbose=False)
    hooks = {place: lambda *_, place=place: Fuse.passes(place) for place, _ in ENDINGS if place.startswith("on_")}
    arguments = {"logger": WiredLogger(), "log_every_n_steps": 8, "enable_progress_bar": False} | arguments
    Fuse.trainer = make_trainer(folder, callbacks=[LambdaCallback(**hooks)], **arguments)
    more = {"demonstrations": RECORDED / "pendulum-v0"} if name == "diffusion" else {}
    data = small_data(
        name,
        env=SMALL[name][2],
        wrappers=[Wired],
        eval_wrappers=[WiredEvaluation],
        total_steps=(6 if name == "diffusion" else 48) * len(ENDINGS),
        val_every=2 if name == "diffusion" else 16,
        val_episodes=1,
        env_kwargs={"max_episode_steps": 5},
        **more,
    )
    Fuse.trainer.fit(small(name), data, ckpt_path=f"{folder}/last.ckpt" if resume else None)


@pytest.mark.parametrize("name", ["ppo", "sac", "diffusion"])
def test_no_ending_loses_a_round_or_changes_the_result(name):
    rng, stride = random.Random(name), 6 if name == "diffusion" else 48
    fit(name, "straight", log_every_n_steps=1)
    endings = [each for each in rng.sample(ENDINGS, len(ENDINGS)) if (name, each[0]) != ("diffusion", "env")]
    for number, (Fuse.place, Fuse.act) in enumerate(endings):
        ending, Fuse.step = (Fuse.place, Fuse.act), number * stride + rng.randrange(1, stride // 2)
        # Only a best.ckpt that is due would be written otherwise.
        often = {"checkpoint_every": 1} if Fuse.place == "disk" else {}
        with pytest.raises((RuntimeError, SystemExit, OSError, CheckpointError)) as caught:
            fit(name, "broken", resume=number > 0, log_every_n_steps=1, **often)
        assert Fuse.place is None, ending
        assert read_checkpoint("broken/last.ckpt")["global_step"] >= Fuse.fired_at, ending
        if Fuse.act.startswith("SIG"):
            assert caught.value.code == 128 + getattr(signal, Fuse.act)
        elif "env" in ending[0]:
            assert isinstance(caught.value, EnvError)
    fit(name, "broken", resume=True)
    for file in ("last.ckpt", "best.ckpt"):
        straight, broken = (read_checkpoint(Path(folder, file)) for folder in ("straight", "broken"))
        assert straight["global_step"] == broken["global_step"]
        assert same_weights(straight["state_dict"], broken["state_dict"])


@pytest.mark.parametrize(("act", "status", "cause"), [("raise", "FAILED", "snapped"), ("SIGHUP", "KILLED", "SIGHUP")])
def test_the_mlflow_run_ends_with_the_cause(act, status, cause, capsys):
    Fuse.place, Fuse.act, Fuse.step = "env", act, 32
    with pytest.raises((EnvError, SystemExit)):
        fit("ppo", "run", logger=True)
    client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert run.info.status == status
    assert cause in run.data.tags[ENDING_TAG]
    assert "run/last.ckpt" in capsys.readouterr().out


def test_a_validation_that_fails_again_is_not_tried_a_third_time():
    steps = []
    for attempt in range(3):
        Fuse.place, Fuse.act, Fuse.step = "eval_env", "raise", 1
        with pytest.raises(EnvError, match="in a val episode"):
            fit("ppo", "run", resume=attempt > 0)
        steps.append(Fuse.fired_at)
    assert steps == [16, 16, 32]


def train(*callbacks, model=None, ckpt_path=None, trainer=None, **data):
    trainer = make_trainer("run", logger=False, callbacks=list(callbacks), **trainer or {})
    trainer.fit(model or small("ppo"), small_data("ppo", **data), ckpt_path=ckpt_path)
    return trainer


def at(step, act):
    return lambda trainer, model, *_: trainer.global_step == step and act(model)


def test_half_a_round_is_saved_beside_the_last_checkpoint_and_says_so(caplog):
    with pytest.raises(KeyError):
        train(LambdaCallback(on_before_optimizer_step=at(48, lambda _: throw(KeyError()))))
    assert [read_checkpoint(f"run/{name}.ckpt")["global_step"] for name in ("last", "interrupted")] == [0, 48]
    assert train(ckpt_path="run/interrupted.ckpt").global_step == 96
    assert "middle of a round" in caplog.text


def test_weights_that_are_not_finite_replace_no_checkpoint():
    spoil = at(48, lambda model: next(model.parameters()).data.fill_(torch.inf))
    with pytest.raises(NonFiniteError, match="nothing is saved"):
        train(LambdaCallback(on_train_batch_end=spoil), trainer={"checkpoint_every": 16})
    assert read_checkpoint("run/last.ckpt")["global_step"] == 32


def test_a_run_whose_disk_stays_full_is_saved_on_another(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fill = at(48, lambda _: Path("run/.last.ckpt.partial").mkdir())
    with pytest.raises(CheckpointError, match="Cannot write"):
        train(LambdaCallback(on_train_batch_end=fill), trainer={"checkpoint_every": 16})
    (rescued,) = tmp_path.glob("rl-lightning-*/last.ckpt")
    assert read_checkpoint(rescued)["global_step"] == 48


def test_a_run_goes_on_when_its_output_is_closed(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        monkeypatch.setattr(sys, "stdout", closed)
        assert train().global_step == 96


@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_that_crashes_now_and_then_takes_one_resume(workers):
    data = {"env": Flaky, "total_steps": 480, "num_env_workers": workers}
    with pytest.raises(EnvError, match="diverged"):
        train(**data)
    with pytest.warns(UserWarning, match="goes on with new episodes"):
        assert train(ckpt_path="run/last.ckpt", **data).global_step == 480


def test_an_env_that_always_crashes_still_ends_the_run():
    class Broken(Constant):
        def step(self, action):
            raise RuntimeError("no licence")

    with pytest.raises(EnvError):
        train(env=Broken)
    with pytest.warns(UserWarning, match="failed before"), pytest.raises(EnvError, match="no licence"):
        train(env=Broken, ckpt_path="run/last.ckpt")


class Scripted(PPO):
    scores = {}  # noqa: RUF012

    def on_validation_epoch_end(self):
        self.log("score", float(self.scores.get(self.global_step, 0)))


def scored(scores, *callbacks, **arguments):
    model, trainer = Scripted(**SMALL["ppo"][1], hidden_sizes=[8]), {"monitor": "score", "checkpoint_every": 16}
    model.scores = scores
    train(*callbacks, model=model, trainer=trainer, val_every=16, **arguments)
    return {path.name: read_checkpoint(path)["global_step"] for path in Path("run").glob("best*")}


def test_an_older_checkpoint_does_not_forget_a_later_best():
    scored({64: 500}, LambdaCallback(on_train_batch_end=at(48, lambda _: os.link("run/last.ckpt", "early.ckpt"))))
    Path("early.ckpt").replace("run/last.ckpt")
    assert scored({48: 11, 80: 12}, ckpt_path="run/last.ckpt") == {"best.ckpt": 64}


def test_a_best_that_was_scored_in_another_way_is_kept_beside_the_new_one():
    scored({32: 500}, total_steps=48)
    assert scored({80: 12}, ckpt_path="run/last.ckpt", **SHORT) == {"best-32.ckpt": 32, "best.ckpt": 80}


class Curriculum(L.Callback):
    def __init__(self, level, pace):
        self.level, self.pace = level, pace

    def on_train_batch_end(self, *_):
        self.level += self.pace

    def state_dict(self):
        return {"level": self.level, "pace": self.pace}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_callbacks_new_setting_wins_and_its_progress_is_kept():
    train(Curriculum(0, 1), EarlyStopping("val/return", patience=50), total_steps=48, val_every=48)
    callbacks = Curriculum(0, 10), EarlyStopping("val/return", patience=100)
    train(*callbacks, ckpt_path="run/last.ckpt", val_every=48)
    assert (callbacks[0].level, callbacks[1].patience) == (3 + 30, 100)


def test_a_callbacks_misspelt_monitor_is_refused_before_training():
    with pytest.raises(ConfigError, match="Did you mean 'val/return'"):
        make_trainer(logger=False, callbacks=[EarlyStopping("val_return")]).fit(small("ppo"), EnvDataModule(Constant))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["ppo", "sac", "diffusion"])
def test_a_resumed_run_lets_go_of_its_checkpoint(name):
    make_trainer("run", logger=False, max_steps=48).fit(small(name), small_data(name))
    maps = []
    look = LambdaCallback(on_train_end=lambda *_: maps.append(Path("/proc/self/maps").read_text()))
    make_trainer(logger=False, callbacks=[look]).fit(small(name), small_data(name), ckpt_path="run/last.ckpt")
    assert str(Path("run/last.ckpt").resolve()) not in maps[0]
