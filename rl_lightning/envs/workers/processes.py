"""The parent's hold on its worker processes: starting them, noticing that one is lost, and ending them."""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from rl_lightning.envs.texts import keys_of
from rl_lightning.envs.workers.channel import Channel
from rl_lightning.envs.workers.serving import NOTHING, STACK_SIGNAL, Unsendable
from rl_lightning.envs.workers.shared import Progress, nameless_file
from rl_lightning.errors import EnvError

# Starting Python and importing is no env call, and is slow on a cold network drive.
MIN_START_SECONDS = 120.0
CLOSE_SECONDS = 10.0
_TICK_SECONDS = 0.1

_WORKER = """import sys
descriptors, sys.path[:] = map(int, sys.argv[1].split()), sys.argv[2:]
from rl_lightning.envs.workers.serving import serve
serve(*descriptors)"""

# Kills its process group when its input ends, which is when the parent does. A thread in each worker would
# need the GIL, which a hung env may hold. Linux's parent-death signal comes as soon as the starting thread
# ends, and spares the programs that envs start.
_GUARD = """import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
os.read(0, 1)
os.killpg(0, signal.SIGKILL)"""


class Worker:
    """One process, which holds the envs in `share`."""

    def __init__(self, crew: "Crew", share: range, variables: Mapping[str, str]) -> None:
        self.share, self.rows = share, slice(share.start, share.stop)
        self._number = self._calls_seen = 0
        self._silence = 0.0
        self._timeout = crew.timeout
        self._warned: dict[Any, Any] = {}
        ours, theirs = socket.socketpair()
        ours.settimeout(crew.tick)
        self.channel = Channel(ours, partial(crew.watch, self))
        self._stack_file = nameless_file()
        with theirs, nameless_file() as progress_file:
            self.progress = Progress(progress_file.fileno())
            descriptors = [file.fileno() for file in (theirs, progress_file, self._stack_file, crew.board_file)]
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _WORKER, " ".join(map(str, descriptors)), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                env=variables,
                pass_fds=descriptors,
                process_group=crew.group,
            )
        self._loss: tuple[str, str] | None = None

    @property
    def is_lost(self) -> bool:
        return self._loss is not None or self.process.poll() is not None

    def send(self, request: bytes) -> None:
        self._number += 1
        self._silence = 0.0
        # Its loss is for `receive` to report, in its turn.
        with suppress(ConnectionError):
            self.channel.send(self._number, request)

    def receive(self) -> Any:
        """The latest request's result. Replies that an error or interrupt left unread are passed over."""
        number = None
        while number != self._number:
            try:
                number, reply = self.channel.receive()
            except ConnectionError:
                raise self._death() from None
        if reply == NOTHING:
            return None
        try:
            result, failure, messages, texts = pickle.loads(reply)
        except Exception as error:
            raise Unsendable(str(error)) from error
        if texts:
            keys_of(texts)
        for text, category, filename, line in messages:
            warnings.warn_explicit(text, category, filename, line, registry=self._warned)
        if failure:
            raise failure.error from failure.cause
        return result

    def check(self, waited: float, is_awaited: bool) -> None:
        """Raise if the process is dead, or has begun no env call for too long."""
        if self.process.poll() is not None:
            raise self._death()
        calls = self.progress.calls
        # Outside an env, a worker that is not awaited may just be idle.
        is_stalled = calls == self._calls_seen and (is_awaited or self.progress.env is not None)
        self._silence = self._silence + waited if is_stalled else 0.0
        self._calls_seen = calls
        limit = self._timeout if calls else max(self._timeout, MIN_START_SECONDS)
        if self._silence >= limit:
            self.process.send_signal(signal.Signals[STACK_SIGNAL])
            time.sleep(waited)
            raise self._lost(f"gave no answer for {limit:g} s. If it is only slow, raise --data.env_timeout")

    def _death(self) -> EnvError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        code = self.process.returncode
        if code is None:
            return self._lost("lost the connection to its worker")
        if code >= 0:
            return self._lost(f"ended its worker with exit code {code}")
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        hint = ", which may mean that memory ran out" if name == "SIGKILL" else ""
        return self._lost(f"lost its worker to {name}{hint}")

    def _lost(self, event: str) -> EnvError:
        """End the process. Every later request gets the same error."""
        if self._loss is None:
            self.process.kill()
            env, first, last = self.progress.env, self.share[0], self.share[-1]
            subject = f"Env {first if env is None else env}"
            if env is None and first < last:
                subject += f" (with envs up to {last})"
            self._stack_file.seek(0)
            self._loss = f"{subject} {event}", self._stack_file.read().decode(errors="replace").strip()
        message, stack = self._loss
        error = EnvError(message)
        if stack:
            error.add_note(f"In the env worker:\n{stack}")
        return error

    def release(self) -> None:
        self.channel.close()
        self._stack_file.close()


class Crew:
    """Workers in a process group of their own, which Ctrl-C misses and which dies with this process."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self.tick = timeout, min(_TICK_SECONDS, timeout / 10)
        self.workers: list[Worker] = []
        self.is_closed = False
        self.board_file = nameless_file()
        self._guard = subprocess.Popen([sys.executable, "-ISc", _GUARD], stdin=subprocess.PIPE, process_group=0)
        self.group = self._guard.pid
        _crews.add(self)

    def hire(self, share: range, variables: Mapping[str, str]) -> None:
        self.workers.append(Worker(self, share, variables))

    def watch(self, awaited: Worker) -> None:
        # Counting ticks, rather than reading a clock, forgives the time for which a whole job was suspended.
        for worker in self.workers:
            worker.check(self.tick, is_awaited=worker is awaited)

    def answered(self, busy: Collection[Worker], wait: bool) -> list[Worker]:
        """Those whose `receive` has something to return or raise. With `wait`, there is at least one."""
        sockets = select.poll()
        for worker in busy:
            sockets.register(worker.channel, select.POLLIN)
        while not (ready := dict(sockets.poll(1000 * self.tick * wait))) and wait:
            for worker in busy:
                try:
                    worker.check(self.tick, is_awaited=True)
                except EnvError:
                    return [worker]
        return [worker for worker in busy if worker.channel.fileno() in ready]

    def close(self) -> None:
        """Give the workers a while to close their envs, then kill whatever is left of the group."""
        if self.is_closed:
            return
        try:
            for worker in self.workers:
                worker.release()
            deadline = time.monotonic() + CLOSE_SECONDS
            for worker in self.workers:
                with suppress(subprocess.TimeoutExpired):
                    worker.process.wait(deadline - time.monotonic())
        finally:
            # The guard is not yet reaped, so the group's id cannot have gone to another.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group, signal.SIGKILL)
            self.disown()
            for process in (self._guard, *(worker.process for worker in self.workers)):
                process.kill()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)

    def disown(self) -> None:
        """Close this process's ends of everything."""
        self.is_closed = True
        assert self._guard.stdin is not None
        self._guard.stdin.close()
        self.board_file.close()
        for worker in self.workers:
            worker.release()


_crews: WeakSet[Crew] = WeakSet()


def _disown_crews() -> None:
    """A forked child, such as a DataLoader's, must neither keep the workers alive nor end them."""
    for crew in _crews:
        crew.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_crews)
