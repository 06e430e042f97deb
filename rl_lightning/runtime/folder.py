"""A run's folder, which no other run ever writes to."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rl_lightning.errors import CheckpointError, ConfigError
from rl_lightning.runtime.checkpoint import read_checkpoint, write_atomically
from rl_lightning.yaml_text import RUN_MARK, write_yaml

CONFIG, LAST, BEST, INTERRUPTED = "config.yaml", "last.ckpt", "best.ckpt", "interrupted.ckpt"


def numbered(path: Path, suffix: str = "") -> Iterator[Path]:
    """`path`, then `path-2`, `path-3` and so on."""
    for number in itertools.count(1):
        yield path.with_name(f"{path.name}{f'-{number}' if number > 1 else ''}{suffix}")


def _owner(folder: Path) -> str | None:
    """The id of the run whose config is in the folder: "" for a file of someone else's, and None for none."""
    try:
        with (folder / CONFIG).open(encoding="utf-8-sig", errors="replace") as file:
            line = file.readline(200)
    except OSError:
        return None
    return line.removeprefix(RUN_MARK).strip() if line.startswith(RUN_MARK) else ""


def home_of(checkpoint: Path, run_id: str) -> Path | None:
    """The folder of the run that a checkpoint belongs to, if the checkpoint is still in it."""
    for folder in (checkpoint.parent, checkpoint.parent.parent):
        if _owner(folder) == run_id:
            return folder
    return checkpoint.parent if checkpoint.name == LAST and _owner(checkpoint.parent) is None else None


def lock_folder(path: Path) -> AbstractContextManager[object]:
    """Make a folder, and hold it against other processes."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        return FileLock(path / ".lock", thread_local=False).acquire(blocking=False)
    except Timeout:
        raise ConfigError(f"Another process is running in {path}. Stop it, or choose another run_dir.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot write to {path}: {error.strerror}. Choose another run_dir.") from None


class RunFolder:
    """A folder that this process holds, so that not even the same run resumed twice can write to it at once."""

    def __init__(self, path: Path, run_id: str, is_home: bool = False) -> None:
        self.path, self._run_id = path, run_id
        self._lock = ExitStack()
        self._lock.enter_context(lock_folder(path))
        if not is_home and _owner(path) != run_id and any((path / name).exists() for name in (CONFIG, LAST, BEST)):
            self.release()
            resume = f", or continue it with --ckpt_path {path / LAST}" if (path / LAST).exists() else ""
            raise ConfigError(f"{path} already holds a run or a {CONFIG}. Choose another run_dir{resume}.")

    @classmethod
    def create(cls, root: Path, label: str, run_id: str) -> "RunFolder":
        """A new folder under `root`, named by the label and the time."""
        name = re.sub(r"[^\w.-]+", "-", label).strip("-.")[:80]
        for path in numbered(root / f"{name or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"):
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                if path.exists():
                    continue
            except OSError:
                pass  # The constructor meets the same error, and explains it.
            break
        return cls(path, run_id)

    def refuse_going_back(self, steps: int) -> None:
        """A run resumed from an earlier checkpoint would overwrite its later ones."""
        try:
            reached = read_checkpoint(self.path / LAST)["global_step"]
        except CheckpointError:
            return
        if reached > steps:
            raise ConfigError(
                f"The run in {self.path} has reached step {reached:,}, and going on from step {steps:,} would "
                f"overwrite that. Resume from {self.path / LAST}, or branch off with a new run_dir."
            )

    def write_config(self, config: dict[str, Any]) -> None:
        text = f"{RUN_MARK}{self._run_id}\n{write_yaml(config)}"
        write_atomically(self.path / CONFIG, lambda file: file.write(text.encode()))

    def release(self) -> None:
        self._lock.close()
