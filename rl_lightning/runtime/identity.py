"""What a result is a result of. A run writes one record of that, and one for each evaluation of its weights.

`model.origin` is the run's record. It goes with the weights into every checkpoint.

    settings   What was tried on which env, as `essentials` gives it
    seed       All that sets the run apart from others with those settings and that history
    history    In words, what else made the weights: fine-tuning, and settings that they trained under before
    pending    The settings that its config has changed, though no step has been taken under them
    run        The key of the MLflow run that trained them, and `branched_from`, that of the one before it
    steps      The steps that they have taken, and `file`, the checkpoint that they were last read from
    ending     `complete` or `cut short` once a fit has ended, with its `time` and the step of its `best` weights
"""

import copy
import logging
import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Any

from lightning.pytorch import callbacks

from rl_lightning.describing import describe_value, digest
from rl_lightning.envs.identity import describe_maker
from rl_lightning.masking import masked
from rl_lightning.runtime.artifacts import trackers
from rl_lightning.runtime.changes import changed_arguments
from rl_lightning.runtime.config import describe_data, run_config
from rl_lightning.runtime.folder import BEST, LAST
from rl_lightning.runtime.settings import (
    CALLBACK_OBJECTS,
    PATHS,
    Settings,
    as_released,
    describe_settings,
    differences,
    essentials,
    evaluation_of,
    last_part,
    names_the_task,
)
from rl_lightning.runtime.tracking.records import leaves
from rl_lightning.runtime.tracking.store import EVALUATION_TAG, IDENTITY_TAG

log = logging.getLogger(__name__)

COMPLETE, CUT_SHORT = "complete", "cut short"
# Stands for the checkpoint of what has none.
BASELINE = "a baseline"
_SAMPLED_FILES, _SAMPLED_BYTES = 16, 2**20
_ONLOOKERS = (
    *(callbacks.Checkpoint, callbacks.ProgressBar, callbacks.ModelSummary, callbacks.Timer),
    *(callbacks.LearningRateMonitor, callbacks.DeviceStatsMonitor),
)


def parameters_of(model: Any) -> dict[str, Any]:
    """The run's config, and a description of whatever a config cannot hold."""
    config, data = run_config(model), model.trainer.datamodule
    given, arguments = data.arguments, describe_data(data)
    arguments |= {name: describe_value(given[name]) for name in given.keys() - arguments.keys()}
    if data.has_training_env:
        # Evaluation's own wrappers would pass for a part of the env.
        made = next(iter(data.stage_envs.identities.values()), None) if given["eval_wrappers"] is None else None
        env = describe_maker(given["env"], made)
        arguments |= {"env": env["name"], "env_kwargs": env["arguments"] | (arguments["env_kwargs"] or {}) or None}
        arguments |= {f"env_{part}": env[part] for part in ("wrappers", "code") if env.get(part)}
    if given["eval_env"] is not None:
        env = describe_maker(given["eval_env"], None)
        kwargs = env["arguments"] | (arguments["eval_env_kwargs"] or {})
        arguments |= {"eval_env": env["name"], "eval_env_kwargs": kwargs or None}
    own = {f"model.{name}": describe_value(value) for name, value in model.arguments.items()}
    return config | {"model": config["model"]["class_path"].removeprefix("rl_lightning."), "data": arguments} | own


def _settings(parameters: dict[str, Any], trainer: Any) -> Settings:
    flat, data = dict(leaves(parameters)), trainer.datamodule
    # A run that spells out one of these defaults is the same as one that leaves it to the env.
    flat["data.eval_deterministic"] = str(data.spaces.takes_best(data.eval_deterministic))
    usual = "own" if data.spaces.is_contest else "mean" if data.spaces.sides else "sum"
    flat["data.team_reward"] = data.arguments["team_reward"] or usual
    for key in PATHS:
        if flat.get(key, "None") != "None" and os.path.exists(path := os.path.expanduser(flat[key])):
            flat |= {key: last_part(os.path.abspath(path)), f"{key}_content": content_of(Path(path))}
    if isinstance(listed := parameters["data"].get("demonstrations"), list):
        flat |= _listed_datasets(listed)
    if "trainer.callbacks" not in flat and (given := list(filter(_may_act, trainer.callbacks))):
        flat |= leaves({CALLBACK_OBJECTS: [{type(each).__name__: _plain_arguments(each)} for each in given]})
    return essentials(flat)


def _listed_datasets(listed: list[Any]) -> Settings:
    """As for a single one, those that lie here go by their own names and their content."""
    entries, contents = [each if isinstance(each, dict) else {"path": each} for each in listed], []
    for index, entry in enumerate(entries):
        if os.path.exists(path := os.path.expanduser(entry["path"])):
            entries[index] = entry | {"path": last_part(os.path.abspath(path))}
            contents.append(content_of(Path(path)))
    named = [entry if len(entry) > 1 else entry["path"] for entry in entries]
    return dict(leaves({"data.demonstrations": named, "data.demonstrations_content": "+".join(contents) or None}))


def _may_act(callback: Any) -> bool:
    # A sweep's process runs one of our modules as `__main__`.
    spec = getattr(sys.modules.get(type(callback).__module__), "__spec__", None)
    return not isinstance(callback, _ONLOOKERS) and not (spec and spec.name.startswith("rl_lightning."))


def _plain_arguments(callback: Any) -> dict[str, Any]:
    """Lists hold what a callback has seen, and paths where it writes."""
    names = [name for name in signature(type(callback)).parameters if not name.endswith(("path", "dir", "file"))]
    return {name: value for name in names if isinstance(value := vars(callback).get(name), str | int | float)}


def content_of(path: Path) -> str:
    """Tells two datasets of one name apart, by every file's size and the start of a few."""
    files = sorted(each for each in [path, *path.rglob("[!.]*")] if each.is_file())
    checksum = zlib.crc32(str([each.stat().st_size for each in files]).encode())
    for each in files[:: len(files) // _SAMPLED_FILES + 1]:
        with each.open("rb") as file:
            checksum = zlib.crc32(file.read(_SAMPLED_BYTES), checksum)
    return f"{checksum:08x}"


def for_checkpoint(origin: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in origin.items() if key not in ("file", "ending", "best", "time", "unchanged")}


def origin_of(record: dict[str, Any]) -> dict[str, Any]:
    """From our part of a checkpoint. One of 0.1.0 has only its config to tell."""
    if "settings" in (origin := record.get("origin", {})):
        return origin | {"steps": record["steps"]}
    config = record["config"]
    settings, run = essentials(dict(leaves(config))), record.get("tracking", {}).get("key")
    seed = _seed(config.get("seed_everything"), config.get("data", {}).get("seed"))
    return {"settings": settings, "seed": seed, "history": [], "run": run, "steps": record["steps"], "inferred": True}


def _seed(*seeds: object) -> str:
    return " ".join(str(each) for each in seeds if each is not None)


def describe_source(origin: dict[str, Any]) -> str:
    """Weights by the method that made them, in the same words for each of its seeds."""
    settings = origin["settings"]
    method = digest([sorted(settings.items()), origin["history"]])
    return f"{settings.get('model')} {method} on {settings.get('data.env', 'no env')} at step {origin['steps']:,}"


def begin(model: Any) -> None:
    """Log a fit's parameters, and its record."""
    trainer, before, parameters = model.trainer, model.origin, parameters_of(model)
    settings, is_new = _settings(parameters, trainer), not (model.steps or trainer.ckpt_path)
    for tracker in trackers(trainer):
        if is_new and tracker.has_identity:
            tracker.branch()
    seed, history, run = _seed(trainer.datamodule.supply.run_seed, trainer.datamodule.seed), [], _run_key(trainer)
    was: Settings = {}
    if before and is_new:
        seed, history = f"{seed} from {before['seed']}", [f"fine-tuned from {describe_source(before)}"]
    elif before:
        settings, was = _less_rewording(before, settings)
        seed, history = before["seed"], before["history"] + _changes(before, was, model.steps)
        if trainer.ckpt_path and trainer.is_global_zero:
            _warn_of_changes(was, settings)
    parent = None if is_new or not before else before.get("branched_from") if before["run"] == run else before["run"]
    model.origin = {"settings": settings, "seed": seed, "history": history, "run": run, "branched_from": parent}
    if not is_new and before.get("run") == run and model.steps >= trainer.datamodule.total_steps:
        # No step will be taken under the new settings.
        model.origin |= {
            key: before[key] for key in ("settings", "history") if key in before and "inferred" not in before
        }
        model.origin |= {"pending": sorted(was)} if was else {}
    model.origin["steps"] = model.steps
    for logger in trainer.loggers:
        # Ours masks them itself, and must know the secrets to find them in an error's text.
        logger.log_hyperparams(parameters if logger in trackers(trainer) else masked(parameters))
    _write(model)


def note_unchanged(origin: dict[str, Any], saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Of a resumed run's configs. An argument that both have alike may yet be worded otherwise in the settings.

    An object comes back as its pickle, 1 as 1.0, and a teacher's file may be gone.
    """
    pairs = {"model": [each["model"]["init_args"] for each in (saved, now)], "data": [saved["data"], now["data"]]}
    origin["unchanged"] = [
        f"{part}.{name}" for part, (old, new) in pairs.items() for name in old if name in new and old[name] == new[name]
    ]


def _less_rewording(before: dict[str, Any], settings: Settings) -> tuple[Settings, Settings]:
    """The settings, with the record's words for what is unchanged, and the earlier values of those that did change."""
    was = _earlier_values(before, settings)
    alike = {key for key in was if _argument_of(key) in before.get("unchanged", ())} - set(before.get("pending", ()))
    if "inferred" not in before:
        settings = {key: value for key, value in settings.items() if key not in alike}
        settings |= {key: value for key, value in before["settings"].items() if key in alike}
    return settings, {key: value for key, value in was.items() if key not in alike}


def _argument_of(key: str) -> str:
    """The settings under an argument of the data can come from the env or the files, and so stand for themselves."""
    return ".".join(key.split(".")[:2]).removesuffix("_content") if key.startswith("model.") else key


def _earlier_values(before: dict[str, Any], settings: Settings) -> Settings:
    """Of the settings that have changed since that record."""
    if "inferred" in before:
        known = as_released(before["settings"])
        was = differences(known, {key: value for key, value in as_released(settings).items() if key in known})
        return {key: value for key, value in was.items() if ".pickle" not in key}
    # A script may leave out the callback that stopped it.
    return {key: value for key, value in differences(before["settings"], settings).items() if key != CALLBACK_OBJECTS}


def _warn_of_changes(was: Settings, settings: Settings) -> None:
    """In Python, an argument that a resuming script forgets falls back to its default."""
    if changes := [f"{key} was {was[key]} and is {settings.get(key)}" for key in was if key != "data.total_steps"]:
        log.warning("The run continues with other settings: %s.", "; ".join(changes))


def _changes(before: dict[str, Any], was: Settings, steps: int) -> list[str]:
    changes = [f"had {describe_settings(was)} until step {steps:,}"] if was and steps else []
    went_back = "file" in before and before["steps"] != steps
    return changes + [f"took the weights of step {before['steps']:,} at step {steps:,}"] * went_back


def end(model: Any) -> None:
    """EarlyStopping is a part of the method. Anything else that ends a fit before its budget cuts it short."""
    trainer, origin = model.trainer, model.origin
    # Its reason outlasts a resume.
    may_have_stopped = not 0 <= trainer.max_steps <= model.steps
    stoppers = [each for each in trainer.callbacks if may_have_stopped and isinstance(each, callbacks.EarlyStopping)]
    is_complete = model.steps >= trainer.datamodule.total_steps or any(each.stopping_reason.value for each in stoppers)
    keeper = next((each for each in trainer.callbacks if hasattr(each, "config_sections")), None)
    best = keeper and (keeper.state_dict()["best"] or {"step": model.steps})["step"]
    ending = COMPLETE if is_complete else CUT_SHORT
    origin |= {"steps": model.steps, "ending": ending, "best": best, "time": time.time_ns()}
    # A constructor may fill in any other argument.
    names = sorted(changed_arguments(model).keys() & model.live_arguments)
    if names and (live := f"changed {', '.join(names)} while training") not in origin["history"]:
        origin["history"] = [*origin["history"], live]
    _write(model)


@contextmanager
def run_apart(trainer: Any) -> Iterator[None]:
    """Log to new MLflow runs, and then go back to those that the Trainer had."""
    loggers, ours = trainer.loggers, trackers(trainer)
    trainer.loggers = [copy.copy(each) if each in ours else each for each in loggers]
    for tracker in (apart := trackers(trainer)):
        tracker.branch()
    try:
        yield
    finally:
        for tracker in apart:
            tracker.finalize("failed" if trainer.interrupted else "success")
        trainer.loggers = loggers


def record_baseline(model: Any, name: str) -> None:
    """As a finished run of no steps, with only those settings that can move its score."""
    trainer, parameters = model.trainer, parameters_of(model)
    settings = _settings(parameters, trainer)
    evaluated = {*evaluation_of(settings), *(key for key in settings if key.startswith("data.eval_"))}
    model.origin = {
        "settings": {key: value for key, value in settings.items() if key in evaluated or names_the_task(key)},
        "seed": _seed(trainer.datamodule.supply.run_seed, trainer.datamodule.seed),
        "history": [name],
        "run": _run_key(trainer),
        "steps": 0,
        "file": BASELINE,
        "ending": COMPLETE,
    }
    for tracker in trackers(trainer):
        tracker.log_hyperparams(parameters | {"policy": name})
    _write(model)


def _run_key(trainer: Any) -> str | None:
    return next((tracker.state_dict()["key"] for tracker in trackers(trainer)), None)


def _write(model: Any) -> None:
    for tracker in trackers(model.trainer):
        tracker.set_record(IDENTITY_TAG, model.origin)


def introduction(record: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """A checkpoint's parameters and record, for a store that lacks its run."""
    origin, config = origin_of(record), record["config"]
    parameters = config | {"model": origin["settings"].get("model")}
    parameters |= {f"model.{name}": value for name, value in config["model"]["init_args"].items()}
    is_complete = origin["steps"] >= config["data"].get("total_steps", 0)
    return parameters, None if "inferred" in origin else origin | ({"ending": COMPLETE} if is_complete else {})


def record_evaluation(model: Any, stage: str, scores: dict[str, float]) -> None:
    """Which weights a `test`, or a `validate` outside a fit, scored on what."""
    trainer, origin = model.trainer, model.origin
    if not (trackers(trainer) and trainer.is_global_zero):
        return
    is_best = trainer.ckpt_path and str(trainer.ckpt_path) == getattr(
        trainer.checkpoint_callback, "best_model_path", ""
    )
    record = {
        "stage": stage,
        "run": origin.get("run"),
        "step": model.steps,
        "checkpoint": BEST if is_best else origin.get("file", LAST),
        "settings": evaluation_of(_settings(parameters_of(model), trainer)),
        "scores": {name: float(score) for name, score in scores.items()},
        "time": time.time_ns(),
    }
    for tracker in trackers(trainer):
        tracker.set_record(f"{EVALUATION_TAG}{record['time']}", record)
