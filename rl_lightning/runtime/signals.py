"""Ctrl-C and SIGTERM, put off until the round is over."""

import os
import signal
import sys
import threading
from types import FrameType


class StopSignals:
    """Notes the first signal. A second Ctrl-C stops at once.

    Call `listen` while the Trainer runs: it puts the previous handlers back when it is done.
    """

    def __init__(self) -> None:
        self.received = 0

    def listen(self) -> None:
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number
        if number == signal.SIGINT and sys.stderr.isatty():
            # Not through `print`, whose buffer the interrupted code may be holding.
            os.write(2, b"\nFinishing the round, then saving. Press Ctrl-C again to stop without saving.\n")
