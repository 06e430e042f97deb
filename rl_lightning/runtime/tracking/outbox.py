"""Carries what is logged from the training thread to the store, by way of the spool."""

import os
import shlex
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_lightning.runtime.tracking.records import Batch, Run, provenance
from rl_lightning.runtime.tracking.spool import Spool
from rl_lightning.runtime.tracking.store import describe, wait_for_imports
from rl_lightning.runtime.tracking.writer import RunWriter

BATCH_SECONDS = 3.0
SERVER_WAIT_SECONDS = 15.0
MAX_RETRY_SECONDS = 30.0
MAX_QUEUED = 500_000  # Reached only when the disk is full too. The oldest then give way.


class Outbox:
    """A queue with two threads, open from the first thing logged until `close`.

    One thread moves the queue to disk, and the other does all the work with the store. They are apart so that
    a request that hangs neither lets the queue grow nor leaves it to die with the process.
    """

    def __init__(self, run: Run, spool: Spool, writer: RunWriter, on_outage: Callable[[str], None]) -> None:
        self.pid = os.getpid()
        self._run, self._spool, self._writer, self._on_outage = run, spool, writer, on_outage
        self._spools = [spool]
        self._queue: deque[tuple[str, Any]] = deque(maxlen=MAX_QUEUED)
        self._saving = threading.Lock()
        self._closing, self._all_saved, self._wake_sender = (threading.Event() for _ in range(3))
        self._attempt_ended = threading.Condition()
        self._saver = threading.Thread(target=self._keep_saving, args=(Path.cwd(),), name="mlflow-spool")
        self._sender = threading.Thread(target=self._keep_sending, name="mlflow-send")
        for thread in (self._saver, self._sender):
            thread.daemon = True
            thread.start()

    def put(self, kind: str, item: Any) -> None:
        """Queue one item for the field of `Batch` called `kind`."""
        self._queue.append((kind, item))

    def flush(self) -> None:
        """Wait until the store has been offered everything queued so far."""
        self._save()
        with self._attempt_ended:
            # An attempt that is under way may have missed the newest file.
            for _ in range(2):
                self._wake_sender.set()
                self._attempt_ended.wait(self._patience)

    def close(self) -> None:
        """Put everything on disk, then wait for the store to take it: a server only for a while."""
        self._closing.set()
        self._saver.join()
        wait_for_imports()  # Not the server's time.
        self._sender.join(self._patience)
        if self._sender.is_alive():
            self._report("no answer in time")

    @property
    def _patience(self) -> float | None:
        return None if self._writer.store.database else SERVER_WAIT_SECONDS

    def _keep_saving(self, working_directory: Path) -> None:
        try:
            for item in provenance(working_directory).items():
                self.put("provenance", item)
            self._save()
            while not self._closing.wait(BATCH_SECONDS):
                self._save()
            self._save()
        finally:
            self._all_saved.set()
            self._wake_sender.set()

    def _save(self) -> None:
        with self._saving:
            items = [self._queue.popleft() for _ in range(len(self._queue))]
            batch = Batch()
            for kind, item in items:
                getattr(batch, kind).append(item)
            try:
                self._write(batch)
            except OSError as error:
                self._queue.extendleft(reversed(items))
                self._on_outage(f"Metrics wait in memory, as they cannot be written to disk: {error}")
        self._wake_sender.set()

    def _write(self, batch: Batch) -> None:
        try:
            self._spools[-1].write(self._run, batch)
        except OSError:
            if len(self._spools) > 1:
                raise
            # Such as when a checkpoint is tested in someone else's folder.
            self._spools.append(Spool(Path(tempfile.mkdtemp(prefix="rl-lightning-")), self._spool.label))
            self._spools[-1].write(self._run, batch)

    def _keep_sending(self) -> None:
        is_last, pause = False, 0.0
        while not is_last:
            self._all_saved.wait(pause)
            self._wake_sender.wait()
            self._wake_sender.clear()
            is_last = self._all_saved.is_set()
            try:
                for spool in self._spools:
                    self._writer.send(spool)
                pause = 0.0
            except Exception as error:  # Whatever it is, training goes on and the next round tries again.
                self._report(describe(error))
                pause = min(2 * pause + BATCH_SECONDS, MAX_RETRY_SECONDS)
            with self._attempt_ended:
                self._attempt_ended.notify_all()
        for spool in self._spools:
            spool.remove_if_empty()

    def _report(self, cause: str) -> None:
        folder = shlex.quote(str(self._spools[-1].parent))
        self._on_outage(
            f"MLflow at {self._writer.store} is not taking this run's data ({cause}). It is kept on disk and "
            f"sent when that changes. To send it after the run: rl-lightning sync {folder}"
        )
