"""A sweep's own MLflow runs: one for the sweep, and within it one for each trial, which holds the seeds' runs."""

import logging
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rl_lightning.runtime.tracking.logger import place_runs
from rl_lightning.runtime.tracking.records import flatten
from rl_lightning.runtime.tracking.store import PARENT_TAG, Store, describe
from rl_lightning.runtime.tracking.writer import upload

log = logging.getLogger(__name__)

# MLflow retries a server's errors for minutes, in which the sweep would start no seed and heed no stop.
DEADLINE_SECONDS = 10.0


class Nesting:
    """With no `experiment` it does nothing. A store that fails costs one warning: the study has every result."""

    def __init__(self, experiment: str | None) -> None:
        self._experiment, self._has_warned = experiment, False
        self._request = threading.Thread()

    def _ask(self, request: Callable[[Store, Any], str | None]) -> str | None:
        """While one request hangs, no other is made."""
        if not self._experiment or self._request.is_alive():
            return None
        store, answers = Store(), []

        def attempt(action: Callable[[], Any]) -> None:
            try:
                answers.append(action())
            except Exception as error:
                self._warn(describe(error))

        attempt(store.connect)
        if not answers:
            return None
        client = answers.pop()
        self._request = threading.Thread(target=attempt, args=[lambda: request(store, client)], daemon=True)
        self._request.start()
        self._request.join(None if store.database else DEADLINE_SECONDS)
        if self._request.is_alive():
            self._warn("no answer in time")
        return next(iter(answers), None)

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            log.warning(f"MLflow is missing some of the sweep's own runs: {cause}")
        self._has_warned = True

    def open(self, name: str, parent: str | None, parameters: Mapping[str, Any]) -> str | None:
        """A new run's id."""

        def create(store: Store, client: Any) -> str:
            from mlflow.entities import Param

            holder = parent or os.environ.get("MLFLOW_RUN_ID")
            experiment = store.experiment_id(client, *place_runs(str(self._experiment)))
            run = client.create_run(experiment, tags={PARENT_TAG: holder} if holder else {}, run_name=name)
            client.log_batch(run.info.run_id, params=[Param(*item) for item in flatten(parameters).items()])
            return run.info.run_id

        return self._ask(create)

    def close(self, run_id: str | None, status: str, score: float | None = None, file: Path | None = None) -> None:
        def end(store: Store, client: Any) -> None:
            if score is not None:
                client.log_metric(run_id, "sweep/score", score)
            client.set_terminated(run_id, status)
            if file and file.exists():
                upload(store, client, client.get_run(run_id).info, file)

        if run_id:
            self._ask(end)
