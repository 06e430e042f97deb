"""What a run tells its user at the end: where the results are, and a row for each test episode."""

import logging
import shlex
from pathlib import Path
from typing import Any

from lightning import Callback

from rl_lightning.errors import CheckpointError
from rl_lightning.runtime.artifacts import trackers
from rl_lightning.runtime.checkpoint import write_atomically
from rl_lightning.runtime.coordinator import RunCoordinator
from rl_lightning.runtime.folder import BEST, numbered
from rl_lightning.runtime.keeper import RunKeeper
from rl_lightning.runtime.progress import say
from rl_lightning.tables import csv_text

log = logging.getLogger(__name__)


class RunSummary(Callback):
    def __init__(self, keeper: RunKeeper) -> None:
        self._keeper = keeper

    def on_train_start(self, trainer: Any, model: Any) -> None:
        if (trainer.ckpt_path or trainer.global_step) and not (clock := RunCoordinator.of(trainer).clock).steps_left:
            limit = "data.total_steps" if clock.progress == 1 else "trainer.max_steps"
            _tell(trainer, f"The run has already taken {trainer.global_step:,} steps. Raise {limit} to extend it.")

    def on_fit_end(self, trainer: Any, model: Any) -> None:
        _tell(trainer, f"Finished at step {trainer.global_step:,}. Results are in {self._keeper.run_dir}")
        _tell(trainer, f"  {BEST}: {self._keeper.best}")
        run = RunCoordinator.of(trainer)
        for line in (*run.time_spent, *(f"Note: {finding}" for finding in run.diagnosis.findings)):
            _tell(trainer, f"  {line}")
        for tracker in trackers(trainer):
            store = tracker.store
            here = store.database == Path("mlflow.db").resolve()
            command = "mlflow ui" if here else f"mlflow ui --backend-store-uri {shlex.quote(store.uri)}"
            place = f"in `{command}`" if store.database else f"at {store}"
            _tell(trainer, f"  Curves: run {tracker.run_name!r} {place}")

    def on_validation_start(self, trainer: Any, model: Any) -> None:
        for tracker in trackers(trainer) if trainer.ckpt_path and trainer.state.fn != "fit" else ():
            tracker.spool_dir = self._folder(trainer)

    def on_test_start(self, trainer: Any, model: Any) -> None:
        self.on_validation_start(trainer, model)

    def _folder(self, trainer: Any) -> Path:
        return self._keeper.run_dir or Path(trainer.ckpt_path or Path(trainer.default_root_dir) / BEST).parent

    def on_test_end(self, trainer: Any, model: Any) -> None:
        """Write a row per episode beside the tested checkpoint, and keep any earlier test's."""
        if not trainer.is_global_zero:
            return
        path = next(path for path in numbered(self._folder(trainer) / "test_episodes", ".csv") if not path.exists())
        names = list(dict.fromkeys(name for row in model.episodes for name in row))
        text = csv_text([names, *([row.get(name) for name in names] for row in model.episodes)])
        try:
            write_atomically(path, lambda file: file.write(text.encode()))
        except CheckpointError as error:
            # The scores are still to be printed and returned.
            log.warning(f"The rows of the test's episodes are not kept. {error}")
            return
        for tracker in trackers(trainer):
            tracker.log_artifact(path)
        _tell(trainer, f"A row for each episode is in {path}")


def _tell(trainer: Any, text: str) -> None:
    if trainer.local_rank == 0:
        say(text)
