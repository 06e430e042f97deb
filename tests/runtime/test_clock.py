"""It is real Lightning: the stock Trainer, its options and its callbacks, all counting environment steps."""

import csv
import time
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger

from rl_lightning import A2C, PPO, ConfigError, EnvDataModule, load_policy
from rl_lightning.networks.layers import EnsembleLinear
from rl_lightning.runtime.clock import StepClock
from tests.probes import Constant
from tests.support import SMALL, quiet_trainer, rollout_return, same_weights, small, small_data


class Steps(L.Callback):
    def __init__(self):
        self.rounds, self.validations = [], []

    def on_train_batch_end(self, trainer, *args):
        self.rounds.append(trainer.global_step)

    def on_validation_end(self, trainer, model):
        self.validations.append(trainer.global_step)


def run(total_steps=100, val_every=30, model=None, extra=(), **trainer_arguments):
    """Rounds of 10 steps."""
    steps = Steps()
    trainer = quiet_trainer(callbacks=[steps, *extra], **trainer_arguments)
    data = EnvDataModule(Constant, num_envs=2, total_steps=total_steps, val_every=val_every, val_episodes=1)
    trainer.fit(model or A2C(lr=0.5, lr_schedule="linear", hidden_sizes=[4]), data)
    return trainer, steps


def curves(logger):
    found = {}
    for row in csv.DictReader((Path(logger.log_dir) / "metrics.csv").read_text().splitlines()):
        for name, value in row.items():
            if value:
                found.setdefault(name, {})[int(row["step"])] = float(value)
    return found


@pytest.mark.parametrize(
    ("arguments", "last", "validations"),
    [
        ({}, 100, [30, 60, 90, 100]),
        ({"total_steps": 95, "val_every": 25}, 100, [30, 50, 80, 100]),
        ({"val_every": None}, 100, list(range(10, 101, 10))),
        ({"val_every": 0}, 100, []),
        ({"limit_val_batches": 0}, 100, []),
        ({"max_steps": 45}, 50, [30, 50]),
        ({"max_epochs": 1}, 100, [30, 60, 90, 100]),
        ({"val_check_interval": 70}, 100, [70, 100]),
        ({"val_check_interval": 0.5}, 100, [50, 100]),
        ({"val_check_interval": {"hours": 1}}, 100, [100]),
        ({"fast_dev_run": True}, 10, [10]),
        ({"fast_dev_run": 3}, 30, [30]),
        ({"limit_train_batches": 2, "max_epochs": 2}, 40, [30]),
        ({"limit_train_batches": 2}, 100, [30, 60, 90, 100]),
    ],
)
def test_limits_and_intervals_count_steps(arguments, last, validations):
    trainer, steps = run(**arguments)
    assert steps.rounds == list(range(10, last + 1, 10))
    assert (trainer.global_step, steps.validations) == (last, validations)


def test_no_steps_at_all():
    trainer, steps = run(total_steps=0)
    assert (trainer.global_step, steps.rounds, trainer.state.finished) == (0, [], True)


def test_max_time():
    started = time.monotonic()
    trainer, steps = run(total_steps=10**9, val_every=None, model=A2C(compile=False), max_time={"seconds": 1})
    assert 1 <= time.monotonic() - started < 30
    assert steps.validations == [trainer.global_step]


@pytest.mark.parametrize(("min_steps", "last"), [(None, 60), (80, 80)])
def test_early_stopping(min_steps, last):
    stopping = callbacks.EarlyStopping("val/return", mode="max", patience=1)
    assert run(extra=[stopping], min_steps=min_steps)[0].global_step == last


def test_model_checkpoint_by_metric_and_by_steps():
    best = callbacks.ModelCheckpoint("best", "{step}", monitor="val/return", mode="max")
    periodic = callbacks.ModelCheckpoint("all", "{step}", every_n_train_steps=40, save_top_k=-1)
    trainer, _ = run(extra=[best, periodic], enable_checkpointing=True)
    assert (Path(best.best_model_path).name, best.best_model_score) == ("step=30.ckpt", 5)
    assert sorted(path.name for path in Path("all").iterdir()) == ["step=40.ckpt", "step=80.ckpt"]
    _, steps = run(total_steps=0)
    resumed = quiet_trainer(callbacks=[steps])
    model = A2C(lr=0.5, lr_schedule="linear", hidden_sizes=[4])
    resumed.fit(model, EnvDataModule(Constant, num_envs=2, total_steps=100), ckpt_path="all/step=40.ckpt")
    assert steps.rounds == list(range(50, 101, 10))
    assert same_weights(model, trainer.lightning_module)


def test_every_curve_has_steps_on_its_axis():
    class Logging(A2C):
        def on_train_batch_end(self, *args):
            self.log("train/own", float(self.steps))

    logger, model = CSVLogger("."), Logging(lr=0.5, lr_schedule="linear")
    trainer, _ = run(model=model, extra=[callbacks.LearningRateMonitor()], logger=logger, log_every_n_steps=40)
    trainer.test(model, trainer.datamodule, verbose=False)
    found = curves(logger)
    assert found["lr-RMSprop"] == pytest.approx({0: 0.5, 40: 0.35, 80: 0.15, 100: 0.05})
    assert found["train/own"] == {40: 40, 80: 80, 100: 100}
    assert found["train/return"] == {40: 5, 80: 5, 100: 5}
    assert list(found["val/return"]) == [30, 60, 90, 100]
    assert found["test/return"] == {100: 5}
    assert {"loss/actor", "loss/critic", "train/entropy", "train/grad_norm", "speed/steps_per_second"} < set(found)
    assert (trainer.log_every_n_steps, trainer.check_val_every_n_epoch) == (40, 1)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("precision", "dtype"), [("64-true", torch.float64), ("bf16-mixed", torch.bfloat16)])
def test_precision(name, precision, dtype):
    dtypes = set()

    class Watch(L.Callback):
        def on_train_start(self, trainer, model):
            for layer in (module for module in model.modules() if isinstance(module, torch.nn.Linear | EnsembleLinear)):
                layer.register_forward_hook(
                    lambda _, inputs, output: dtypes.add(output.dtype) if output.requires_grad else None
                )

    model = small(name, **{"recurrent": True} if name == "ppo" else {})
    trainer = quiet_trainer(precision=precision, callbacks=[Watch()])
    trainer.fit(model, small_data(name, val_every=50, normalize_observations=True, frame_stack=2))
    assert dtypes == {dtype}
    trainer.save_checkpoint("model.ckpt")
    policy = load_policy("model.ckpt")
    assert rollout_return(policy, small_data(name)) == pytest.approx(
        rollout_return(model.policy, small_data(name)), rel=0.01
    )


def test_hooks_around_the_optimiser_see_the_gradients():
    norms = []

    class Norms(L.Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            norms.append(torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item())

    run(total_steps=40, model=A2C(max_grad_norm=0.01), extra=[Norms()])
    assert norms == pytest.approx([0.01] * 4, rel=1e-3)


class Backward(L.Callback):
    def on_before_backward(self, *args):
        pass


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"gradient_clip_val": 1}, "gradient_clip_val.*max_grad_norm"),
        ({"accumulate_grad_batches": 2}, "accumulate_grad_batches"),
        ({"overfit_batches": 1}, "overfit_batches"),
        ({"check_val_every_n_epoch": 2}, "check_val_every_n_epoch.*val_every"),
        ({"min_steps": 101}, "min_steps"),
        ({"precision": "bf16-true"}, "precision"),
        ({"extra": [callbacks.StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging"),
        ({"extra": [callbacks.GradientAccumulationScheduler({0: 2})]}, "GradientAccumulationScheduler"),
        ({"extra": [callbacks.LearningRateFinder()]}, "LearningRateFinder"),
        ({"extra": [callbacks.ModelCheckpoint(every_n_train_steps=15)]}, "such as 20"),
        ({"extra": [callbacks.ModelCheckpoint(train_time_interval=1)]}, "checkpoint_minutes"),
        ({"extra": [Backward()]}, "Backward.on_before_backward"),
    ],
)
def test_what_cannot_work_is_refused_by_name(arguments, name):
    with pytest.raises(ConfigError, match=name):
        run(enable_checkpointing=True, **arguments)


def test_fitting_again_continues_the_same_model_and_restarts_for_another():
    make = partial(small, "ppo", clip_range_schedule="constant")
    L.seed_everything(0)
    straight = make()
    quiet_trainer().fit(straight, small_data("ppo"))
    L.seed_everything(0)
    model, data, steps = make(), small_data("ppo", total_steps=48, val_every=48), Steps()
    trainer = quiet_trainer(callbacks=[steps])
    trainer.fit(model, data)
    data.total_steps = 96
    trainer.fit(model, data)
    assert same_weights(model, straight)
    trainer.fit(make(), data)
    assert (steps.rounds, steps.validations) == (list(range(16, 97, 16)) * 2, [48, 96] * 2)


def test_another_kind_of_data_is_refused():
    with pytest.raises(ConfigError, match="Pass the Trainer an EnvDataModule"):
        quiet_trainer(max_epochs=1).fit(PPO(), [1, 2])


@pytest.mark.parametrize(("total", "points"), [(1_000, 20), (8_000, 80), (100_000, 100), (1_000_000, 250)])
def test_the_default_log_interval_is_stretched(total, points):
    clock, due = StepClock(quiet_trainer(log_every_n_steps=50), total, val_every=0), 0
    for steps in range(50, total + 1, 50):
        clock.advance(steps)
        due += clock.log_due
    assert due == points
