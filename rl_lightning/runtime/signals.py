"""Ctrl-C, SIGTERM and SLURM's warning, put off until the round is over."""

import os
import signal
import sys
import threading
from types import FrameType

from lightning import Trainer

from rl_lightning.runtime.cluster import requeue_signal


class StopSignals:
    """Notes the first signal. A second Ctrl-C stops at once.

    Call `listen` while the Trainer runs: it puts the previous handlers back when it is done.

    Attributes:
        reasons: The signals that it listens for. Where ranks got different ones, the earliest here counts.
        requeue: The one that asks for the job to be requeued, under SLURM.
    """

    def __init__(self) -> None:
        self.received = 0

    def listen(self, trainer: Trainer) -> None:
        self.received, self.requeue = 0, requeue_signal(trainer)
        self.reasons = list(dict.fromkeys(filter(None, (signal.SIGINT, self.requeue, signal.SIGTERM))))
        self._speaks = trainer.local_rank == 0 and sys.stderr.isatty()
        if threading.current_thread() is threading.main_thread():
            for number in self.reasons:
                signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise SystemExit(128 + signal.SIGINT)
        self.received = self.received or number
        if number == signal.SIGINT and self._speaks:
            # Not through `print`, whose buffer the interrupted code may be holding.
            os.write(2, b"\nFinishing the round, then saving. Press Ctrl-C again to stop without saving.\n")
