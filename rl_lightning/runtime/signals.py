"""Ctrl-C, SIGTERM, SIGHUP and SLURM's warning: put off until the round is over, then answered by all ranks together.

Lightning runs collectives and saves inside its handlers. The first hangs the other ranks, and the second saves half a
round.
"""

import os
import signal
import sys
from typing import Any

from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.exceptions import SIGTERMException

from rl_lightning import ranks
from rl_lightning.errors import Stopped
from rl_lightning.runtime import cluster
from rl_lightning.runtime.hooks import find_callback
from rl_lightning.runtime.keeper import RunKeeper


class StopSignals(_SignalConnector):
    """Notes the first signal of a fit. A second Ctrl-C stops at once.

    Attributes:
        reasons: The signals that it listens for. Where ranks got different ones, the earliest here counts.
        keeper: What saves the run. Without one, Lightning answers as it always does, but between rounds.
    """

    is_impatient = False

    def register_signal_handlers(self) -> None:
        self.is_impatient = False
        self.received, self._requeue = 0, cluster.requeue_signal(self.trainer)
        self.keeper = find_callback(self.trainer, RunKeeper)
        self.reasons = list(dict.fromkeys(filter(None, (signal.SIGINT, self._requeue, signal.SIGTERM))))
        # Unless it is ignored, as under nohup, or someone else answers it.
        if self.keeper and hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            self.reasons.append(signal.SIGHUP)
        self._speaks = self.trainer.local_rank == 0 and sys.stderr.isatty()
        super().register_signal_handlers()
        for number in self.reasons if self.keeper and self.trainer.state.fn == "fit" else ():
            self._register_signal(number, self._note)

    def _note(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT or (self.trainer.state.fn != "fit" and number == signal.SIGTERM):
            self.is_impatient = True
            raise Stopped(number)
        self.received = self.received or number
        if number == signal.SIGINT and self._speaks:
            # Not through `print`, whose buffer the interrupted code may be holding.
            os.write(2, b"\nFinishing the round, then saving. Press Ctrl-C again to stop without saving.\n")

    _sigterm_notifier_fn = _slurm_sigusr_handler_fn = _note  # type: ignore[assignment]

    def heed(self) -> None:
        """Call within `ranks.together()`, where work can be dropped and done again."""
        if self.keeper and self.received:
            raise Stopped(self.received)

    def answer(self, reason: signal.Signals) -> None:
        """Every rank calls it after the same round."""
        if self.keeper:
            with ranks.together():
                raise Stopped(reason)
        if reason != self._requeue:
            self.received_sigterm = True
            raise SIGTERMException
        if not self.trainer.should_stop:
            # Lightning's own save and requeue, whose checkpoint it finds again when the job restarts.
            super()._slurm_sigusr_handler_fn(reason, None)  # type: ignore[arg-type]
            # A launcher ends every rank once one has exited.
            self.trainer.strategy.barrier()
            raise Stopped(reason)


def heed_signals(trainer: Any) -> None:
    if isinstance(trainer._signal_connector, StopSignals):
        trainer._signal_connector.heed()
