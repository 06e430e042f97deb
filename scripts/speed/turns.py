"""Times processes that take turns, so that a busy host slows them all alike.

A process calls `end_turn` after each equal piece of its work. It then stands still, with its threads and its
children, until the others have done that piece too.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from speed.memory import megabytes_together, members

SAMPLING_SECONDS = 0.1


def end_turn() -> None:
    """Stops the contestant's first process. A worker that calls this ends its one step, and then has to wait."""
    os.kill(os.getsid(0), signal.SIGSTOP)


class Contestant:
    """A command, which runs in `folder` on that many cores.

    Args:
        timed_turns: What it does after so many is not timed, so its memory is watched all through that.

    Attributes:
        turns: The seconds that each finished turn took. The first includes the process's start.
        megabytes: Its peak memory: that of its largest process, or the most that all were seen to hold together.
    """

    def __init__(
        self, command: list[str], folder: Path, cores: int, variables: dict[str, str], timed_turns: int | None = None
    ) -> None:
        self._command, self._folder, self._log = command, folder, folder / "log.txt"
        self._cores = sorted(os.sched_getaffinity(0))[-cores:]
        self._variables = os.environ | {"OMP_NUM_THREADS": str(cores), "MLFLOW_DISABLE_TELEMETRY": "true"} | variables
        self._process: subprocess.Popen | None = None
        self._timed_turns = timed_turns
        self.turns: list[float] = []
        self.megabytes, self.has_ended = 0.0, False

    def take_turn(self) -> None:
        start = time.perf_counter()
        self._process = self._process or self._start()
        os.killpg(self._process.pid, signal.SIGCONT)
        options = os.WUNTRACED | (os.WNOHANG if len(self.turns) == self._timed_turns else 0)
        while not (change := os.wait4(self._process.pid, options))[0]:
            self._weigh(self._process.pid)
            time.sleep(SAMPLING_SECONDS)
        _, status, usage = change
        if os.WIFSTOPPED(status):
            self.turns.append(time.perf_counter() - start)
            # Only now its children: one that stood still before its `exec` would keep the parent from stopping.
            os.killpg(self._process.pid, signal.SIGSTOP)
            self._weigh(self._process.pid)
        elif status:
            sys.exit(f"{' '.join(self._command)} failed:\n{self._log.read_text()[-3000:]}")
        else:
            self.megabytes, self.has_ended = max(self.megabytes, usage.ru_maxrss / 1024), True

    def _weigh(self, session: int) -> None:
        if len(processes := members(session)) > 1:
            self.megabytes = max(self.megabytes, megabytes_together(processes))

    def _start(self) -> subprocess.Popen:
        self._folder.mkdir(exist_ok=True)
        with self._log.open("w") as log:
            return subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=self._variables,
                start_new_session=True,
                preexec_fn=lambda: os.sched_setaffinity(0, self._cores),
            )

    def kill(self) -> None:
        if self._process and not self.has_ended:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


def take_turns(*contestants: Contestant) -> None:
    """Until all have ended."""
    # A contestant that stands still would never end by itself.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while running := [each for each in contestants if not each.has_ended]:
            for contestant in running:
                contestant.take_turn()
    finally:
        for contestant in contestants:
            contestant.kill()
