"""Batches on disk. Each is written before it is sent and deleted after, so no outage or kill loses one."""

import json
import os
import time
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from rl_lightning.runtime.tracking.records import Batch, Run

FOLDER_NAME = "mlflow-unsent"

_serial_numbers = count()


def _next_name() -> str:
    """Sorts by time, and is unique however coarse the clock."""
    return f"{time.time_ns()}-{os.getpid()}-{next(_serial_numbers):09d}"


class Spool:
    """The files under `parent` whose names start with `label`, in the order they were written."""

    def __init__(self, parent: Path, label: str) -> None:
        self.parent = parent.absolute()
        self.folder = self.parent / FOLDER_NAME
        self.label = label

    @classmethod
    def all_under(cls, parent: Path) -> list["Spool"]:
        labels = {file.name.partition(".")[0] for file in (parent / FOLDER_NAME).glob("*.json")}
        return [cls(parent, label) for label in sorted(labels)]

    def write(self, run: Run, batch: Batch) -> None:
        # Each artifact gets a file of its own, so that one that fails holds up nothing else.
        parts = [("values", replace(batch, artifacts=[]))]
        for file, folder in batch.artifacts:
            parts.append(("artifact", Batch(artifacts=[(self._portable(Path(file)), folder)])))
        for kind, part in parts:
            if part != Batch():
                self.folder.mkdir(parents=True, exist_ok=True)
                draft = self.folder / f"{self.label}.{kind}.{_next_name()}.draft"
                try:
                    draft.write_text(json.dumps({"run": vars(run), "batch": vars(part)}))
                    draft.replace(draft.with_suffix(".json"))
                finally:
                    draft.unlink(missing_ok=True)

    def is_empty(self) -> bool:
        return not any(self.folder.glob(f"{self.label}.*.json"))

    def files(self, kind: str) -> list[Path]:
        return sorted(self.folder.glob(f"{self.label}.{kind}.*.json"))

    def read(self, files: list[Path]) -> tuple[Run | None, Batch]:
        """Merge files into one batch. The run is None when none of them could be read."""
        run, merged = None, Batch()
        for file in files:
            # Another process may have sent it meanwhile, or a power cut left it empty.
            with suppress(FileNotFoundError, ValueError):
                content = json.loads(file.read_text())
                run = Run(**content["run"])
                merged.extend(Batch(**content["batch"]))
        merged.artifacts = [(str(self.parent / file), folder) for file, folder in merged.artifacts]
        return run, merged

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.folder.rmdir()

    def _portable(self, file: Path) -> str:
        """Relative where possible: a run folder may be moved to a machine that reaches the server."""
        return str(file.relative_to(self.parent) if file.is_relative_to(self.parent) else file)
