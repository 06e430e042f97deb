"""Makes a stock Trainer count environment steps.

A run is one epoch. `global_step`, `max_steps`, `val_check_interval`, `log_every_n_steps` and every logger's step
all mean environment steps. Lightning offers no hook for that, so this file, and no other, writes its internal
counters; `tests/runtime/test_clock.py` pins what they do.
"""

import logging
import math
import sys
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from rl_lightning import ranks
from rl_lightning.errors import EnvError, NonFiniteError, RankError

log = logging.getLogger(__name__)

_DEFAULT_LOG_INTERVAL = 50
# That default is stretched to this, as far as it leaves a curve so many points. MLflow spends 0.2 ms on each value.
_WANTED_LOG_INTERVAL, _FEWEST_POINTS, _MOST_POINTS = 1000, 80, 250


def lift_epoch_limits(trainer: Trainer) -> None:
    """Call before the fit starts, which is when Lightning would choose limits of its own."""
    loop = trainer.fit_loop
    if loop.max_epochs is None:
        loop.max_epochs = -1
    if loop.min_epochs is None:
        loop.min_epochs = 0
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        # Its number counts rounds, through `limit_train_batches`.
        loop.epoch_loop.max_steps = -1
    # A second `fit` would otherwise reuse the first one's loaders, whose envs are closed.
    loop._combined_loader = loop.epoch_loop.val_loop._combined_loader = None


def show_steps(trainer: Trainer, steps: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    loop.manual_optimization.optim_step_progress.total.completed = steps
    loop._batches_that_stepped = steps


class StepClock:
    """Counts a fit's steps, and tells the Trainer when to validate, log and stop.

    Attributes:
        log_due: Curves get a point after the current round.
        validation_due: Validation follows the current round.
    """

    def __init__(self, trainer: Any, total_steps: int, val_every: int) -> None:
        self._trainer = trainer
        self.total_steps, self.steps = total_steps, 0
        self.log_due = self.validation_due = False
        self._last_step = total_steps if trainer.max_steps == -1 else min(total_steps, trainer.max_steps)
        names = ("val_check_interval", "check_val_every_n_epoch", "log_every_n_steps", "limit_val_batches")
        self._users: dict[str, Any] = {name: getattr(trainer, name, 1.0) for name in (*names, "num_sanity_val_steps")}
        trainer.num_sanity_val_steps = 0

        self.validate_every(val_every)
        self._log_every = self._users["log_every_n_steps"]
        if self._log_every == _DEFAULT_LOG_INTERVAL:
            wanted = min(_WANTED_LOG_INTERVAL, self._last_step // _FEWEST_POINTS)
            self._log_every = max(self._log_every, wanted, self._last_step // _MOST_POINTS)

        show_steps(trainer, 0)
        self._trainer.log_every_n_steps = False
        by_time = self._trainer._val_check_time_interval is not None
        self._by_steps = not by_time and not self._trainer.fast_dev_run
        self.validates = bool(trainer.limit_val_batches) and (self._val_every > 0 or by_time)
        if self.validates:
            # This also tells EarlyStopping and ModelCheckpoint to act after each validation.
            self._trainer.check_val_every_n_epoch = None
        else:
            self._trainer.limit_val_batches = 0

    def validate_every(self, steps: int) -> None:
        """The Trainer's `val_check_interval` wins, if it has one."""
        interval = self._users["val_check_interval"]
        if isinstance(interval, int) or interval != 1.0:
            steps = interval if isinstance(interval, int) else math.ceil(interval * self.total_steps)
        self._val_every = steps

    @property
    def steps_left(self) -> int:
        return max(0, self._last_step - self.steps)

    @property
    def progress(self) -> float:
        """The share of `total_steps` that is done, which is what schedules follow."""
        return min(1.0, self.steps / max(1, self.total_steps))

    def validate_untrained(self) -> None:
        """Lightning's sanity check, in full and once the run can be saved. It chooses and stops nothing."""
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop.val_loop
        if not self._users["num_sanity_val_steps"] or not self.steps_left or self.steps:
            return
        trainer.num_sanity_val_steps, loop.restarting = math.inf, False
        try:
            with isolate_rng():
                trainer._run_sanity_check()
        except (EnvError, NonFiniteError, RankError) as error:
            if not ranks.failed_together(error):
                raise
            if not isinstance(error, RankError):
                log.warning(f"The validation at step 0 failed, and training goes on without it. {error}")
            loop._on_evaluation_model_train()
            loop.batch_progress.reset()
            trainer._logger_connector.reset_results()
            trainer.training = True

    def start_at(self, steps: int) -> None:
        self.steps = steps
        show_steps(self._trainer, steps)

    def advance(self, steps: int) -> None:
        """Call once a round is collected, before the Trainer sees it."""
        before, trainer = self.steps, self._trainer
        self.start_at(steps)
        if not isinstance(trainer.log_every_n_steps, bool):
            # The clock writes only true and false there, so this number is the user's.
            self._log_every = self._users["log_every_n_steps"] = trainer.log_every_n_steps

        def due(interval: int) -> bool:
            return interval > 0 and (steps // interval > before // interval or not self.steps_left)

        self.log_due = due(self._log_every)
        self.validation_due = self.validates and self._by_steps and due(self._val_every)
        trainer.log_every_n_steps = self.log_due
        if self._by_steps:
            trainer.val_check_batch = 1 if self.validation_due else sys.maxsize
        if not self.steps_left:
            self.stop()

    @property
    def needs_trainer(self) -> bool:
        """The Trainer has something to do after the current round."""
        return self.log_due or self.validation_due or self._trainer.should_stop

    def stop(self) -> None:
        self._trainer.should_stop = True

    def release(self) -> None:
        """Give the Trainer its settings back."""
        show_steps(self._trainer, self.steps)
        for name, value in self._users.items():
            setattr(self._trainer, name, value)
