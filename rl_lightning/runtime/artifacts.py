"""Where files such as pictures and videos go: the run's folder, and its tracker."""

from pathlib import Path
from typing import Any

from rl_lightning.runtime.tracking import MLflowLogger


def run_folder(trainer: Any) -> Path | None:
    """The run's folder, the one whose checkpoint is being evaluated, or else the logger's."""
    folders = [getattr(callback, "run_dir", None) for callback in trainer.callbacks]
    folders += [Path(trainer.ckpt_path).parent] if trainer.ckpt_path and trainer.state.fn != "fit" else []
    # `trainer.log_dir` would wait for the other ranks.
    folders += [logger.log_dir or logger.save_dir for logger in trainer.loggers]
    return next((Path(folder) for folder in folders if folder), None)


def trackers(trainer: Any) -> list[MLflowLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, MLflowLogger)]
