import sys

import lightning as L
import pytest
import torch

from rl_lightning import ConfigError, StepProgressBar
from rl_lightning.runtime import progress


class Clock:
    now = 0.0


class Rounds(L.LightningModule):
    """Each batch is two steps and takes a second."""

    def __init__(self, clock, fail_at=None):
        super().__init__()
        self.automatic_optimization = False
        self.clock, self.fail_at = clock, fail_at
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, index):
        if self.global_step == self.fail_at:
            self.print("giving up")
            raise RuntimeError("broken")
        self.optimizers().step()
        self.optimizers().step()
        self.clock.now += 1
        data = self.trainer.datamodule
        if self.global_step > 20:
            data.recent_return = self.global_step / 4
            self.log("kl", 0.125, prog_bar=True)
            self.log("hidden", 1.0)
        self.trainer.should_stop = self.global_step >= data.total_steps

    def validation_step(self, batch, index):
        self.log("val/return", 1234.5 + self.global_step, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Budget(L.LightningDataModule):
    recent_return = None

    def __init__(self, total_steps):
        super().__init__()
        self.total_steps = total_steps

    def train_dataloader(self):
        return range(1000)

    def val_dataloader(self):
        return range(1)


@pytest.fixture
def fit(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now)

    def fit(total_steps, bar=None, ckpt_path=None, fail_at=None, **options):
        trainer = L.Trainer(
            callbacks=[bar or StepProgressBar()],
            max_epochs=2,
            val_check_interval=15,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            **options,
        )
        trainer.fit(Rounds(clock, fail_at), Budget(total_steps), ckpt_path=ckpt_path)
        return trainer

    return fit


def test_plain_lines_come_every_ten_seconds_and_at_the_end(fit, capsys):
    fit(50)
    assert capsys.readouterr().out.split("\n") == [
        "20/50 steps  2 steps/s  00:15 left",
        "40/50 steps  return 10  val/return 1,264  kl 0.125  2 steps/s  00:05 left",
        "50/50 steps  return 12.5  val/return 1,284  kl 0.125  2 steps/s  took 00:25",
        "",
    ]


def test_a_lower_max_steps_is_the_total(fit, capsys):
    fit(50, max_steps=10)
    assert capsys.readouterr().out == "10/10 steps  2 steps/s  took 00:05\n"


def test_speed_after_a_resume_counts_only_new_steps(fit, capsys):
    fit(10).save_checkpoint("last.ckpt")
    capsys.readouterr()
    fit(20, StepProgressBar(interval=1), ckpt_path="last.ckpt")
    first = capsys.readouterr().out.splitlines()[0]
    assert first.startswith("12/20 steps")
    assert first.endswith("  2 steps/s  00:04 left")


def test_a_budget_of_nothing(fit, capsys):
    fit(0)
    assert capsys.readouterr().out.startswith("2/0 steps")


def test_a_terminal_gets_one_line_that_is_redrawn(fit, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    fit(10)
    out = capsys.readouterr().out
    assert out.count("\n") == 1
    assert "\r4/10 steps  2 steps/s  00:03 left" in out
    assert out.split("\r")[-1].startswith("10/10 steps")


def test_an_exception_leaves_the_terminal_on_a_new_line(fit, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with pytest.raises(RuntimeError, match="broken"):
        fit(10, fail_at=4)
    out = capsys.readouterr().out
    assert "\rgiving up\n" in out
    assert out.endswith("\n")


def test_a_disabled_bar_is_silent(fit, capsys):
    """Lightning disables it on every rank but the first."""
    bar = StepProgressBar()
    bar.disable()
    fit(30, bar)
    assert capsys.readouterr().out == ""


def test_a_negative_interval_is_refused():
    with pytest.raises(ConfigError, match="interval"):
        StepProgressBar(interval=-1)
