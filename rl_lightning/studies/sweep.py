"""Runs a sweep's trials, as many seeds at a time as there are slots."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_lightning.errors import ConfigError
from rl_lightning.runtime.checkpoint import write_atomically
from rl_lightning.runtime.folder import CONFIG
from rl_lightning.runtime.tracking.store import PARENT_TAG
from rl_lightning.studies.ledger import Ledger
from rl_lightning.studies.nesting import Nesting
from rl_lightning.studies.seed_run import SeedRun
from rl_lightning.studies.space import Settings, Space
from rl_lightning.studies.trial import Trial
from rl_lightning.tables import csv_text
from rl_lightning.yaml_text import write_yaml

BEST_CONFIG, TABLE = "best.yaml", "trials.csv"
_POLL_SECONDS = 0.2
_STATUSES = {"COMPLETE": "FINISHED", "PRUNED": "KILLED", "FAIL": "FAILED"}
_WORDS = {"COMPLETE": "finished", "PRUNED": "pruned", "FAIL": "failed", "RUNNING": "unfinished"}


@dataclass
class Sweep:
    """Everything that it needs to go on after a kill is in the ledger and in the trials' folders.

    Attributes:
        configure: A trial's settings to its whole config.
        limit: Trials in all, over every machine.
        slots: The environment variables of each run that may go on at once.
        flags: What every seed's process is told.
    """

    name: str
    folder: Path
    ledger: Ledger
    nesting: Nesting
    space: Space
    configure: Callable[[Settings], dict[str, Any]]
    limit: int
    seeds: list[int]
    score: str
    prunes: bool
    slots: list[dict[str, str]]
    flags: Mapping[str, Any]
    _open: list[Trial] = field(default_factory=list, init=False)
    _busy: dict[int, SeedRun] = field(default_factory=dict, init=False)

    def run(self, should_stop: Callable[[], bool]) -> bool:
        """Returns whether it came to its end. Otherwise its runs have been saved."""
        study, status = self.ledger.study, "KILLED"
        if not study.user_attrs.get("run_id"):
            study.set_user_attr("run_id", self.nesting.open(self.name, None, study.user_attrs["definition"]))
        try:
            for record in self.ledger.interrupted():
                self._begin(record)
            while not should_stop():
                self._busy = {slot: run for slot, run in self._busy.items() if run.is_running}
                for trial in list(self._open):
                    self._judge(trial)
                self._fill_slots()
                # A slot whose process is still exiting has not yet asked for the next trial.
                if not self._open and not self._busy:
                    status = "FINISHED" if self.ledger.best() else "FAILED"
                    break
                time.sleep(_POLL_SECONDS)
        finally:
            for run in self._busy.values():
                run.ask_to_stop()
            while any(run.is_running for run in self._busy.values()):
                time.sleep(_POLL_SECONDS)
        self._write_results()
        best = self.ledger.best()
        self.nesting.close(study.user_attrs["run_id"], status, best and best.value, self.folder / BEST_CONFIG)
        return status != "KILLED"

    def _begin(self, record: Any) -> None:
        trial = Trial(record, self.folder / f"trial-{record.number}", self.seeds, self.score)
        if "settings" not in record.user_attrs:
            record.set_user_attr("settings", self.space.choose(record))
        settings = record.user_attrs["settings"]
        if not record.user_attrs.get("run_id"):
            parent = self.ledger.study.user_attrs["run_id"]
            record.set_user_attr("run_id", self.nesting.open(f"{self.name}-{record.number}", parent, settings))
        self._open.append(trial)
        print(f"Trial {record.number} begins{': ' * bool(settings)}{describe(settings)}", flush=True)
        try:
            _write(trial.folder / CONFIG, write_yaml(self.configure(settings)))
        except ConfigError as error:
            self._end(trial, "FAIL", str(error))

    def _fill_slots(self) -> None:
        for slot in set(range(len(self.slots))) - set(self._busy):
            while not (waiting := [(trial, seed) for trial in self._open for seed in trial.waiting()]):
                if (record := self.ledger.ask(self.limit)) is None:
                    return
                self._begin(record)
            trial, seed = waiting[0]
            flags = {**self.flags, "seed_everything": seed, "name": f"{self.name}-{trial.record.number}-seed{seed}"}
            if parent := trial.record.user_attrs["run_id"]:
                flags["tags"] = {PARENT_TAG: parent}
            self._busy[slot] = trial.runs[seed]
            trial.runs[seed].start(flags, self.slots[slot])

    def _judge(self, trial: Trial) -> None:
        is_done = trial.is_done
        if reason := trial.failure():
            self._end(trial, "FAIL", reason)
        elif self.prunes and trial.should_prune() and not is_done:
            self._end(trial, "PRUNED", "It lags behind the median of the finished trials.")
        elif is_done:
            trial.record.set_user_attr("seed_scores", trial.seed_scores())
            each = ", ".join(f"{score:.5g}" for score in trial.seed_scores())
            self._end(trial, "COMPLETE", f"It scores {trial.score():.5g} ({each}).", trial.score())

    def _end(self, trial: Trial, state: str, detail: str, score: float | None = None) -> None:
        self._open.remove(trial)
        for run in trial.runs.values():
            if not run.is_done:
                run.ask_to_stop()
        self.nesting.close(trial.record.user_attrs["run_id"], _STATUSES[state], score)
        self.ledger.tell(trial.record, state, score)
        self._write_results()
        print(f"Trial {trial.record.number} {_WORDS[state]}. {detail}", flush=True)

    def _write_results(self) -> None:
        rows = [["trial", "state", "score", *(f"seed {seed}" for seed in self.seeds), *self.space.axes]]
        for trial in self.ledger.trials():
            if (settings := trial.user_attrs.get("settings")) is not None:
                is_scored = trial.state.name == "COMPLETE"
                scores = [trial.value, *trial.user_attrs["seed_scores"]] if is_scored else [""] * (1 + len(self.seeds))
                values = [_text(settings[key]) for key in self.space.axes]
                rows.append([trial.number, _WORDS[trial.state.name], *scores, *values])
        _write(self.folder / TABLE, csv_text(rows))
        if best := self.ledger.best():
            config = write_yaml(self.configure(best.user_attrs["settings"]))
            _write(self.folder / BEST_CONFIG, f"# Trial {best.number}, which scored {best.value:.5g}.\n{config}")


def describe(settings: Settings) -> str:
    return " ".join(
        f"{key}={f'{value:.4g}' if isinstance(value, float) else _text(value)}" for key, value in settings.items()
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _write(path: Path, text: str) -> None:
    write_atomically(path, lambda file: file.write(text.encode()))
