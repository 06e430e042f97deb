"""A sweep's own MLflow runs: one for the sweep, and within it one for each trial, which holds the seeds' runs."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rl_lightning.runtime.tracking.records import flatten
from rl_lightning.runtime.tracking.store import PARENT_TAG, Store, without_secrets

log = logging.getLogger(__name__)


class Nesting:
    """With no `experiment` it does nothing. A store that fails costs one warning: the study has every result."""

    def __init__(self, experiment: str | None) -> None:
        self._experiment, self._has_warned = experiment, False

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                log.warning(f"MLflow is missing some of the sweep's own runs: {without_secrets(str(error))[:200]}")
            self._has_warned = True

    def open(self, name: str, parent: str | None, parameters: Mapping[str, Any]) -> str | None:
        """A new run's id."""
        if self._experiment:
            store = Store()
            with self._tolerating_failure():
                client, tags = store.connect(), {PARENT_TAG: parent} if parent else {}
                run = client.create_run(store.experiment_id(client, self._experiment), tags=tags, run_name=name)
                for key, value in flatten(parameters).items():
                    client.log_param(run.info.run_id, key, value)
                return run.info.run_id
        return None

    def close(self, run_id: str | None, status: str, score: float | None = None, file: Path | None = None) -> None:
        if self._experiment and run_id:
            with self._tolerating_failure():
                client = Store().connect()
                if score is not None:
                    client.log_metric(run_id, "sweep/score", score)
                if file and file.exists():
                    client.log_artifact(run_id, str(file))
                client.set_terminated(run_id, status)
