"""A sweep's record in Optuna's storage, which several machines may share."""

import json
import uuid
import warnings
import zlib
from pathlib import Path
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from rl_lightning.errors import ConfigError, first_line
from rl_lightning.masking import without_secrets
from rl_lightning.naming import import_extra
from rl_lightning.runtime.checkpoint import write_atomically
from rl_lightning.runtime.settings import PATHS, Settings, as_released, differences, essentials, last_part
from rl_lightning.runtime.tracking.store import sqlite_uri

_NEW_DEFAULTS = ("data.buffer.capacity", "data.demo_test_fraction")
_NOW_AUTO = ("data.normalize_observations", "data.normalize_rewards")
# Every definition has this key, but for those of 0.1.0.
SOURCE = "init_from"


class Ledger:
    """The study, and which of its trials belong to this folder, on whichever machine.

    Args:
        name: The study's.
        folder: The sweep's own, which holds the storage unless that is named.
        storage: A database URL, or the path of a journal file on a shared file system.
        mode: Whether the `max` or the `min` score is best.
        definition: What was asked. A study is continued only with the same.
    """

    def __init__(self, name: str, folder: Path, storage: str | None, mode: str, definition: Settings) -> None:
        self._optuna = optuna = import_extra("optuna", "sweep", "sweep")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        warnings.filterwarnings("ignore", "The reported value is ignored")
        self._folder, self._owner = folder, _owner_of(folder) if storage else "local"
        direction = "maximize" if mode == "max" else "minimize"
        try:
            self._storage = self._open(storage or sqlite_uri(folder.resolve() / "study.db"))
            self.study = optuna.create_study(
                storage=self._storage, study_name=name, direction=direction, load_if_exists=True
            )
        except (ImportError, OSError, SQLAlchemyError) as error:
            reason = without_secrets(first_line(error.__cause__ or error))
            raise ConfigError(f"Cannot open the storage {without_secrets(storage or '')}: {reason}") from None
        before, now = self.study.user_attrs.get("definition", definition), definition
        if SOURCE not in before:
            before, now = _as_released(before), _as_released(now)
            unset = [key for key in _NEW_DEFAULTS if key not in definition and key not in now.get("space", "")]
            kept = {key: json.loads(now[key]) for key in unset if key in now}
            raw = [key for key in _NOW_AUTO if now.get(key) == "auto" and key not in now.get("space", "")]
            self.study.set_user_attr("kept", kept | dict.fromkeys(raw, False))
            now |= dict.fromkeys(raw, "False")
        # Flags that give later trials the defaults that the earlier ones had.
        self.kept: dict[str, float] = self.study.user_attrs.get("kept", {})
        for key, value in differences(before, now).items():
            raise ConfigError(
                f"The sweep {name!r} began with {key} {value}, and its trials would not compare with "
                f"those of {now.get(key)}. Keep it, or choose another --run_dir and --name."
            )
        self.study.set_user_attr("definition", definition)

    def _open(self, storage: str) -> Any:
        storages = self._optuna.storages
        if "://" in storage:
            return storages.RDBStorage(storage)
        path = str(Path(storage).expanduser())
        # The default lock is a symbolic link, which needs rights on Windows.
        lock = storages.journal.JournalFileOpenLock(path)
        return storages.JournalStorage(storages.journal.JournalFileBackend(path, lock))

    def trials(self, *states: str) -> list[Any]:
        return [each for each in self.study.get_trials(deepcopy=False) if not states or each.state.name in states]

    def interrupted(self) -> list[Any]:
        """Our trials that a stop or a kill left open."""
        study = self._storage.get_study_id_from_name(self.study.study_name)
        numbers = [each.number for each in self.trials("RUNNING") if self._owns(each)]
        ids = [self._storage.get_trial_id_from_study_id_trial_number(study, number) for number in numbers]
        return [self._optuna.Trial(self.study, each) for each in ids]

    def _owns(self, trial: Any) -> bool:
        owner = trial.user_attrs.get("owner", "local")
        # 0.1.0 named a host and a path.
        return owner == self._owner or (":" in owner and (self._folder / f"trial-{trial.number}").is_dir())

    def ask(self, limit: int) -> Any:
        """A new trial, or None if there are enough."""
        if (count := len(self.trials())) >= limit:
            return None
        # Seeded afresh, so that neither a resumed sweep nor another machine repeats earlier draws.
        self.study.sampler = self._optuna.samplers.TPESampler(seed=zlib.crc32(f"{self._owner} {count}".encode()))
        trial = self.study.ask()
        if trial.number >= limit:
            # Another machine took the last one at the same moment.
            self.tell(trial, "PRUNED")
            return None
        trial.set_user_attr("owner", self._owner)
        return trial

    def tell(self, trial: Any, state: str, score: float | None = None) -> None:
        self.study.tell(trial, score, self._optuna.trial.TrialState[state])

    def best(self) -> Any:
        return self.study.best_trial if self.trials("COMPLETE") else None


def _owner_of(folder: Path) -> str:
    """Not the host's name, which a requeued job or a new container loses."""
    if not (path := folder / "owner").exists():
        write_atomically(path, lambda file: file.write(uuid.uuid4().hex.encode()))
    return path.read_text()


def _as_released(definition: Settings) -> Settings:
    asked = {key: without_secrets(value) for key, value in definition.items() if key in ("seeds", "space", "score")}
    settings = as_released(essentials(definition))
    return asked | {key: last_part(value) if key in PATHS else value for key, value in settings.items()}
