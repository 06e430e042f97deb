"""One seed of one trial: a process of its own, so that nothing it does can end the sweep."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from rl_lightning.runtime.checkpoint import write_atomically

_VALIDATIONS, _DONE, _LOG = "validations.json", "done", "log.txt"


class SeedRun:
    """A run folder beside its trial's `config.yaml`. The sweep and the process talk through its files."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.log = folder, folder / _LOG
        self.process: subprocess.Popen[bytes] | None = None

    @property
    def is_done(self) -> bool:
        return (self.folder / _DONE).exists()

    def mark_done(self) -> None:
        (self.folder / _DONE).touch()

    def validations(self) -> dict[int, float]:
        """The monitored metric by step."""
        path = self.folder / _VALIDATIONS
        return dict(json.loads(path.read_text())) if path.exists() else {}

    def add_validation(self, step: int, value: float) -> None:
        earlier = [point for point in self.validations().items() if point[0] < step]
        text = json.dumps([*earlier, (step, value)])
        write_atomically(self.folder / _VALIDATIONS, lambda file: file.write(text.encode()))

    def start(self, flags: Mapping[str, object], environment: Mapping[str, str]) -> None:
        """Its input is a pipe that ends with this process. Its session is its own, so Ctrl-C reaches only us."""
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "rl_lightning.cli.sweep_worker", str(self.folder), json.dumps(flags)]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # A launcher's MLflow run holds the sweep, and none of its seeds.
                env={**os.environ, **environment, "MLFLOW_RUN_ID": ""},
                start_new_session=True,
            )

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def ask_to_stop(self) -> None:
        """It saves at the end of its round."""
        if self.process and self.process.stdin:
            self.process.stdin.close()

    def failure(self) -> str | None:
        if self.process is None or self.is_running or self.is_done:
            return None
        if (code := self.process.returncode) < 0:
            return f"Signal {-code} killed it."
        lines = self.log.read_text(errors="replace").strip().splitlines()
        return lines[-1][:300] if lines else f"It exited with code {code}."
