"""Makes the ranks of any Trainer stop, validate, save and answer signals together, and only between rounds.

Lightning lets each rank decide alone, which hangs the others. It has no hook that comes after every callback, hence a
subclass of its loop; `tests/runtime/test_distributed.py` pins what that relies on.
"""

from itertools import compress
from typing import Any

from lightning import Trainer
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

from rl_lightning import ranks
from rl_lightning.errors import ConfigError
from rl_lightning.runtime.cluster import requeue_signal
from rl_lightning.runtime.hooks import find_callback
from rl_lightning.runtime.keeper import RunKeeper
from rl_lightning.runtime.signals import StopSignals

NO_SPAWNING = (
    "The Trainer option strategy cannot work: ddp_spawn, ddp_fork and ddp_notebook train in other processes, and "
    "bring back neither the networks nor the run. Use ddp, from a script or the command line."
)


def keep_in_step(trainer: Trainer) -> None:
    """Call before the Trainer runs. One rank with no scheduler above it and no run folder is left as it is."""
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise ConfigError(NO_SPAWNING)
    if trainer.world_size > 1 or requeue_signal(trainer) or find_callback(trainer, RunKeeper):
        trainer._signal_connector = StopSignals(trainer)
        # The loop already holds the Trainer's limits and counters, so it cannot be replaced.
        trainer.fit_loop.epoch_loop.__class__ = _LockstepLoop


class _LockstepLoop(_TrainingEpochLoop):
    _validates = False

    def _broadcast_sigterm_tensor(self) -> None:
        """It passes on only rank 0's signal, and swallows the error of a lost rank."""

    def on_run_start(self, data_fetcher: Any) -> None:
        """A run that ended before a validation was over begins with it. If that fails too, it is not tried again."""
        super().on_run_start(data_fetcher)
        rounds: Any = self.trainer.train_dataloader
        if rounds.clock.validation_due:
            rounds.before_first()
            self._validates = True
            try:
                super().on_advance_end(data_fetcher)
            except Exception:
                rounds.clock.validation_due = False
                raise
            rounds.clock.validation_due = False

    def on_advance_end(self, data_fetcher: Any) -> None:
        signals: Any = self.trainer._signal_connector
        rounds: Any = self.trainer.train_dataloader
        # A rank that wants to stop, or whose timer is up, wants to validate.
        saves, reasons = self._agree(signals, validates=super()._should_check_val_fx(data_fetcher))
        if reasons and signals.keeper:
            signals.answer(reasons[0])
        super().on_advance_end(data_fetcher)
        rounds.clock.validation_due = False
        if self._validates:
            saves, reasons = self._agree(signals, validates=False)
        if reasons:
            signals.answer(reasons[0])
        if saves:
            signals.keeper.save_last(self.trainer)

    def _agree(self, signals: StopSignals, validates: bool) -> tuple[bool, list[Any]]:
        """The ranks pool their wishes. Returns whether to save, and the signals that any of them has received."""
        trainer, received = self.trainer, [reason == signals.received for reason in signals.reasons]
        saves = signals.keeper is not None and signals.keeper.is_due(trainer.global_step)
        pooled = ranks.total([trainer.should_stop, validates, saves, *received]).astype(bool).tolist()
        trainer.should_stop, self._validates, saves, *received = pooled
        return saves, list(compress(signals.reasons, received))

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self._validates
