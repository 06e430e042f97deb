"""Training runs as MLflow holds them, read from the records that `runtime/identity.py` writes."""

import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy.exc import SQLAlchemyError

from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.runtime.folder import BEST, LAST
from rl_lightning.runtime.identity import BASELINE, COMPLETE, CUT_SHORT
from rl_lightning.runtime.settings import (
    Settings,
    as_released,
    describe_settings,
    differences,
    essentials,
    evaluation_of,
)
from rl_lightning.runtime.tracking.records import clean_name, distinct_name, read_record
from rl_lightning.runtime.tracking.store import (
    EVALUATION_TAG,
    IDENTITY_TAG,
    KEY_TAG,
    PARENT_TAG,
    Store,
    describe,
    paged,
    search_runs,
)

_NANOSECONDS_PER_MILLISECOND = 1_000_000


class Scoring(NamedTuple):
    """What a test was of: which `weights`, and with what `changes` to the run's own evaluation."""

    weights: str
    changes: str = ""


@dataclass
class Run:
    """One seed.

    Attributes:
        curve: A metric's validation values by step.
        tests: Its value in the latest test of each kind, less those of weights that the run has since replaced.
        history: What made the weights beside the settings, such as fine-tuning or an early end.
        is_inferred: The run is one of 0.1.0, which left no record.
    """

    settings: Settings
    seed: str
    status: str
    curve: dict[int, float]
    tests: dict[Scoring, float] = field(default_factory=dict)
    history: tuple[str, ...] = ()
    is_inferred: bool = False

    @property
    def is_baseline(self) -> bool:
        return any(scoring.weights == BASELINE for scoring in self.tests)


def read_runs(store: Store, experiments: Sequence[str], query: str, sweeps: Sequence[str], metric: str) -> list[Run]:
    """The training runs that match, oldest first."""
    from mlflow import MlflowException

    if store.database and not store.database.is_file():
        raise ConfigError(f"There is no {store}. Run this where you trained, or set MLFLOW_TRACKING_URI.")
    try:
        client = store.connect()
        ids = [_experiment_id(store, client, name) for name in dict.fromkeys(experiments)]
        found = sorted(search_runs(client, ids, query), key=lambda run: run.info.start_time)
        if sweeps:
            found = _within(sweeps, found, list(search_runs(client, ids, "")))
        trained = [run for run in found if KEY_TAG in run.data.tags and "model" in run.data.params]
        return [_read(run, partial(_points, client, run), metric) for run in trained]
    except (MlflowException, ConnectionError, SQLAlchemyError, sqlite3.Error) as error:
        mend = "A filter looks like \"tags.group = 'critic'\"" if query else "Mend it, or set MLFLOW_TRACKING_URI"
        raise ConfigError(f"Cannot read runs from {store}: {describe(error)}. {mend}.") from None


def _experiment_id(store: Store, client: Any, name: str) -> str:
    if (experiment := client.get_experiment_by_name(name)) and experiment.lifecycle_stage == "active":
        return experiment.experiment_id
    known = [each.name for each in paged(client.search_experiments)]
    raise ConfigError(f"{store} has no experiment {name!r}.{did_you_mean(name, known)}")


def _within(sweeps: Sequence[str], runs: list[Any], everything: list[Any]) -> list[Any]:
    parents = {run.info.run_id: run.data.tags.get(PARENT_TAG) for run in everything}
    roots = {root for parent in parents.values() if (root := parents.get(parent))}
    names = {run.info.run_id: run.info.run_name for run in everything if run.info.run_id in roots}
    for name in set(sweeps) - set(names.values()):
        raise ConfigError(f"There is no sweep named {name!r}.{did_you_mean(name, names.values())}")
    return [run for run in runs if names.get(parents.get(run.data.tags.get(PARENT_TAG))) in sweeps]


def _points(client: Any, run: Any, metric: str) -> list[Any]:
    """In the order that they were logged."""
    name = next((each for each in (distinct_name(metric), clean_name(metric)) if each in run.data.metrics), None)
    return sorted(client.get_metric_history(run.info.run_id, name) if name else [], key=lambda point: point.timestamp)


def _read(run: Any, points: Callable[[str], list[Any]], metric: str) -> Run:
    tags = run.data.tags
    names = sorted(tag for tag in tags if tag.startswith(EVALUATION_TAG) and "/" not in tag)
    records = [record for name in names if (record := read_record(name, tags))]
    identity = read_record(IDENTITY_TAG, tags) or _infer_identity(run, points)
    # A parameter that never changed is the setting itself.
    unchanged = {key: value for key, value in run.data.params.items() if f"changed.{key}" not in tags}
    known = identity["settings"]
    settings = known | {
        key: value for key, value in essentials(unchanged).items() if key in known and key[:6] == "model."
    }
    is_inferred, validations, tests = "inferred" in identity, points(f"val/{metric}"), {}
    if is_inferred:
        # Its tests left only their metrics, and the name of the latest one's checkpoint.
        logged = points(f"test/{metric}")
        logged = logged[: max(0, len(logged) - sum(f"test/{metric}" in record["scores"] for record in records))]
        weights = tags.get("rl_lightning.tested", LAST).replace("final weights", LAST)
        tests = {Scoring(weights): point.value for point in logged if point.timestamp >= (run.info.end_time or 0)}
    for record in records:
        changes, score = _changes(record["settings"], settings, is_inferred), record["scores"].get(f"test/{metric}")
        is_own = record["run"] == identity["run"]
        if record["stage"] == "val" and (changes or not is_own):
            since = record["time"] // _NANOSECONDS_PER_MILLISECOND
            strays = [point for point in validations if point.step == record["step"] and point.timestamp >= since]
            validations = [point for point in validations if not (strays and point is strays[0])]
        elif is_own and score is not None and (weights := _weights(record, identity)):
            tests[Scoring(weights, changes)] = score
    # A step that was repeated after a resume has its later value, and one that was lost has none.
    ending, history = identity.get("ending"), identity["history"]
    curve = {point.step: point.value for point in validations if not ending or point.step <= identity["steps"]}
    history = history + [f"{CUT_SHORT} at step {identity['steps']:,}"] * (ending == CUT_SHORT)
    status = "RUNNING" if run.info.status == "FINISHED" and not ending else run.info.status
    return Run(settings, identity["seed"], status, dict(sorted(curve.items())), tests, tuple(history), is_inferred)


def _changes(evaluated: Settings, settings: Settings, is_inferred: bool) -> str:
    own = evaluation_of(settings)
    changes = differences(*(map(as_released, (evaluated, own)) if is_inferred else (evaluated, own)))
    # Asking for one more figure changes no other.
    added = {key for key in evaluated.keys() ^ own.keys() if key.startswith("data.info_metrics")}
    return describe_settings({key: value for key, value in changes.items() if key not in added})


def _weights(test: dict[str, Any], identity: dict[str, Any]) -> str | None:
    """By what they are to the run now, whatever their file was called. None if training has replaced them."""
    step, name, best = test["step"], test["checkpoint"], identity.get("best")
    if name == BASELINE:
        return name
    if name == BEST:
        return BEST if step == best or (best is None and test["time"] >= identity.get("time", 0)) else None
    if step == identity["steps"]:
        return LAST
    return BEST if step == best and name != LAST else None if name == LAST else f"step {step:,}"


def _infer_identity(run: Any, points: Callable[[str], list[Any]]) -> dict[str, Any]:
    """From the parameters and curves of 0.1.0."""
    tags, first = run.data.tags, run.data.params
    changed = {name: tags[f"changed.{name}"] for name in first if f"changed.{name}" in tags}
    parameters = first | {name: text.rpartition(" -> ")[2] for name, text in changed.items()}
    if "data.env" not in parameters:
        parameters["data.env"] = f"the unrecorded env of run {run.info.run_id[:8]}"
    settings, was = essentials(parameters), essentials(changed)
    steps = max((point.step for point in points("train/lr")), default=0)
    is_complete = steps >= int(settings.get("data.total_steps", 0))
    # It logged no point at an early stop.
    if has_stopper := "EarlyStopping" in parameters.get("trainer.callbacks", ""):
        steps = max([steps, *(point.step for point in points("val/length"))])
    ending = COMPLETE if is_complete or has_stopper else CUT_SHORT
    seeds = [parameters.get("seed_everything", run.info.run_id), parameters.get("data.seed", "None")]
    return {
        "settings": settings,
        "seed": " ".join(seed for seed in seeds if seed != "None"),
        "history": [f"resumed with {describe_settings(was)}"] if was else [],
        "run": tags[KEY_TAG],
        "steps": steps,
        "ending": ending if run.info.status == "FINISHED" else None,
        "time": (run.info.end_time or 0) * _NANOSECONDS_PER_MILLISECOND,
        "inferred": True,
    }
