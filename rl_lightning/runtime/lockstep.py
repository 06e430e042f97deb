"""Makes the ranks of any Trainer stop, validate and answer signals together, and only between rounds.

Lightning lets each rank decide alone, and runs collectives and saves inside its signal handlers: the first hangs the
other ranks, and the second saves half a round. It has no hook that comes after every callback, hence a subclass of
its loop; `tests/runtime/test_distributed.py` pins what that relies on.
"""

import signal
from types import FrameType
from typing import Any

from lightning import Trainer
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.exceptions import SIGTERMException

from rl_lightning import ranks
from rl_lightning.errors import ConfigError
from rl_lightning.runtime.cluster import requeue_signal

NO_SPAWNING = (
    "The Trainer option strategy cannot work: ddp_spawn, ddp_fork and ddp_notebook train in other processes, and "
    "bring back neither the networks nor the run. Use ddp, from a script or the command line."
)


def keep_in_step(trainer: Trainer) -> None:
    """Call before the Trainer runs. One rank with no scheduler above it is left as it is."""
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise ConfigError(NO_SPAWNING)
    if trainer.world_size > 1 or requeue_signal(trainer):
        trainer._signal_connector = _DeferredSignals(trainer)
        # The loop already holds the Trainer's limits and counters, so it cannot be replaced.
        trainer.fit_loop.epoch_loop.__class__ = _LockstepLoop


class _DeferredSignals(_SignalConnector):
    is_terminated = is_preempted = False

    def _sigterm_notifier_fn(self, signum: Any, _: FrameType) -> None:
        if self.trainer.state.fn != "fit":
            raise SystemExit(128 + signum)
        self.is_terminated = True

    def _slurm_sigusr_handler_fn(self, signum: Any, _: FrameType) -> None:
        self.is_preempted = True

    def requeue(self) -> None:
        """Lightning's own save and requeue, whose checkpoint it finds again when the job restarts."""
        number = requeue_signal(self.trainer) or signal.SIGTERM
        super()._slurm_sigusr_handler_fn(number, None)  # type: ignore[arg-type]
        self.trainer.strategy.barrier()
        raise SystemExit(128 + number)


class _LockstepLoop(_TrainingEpochLoop):
    _validates = False

    def _broadcast_sigterm_tensor(self) -> None:
        """It passes on only rank 0's signal, and swallows the error of a lost rank."""

    def on_advance_end(self, data_fetcher: Any) -> None:
        trainer, signals = self.trainer, self.trainer._signal_connector
        assert isinstance(signals, _DeferredSignals)
        # A rank that wants to stop, or whose timer is up, wants to validate.
        wishes = trainer.should_stop, super()._should_check_val_fx(data_fetcher)
        pooled = ranks.total([*wishes, signals.is_terminated, signals.is_preempted]).astype(bool).tolist()
        trainer.should_stop, self._validates, is_terminated, is_preempted = pooled
        super().on_advance_end(data_fetcher)
        if self._validates:
            trainer.should_stop = bool(ranks.total(trainer.should_stop))
        self._validates = False
        if is_preempted and not trainer.should_stop:
            signals.requeue()
        if is_terminated:
            signals.received_sigterm = True
            raise SIGTERMException

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self._validates
