"""The Trainer that the command line uses."""

import re
import warnings
from collections.abc import Callable
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from rl_lightning import checks
from rl_lightning.errors import ConfigError
from rl_lightning.naming import as_config
from rl_lightning.runtime.keeper import RunKeeper
from rl_lightning.runtime.progress import StepProgressBar
from rl_lightning.runtime.resources import Resources
from rl_lightning.runtime.summary import RunSummary
from rl_lightning.runtime.tracking import MLflowLogger
from rl_lightning.runtime.tracking.logger import DEFAULT_EXPERIMENT
from rl_lightning.runtime.video import VideoRecorder

_SAVED = ("accelerator", "devices", "num_nodes", "precision")


def local_path(name: str, path: str | PathLike[str]) -> Path:
    """`pathlib` would make a URL a local folder, which is lost with the machine."""
    if re.match(r"[a-zA-Z][\w+.-]+:(/|:\w)", str(path)):
        raise ConfigError(f"{name} must be a local path, not a URL. Mount that storage, or copy the files to it later.")
    return Path(path).expanduser()


def make_trainer(
    run_dir: str | PathLike[str] | None = None,
    *,
    name: str | None = None,
    experiment: str = DEFAULT_EXPERIMENT,
    tags: dict[str, str] | None = None,
    monitor: str | None = None,
    monitor_mode: Literal["max", "min"] | None = None,
    checkpoint_every: int | None = None,
    checkpoint_minutes: float = 10.0,
    video: bool = False,
    resources: Resources | None = None,
    config: dict[str, Any] | None = None,
    trainer_class: Callable[..., Trainer] = Trainer,
    **trainer_kwargs: Any,
) -> Trainer:
    """A stock Trainer with a run folder, MLflow, safe checkpoints, a progress bar in steps and an orderly stop.

    Args:
        run_dir: The run's folder. By default a new one under `runs/`, or the checkpoint's own on resume.
        name: The run's name in MLflow, and the start of its default folder's.
        experiment: The MLflow experiment.
        tags: MLflow tags for the run.
        monitor: The validation metric that chooses `best.ckpt`. By default `val/return`, `val/loss` with no env, or
            `val/exploitability` in a game that is small enough to solve. Against `self` alone, rivals keep the last.
        monitor_mode: Whether its highest or its lowest value is the best. By default the lowest for a loss, `losses`
            or exploitability.
        checkpoint_every: Steps between writes of `last.ckpt`.
        checkpoint_minutes: The longest time between writes of `last.ckpt`. It is also written at the end.
        video: Write an MP4 of the first episode of each validation and test into `videos/`, and log it.
        resources: The devices to ask for. By default one, or one for each rank that torchrun or srun started.
        config: More sections for `config.yaml`, beside the model's and the data's.
        trainer_class: A subclass of the Trainer to make.
        trainer_kwargs: Passed to the Trainer. A `logger` replaces MLflow's, and `callbacks` are added.
    """
    settings: dict[str, Any] = {
        "name": name,
        "experiment": experiment,
        "tags": tags,
        "monitor": monitor,
        "monitor_mode": monitor_mode and checks.one_of("monitor_mode", monitor_mode, ("max", "min")),
        "checkpoint_every": None if checkpoint_every is None else checks.count("checkpoint_every", checkpoint_every),
        "checkpoint_minutes": checks.positive("checkpoint_minutes", checkpoint_minutes),
        "video": video,
    }
    # So that the command line resumes the run on the same devices.
    settings |= {"resources": asdict(resources)} if resources else {}
    if placement := {key: value for key in _SAVED if isinstance(value := trainer_kwargs.get(key), str | int | list)}:
        settings["trainer"] = placement
    given = trainer_kwargs.pop("callbacks", None) or []
    callbacks = [given] if isinstance(given, Callback) else list(given)
    callbacks += [VideoRecorder()] if video else []
    barebones = trainer_kwargs.get("barebones", False)
    if (loggers := trainer_kwargs.get("logger")) in (None, True) and not barebones:
        loggers = trainer_kwargs["logger"] = MLflowLogger()
    loggers = loggers if isinstance(loggers, list | tuple) else [loggers]
    if tracker := next((each for each in loggers if isinstance(each, MLflowLogger)), None):
        tracker.label(name, experiment, tags)
    elif tags or experiment != DEFAULT_EXPERIMENT:
        raise ConfigError("experiment and tags belong to the default MLflow logger. Set them on your own logger.")
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if trainer_kwargs.get("enable_progress_bar") is not False and not has_bar and not barebones:
        callbacks.append(StepProgressBar())
    if (
        trainer_kwargs.get("enable_checkpointing") is not False
        and not trainer_kwargs.get("fast_dev_run")
        and not barebones
    ):
        if run_dir is None:
            local_path("default_root_dir", trainer_kwargs.get("default_root_dir") or "")
        keeper = RunKeeper(
            None if run_dir is None else local_path("run_dir", run_dir),
            name,
            monitor,
            monitor_mode,
            checkpoint_every and int(checkpoint_every),
            checkpoint_minutes,
            as_config(settings) | (config or {}),
        )
        keeper.take_in(callbacks)
        callbacks += [RunSummary(keeper), keeper]
    # Lightning's own use of a torch API, which no user can mend.
    warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")
    # It is given only outside a job, and so at every command on a cluster's login node.
    warnings.filterwarnings("ignore", "The `srun` command is available")
    defaults = {"enable_model_summary": False, "num_sanity_val_steps": -1}
    placed = (resources or Resources()).trainer_kwargs(**defaults | trainer_kwargs)
    return trainer_class(callbacks=callbacks, **placed)
