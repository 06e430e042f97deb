"""Sends a spool's batches to their run in a store. Everything here may block and may raise."""

import getpass
import logging
import shutil
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_lightning.masking import masked, without_secrets
from rl_lightning.runtime.tracking.records import MAX_VALUE_LENGTH, Batch, Run
from rl_lightning.runtime.tracking.spool import Spool
from rl_lightning.runtime.tracking.store import IDENTITY_TAG, KEY_TAG, PARENT_TAG, Store, run_with_key
from rl_lightning.runtime.tracking.uploads import masked_copy

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as StoredRun

log = logging.getLogger(__name__)

FILES_PER_ROUND = 100
ITEMS_PER_REQUEST = {"params": 100, "tags": 100, "metrics": 1000}


class RunWriter:
    """Finds or creates one run in a store, and keeps it up to date."""

    client: "MlflowClient"

    def __init__(self, store: Store) -> None:
        self.store = store
        self.run_id: str | None = None
        self._lock = threading.Lock()
        self._awaits_first_ending = False
        self._refused: set[str] = set()

    def send(self, spool: Spool) -> None:
        """Send what the spool holds now, oldest first, and delete each file once the store has it."""
        with self._lock:
            if not spool.is_empty():
                self.client = self.store.connect()
                self._send_values(spool)
                self._send_artifacts(spool)

    def _send_values(self, spool: Spool) -> None:
        waiting = spool.files("values")
        for start in range(0, len(waiting), FILES_PER_ROUND):
            files = waiting[start : start + FILES_PER_ROUND]
            run, batch = spool.read(files)
            if run:
                self._write(self._open(run), run, batch)
            for file in files:
                file.unlink(missing_ok=True)

    def _send_artifacts(self, spool: Spool) -> None:
        failure = None
        sent: set[tuple[str, str | None]] = set()
        for file in spool.files("artifact"):
            run, batch = spool.read([file])
            try:
                for path, folder in set(batch.artifacts) - sent:
                    if run and Path(path).exists():
                        upload(self.store, self.client, self._open(run).info, Path(path), folder)
                    else:
                        log.warning("%s was removed before it could be sent to MLflow.", path)
                    sent.add((path, folder))
                file.unlink(missing_ok=True)
            except Exception as error:
                failure = error
        if failure:
            raise failure

    def _open(self, run: Run) -> "StoredRun":
        """Look the run up afresh each time, since it can be deleted in the UI at any moment."""
        known = self._by_id(self.run_id or run.run_id)
        known = known if known and known.data.tags.get(KEY_TAG) == run.key else None
        stored = known if known and known.info.lifecycle_stage == "active" else None
        if stored is None and (run.is_continued or run.offered_id):
            stored = run_with_key(self.client, run.key)
        if stored is None:
            experiment_id = self.store.experiment_id(self.client, run.experiment, run.experiment_id)
            stored = run_with_key(self.client, run.key, [experiment_id]) or self._create(experiment_id, run, known)
        self.run_id = stored.info.run_id
        return stored

    def _by_id(self, run_id: str | None) -> "StoredRun | None":
        from mlflow import MlflowException

        try:
            return self.client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def _create(self, experiment_id: str, run: Run, deleted: "StoredRun | None") -> "StoredRun":
        # It knows how the training ended, which no checkpoint does.
        tags = {key: text for key, text in deleted.data.tags.items() if key.startswith(IDENTITY_TAG)} if deleted else {}
        tags[KEY_TAG] = run.key
        with suppress(KeyError, OSError):  # A container's user may have no name.
            tags["mlflow.user"] = getpass.getuser()
        self._awaits_first_ending = True
        if (offered := self._by_id(run.offered_id)) and offered.info.lifecycle_stage == "active":
            if KEY_TAG not in offered.data.tags:
                self.client.set_tag(offered.info.run_id, KEY_TAG, run.key)
                return offered
            # It holds another fit already.
            experiment_id, tags[PARENT_TAG] = offered.info.experiment_id, offered.info.run_id
        # Always named: MLflow would draw a name from the global `random`.
        return self.client.create_run(experiment_id, run.start_time, tags, run.name or run.key)

    def _write(self, stored: "StoredRun", run: Run, batch: Batch) -> None:
        from mlflow.entities import Metric, Param, RunTag

        run_id, has = stored.info.run_id, stored.data
        params, changed_params = _new_and_changed(_masked(batch.params), has.params, has.tags)
        origin, changed_origin = _new_and_changed(batch.provenance, has.tags, has.tags)
        params = params if has.params.keys() & run.params.keys() else run.params | params
        lacking = {name: text for name, text in run.tags.items() if name not in has.tags}
        tags = lacking | origin | changed_origin | changed_params | dict(_masked(batch.tags))
        self._log(run_id, "params", [Param(*item) for item in params.items()])
        self._log(run_id, "tags", [RunTag(*item) for item in tags.items()])
        self._log(run_id, "metrics", [Metric(*item) for item in batch.metrics])

        for status, time, from_training in batch.statuses:
            # A run's status tells how its training ended: a later test leaves it as it is.
            if from_training or self._awaits_first_ending:
                self._set_status(run_id, status, time)

    def _set_status(self, run_id: str, status: str, time: int) -> None:
        if status == "RUNNING":
            self.client.update_run(run_id, status)
        else:
            self.client.set_terminated(run_id, status, time)
            self._awaits_first_ending = False

    def _log(self, run_id: str, kind: str, items: list[Any], size: int | None = None) -> None:
        """One bad item spoils a whole request, so halve a refused request until that item is alone."""
        from mlflow import MlflowException

        size = size or ITEMS_PER_REQUEST[kind]
        for start in range(0, len(items), size):
            chunk = [item for item in items[start : start + size] if item.key not in self._refused]
            try:
                if chunk:
                    arguments: dict[str, Any] = {kind: chunk}
                    self.client.log_batch(run_id, synchronous=True, **arguments)
            except MlflowException as error:
                is_refusal = error.error_code == "INVALID_PARAMETER_VALUE"
                if not is_refusal or self.client.get_run(run_id).info.lifecycle_stage != "active":
                    raise
                if len(chunk) > 1:
                    self._log(run_id, kind, chunk, size=(len(chunk) + 1) // 2)
                else:
                    self._refused.add(chunk[0].key)
                    log.warning("MLflow refuses %r, which is left out: %s", chunk[0].key, error.message)


def upload(store: Store, client: "MlflowClient", run: Any, path: Path, folder: str | None = None) -> None:
    """Add a file or a folder to the artifacts of the run with this `info`, without its secrets."""
    with masked_copy(path) as copy:
        if root := store.unserved(run.artifact_uri):
            (target := root / (folder or "") / copy.name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copytree(copy, target, dirs_exist_ok=True) if copy.is_dir() else shutil.copy(copy, target)
        else:
            client.log_artifact(run.run_id, str(copy), folder)


def _masked(values: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """What 0.1.0 left unsent has its secrets still."""
    return [
        (name, text if name.startswith("rl_lightning.") else without_secrets(masked(text, name)))
        for name, text in values
    ]


def _new_and_changed(
    values: list[tuple[str, str]], stored: dict[str, str], tags: dict[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Split values into those not stored yet, and tags such as `changed.lr: "0.1 -> 0.01"` for the rest."""
    new: dict[str, str] = {}
    changed: dict[str, str] = {}
    for name, value in values:
        first = stored[name] if name in stored else new.setdefault(name, value)
        tag = f"changed.{name}"
        history = changed.get(tag) or tags.get(tag) or first
        history = without_secrets(masked(history, name))
        if history != value and (history == first or not history.endswith(f" -> {value}")):
            changed[tag] = f"{history} -> {value}"[-MAX_VALUE_LENGTH:]
    return new, changed
