"""Training runs as MLflow holds them, grouped by what was tried on which task."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rl_lightning.errors import ConfigError, did_you_mean, first_line
from rl_lightning.runtime.tracking.store import KEY_TAG, PARENT_TAG, TEST_TAG, TESTED_TAG, Store
from rl_lightning.studies.settings import essentials, names_the_task


@dataclass
class Run:
    """One seed.

    Attributes:
        curve: A metric's validation values by step.
        test: Its value in the latest test on the run's own task, and `tested` is the name of that test's checkpoint.
    """

    settings: dict[str, str]
    seed: str
    status: str
    curve: dict[int, float]
    test: float | None
    tested: str


@dataclass
class Group:
    """The seeds of one configuration. `method` is its algorithm, and what sets it apart from others on the task."""

    task: str
    method: str
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "FINISHED"]

    @property
    def failed(self) -> int:
        return sum(run.status == "FAILED" for run in self.runs)


def read_runs(store: Store, experiments: Sequence[str], query: str, sweeps: Sequence[str], metric: str) -> list[Run]:
    """The training runs that match, oldest first."""
    from mlflow import MlflowException

    if store.database and not store.database.is_file():
        raise ConfigError(f"There is no {store}. Run this where you trained, or set MLFLOW_TRACKING_URI.")
    try:
        client = store.connect()
        known = {each.name: each.experiment_id for each in client.search_experiments()}
        for name in set(experiments) - set(known):
            raise ConfigError(f"{store} has no experiment {name!r}.{did_you_mean(name, known)}")
        ids = [known[name] for name in experiments or known]
        found = list(_search(client, ids, query))
        if sweeps:
            found = _within(sweeps, found, list(_search(client, ids, "")))
        trained = [run for run in found if KEY_TAG in run.data.tags and "model" in run.data.params]
        return [_read(client, run, metric) for run in trained]
    except (MlflowException, ConnectionError) as error:
        reason = first_line(error)
        example = " A filter looks like \"tags.group = 'critic'\"." if query else ""
        raise ConfigError(f"Cannot read runs from {store}: {reason}.{example}") from None


def _search(client: Any, experiments: list[str], query: str) -> Iterator[Any]:
    token = None
    while True:
        page = client.search_runs(experiments, query, order_by=["attributes.start_time ASC"], page_token=token)
        yield from page
        if not (token := page.token):
            return


def _within(sweeps: Sequence[str], runs: list[Any], everything: list[Any]) -> list[Any]:
    parents = {run.info.run_id: run.data.tags.get(PARENT_TAG) for run in everything}
    roots = {root for parent in parents.values() if (root := parents.get(parent))}
    names = {run.info.run_id: run.info.run_name for run in everything if run.info.run_id in roots}
    for name in set(sweeps) - set(names.values()):
        raise ConfigError(f"There is no sweep named {name!r}.{did_you_mean(name, names.values())}")
    return [run for run in runs if names.get(parents.get(run.data.tags.get(PARENT_TAG))) in sweeps]


def _read(client: Any, run: Any, metric: str) -> Run:
    def history(name: str) -> list[Any]:
        points = client.get_metric_history(run.info.run_id, name) if name in run.data.metrics else []
        return sorted(points, key=lambda point: point.timestamp)

    tags, parameters = run.data.tags, dict(run.data.params)
    for name in parameters:
        parameters[name] = tags.get(f"changed.{name}", parameters[name]).rpartition(" -> ")[2]
    # A step that was repeated after a resume has its later value.
    curve = dict(sorted({point.step: point.value for point in history(f"val/{metric}")}.items()))
    seed = parameters.get("data.seed", "None").replace("None", parameters.get("seed_everything", run.info.run_id))
    settings, records = essentials(parameters), [json.loads(tags[tag]) for tag in sorted(tags) if TEST_TAG in tag]
    # The tests of 0.1.0 left no record but their metrics.
    points, tested = history(f"test/{metric}"), tags.get(TESTED_TAG, "final weights")
    tests = [(point.value, tested) for point in points[: len(points) - len(records)]]
    own = [record for record in records if _task(essentials(record["data"])) == _task(settings)]
    tests += [(record["scores"].get(f"test/{metric}"), record["checkpoint"]) for record in own]
    return Run(settings, seed, run.info.status, curve, *(tests[-1] if tests else (None, tested)))


def _task(settings: dict[str, str]) -> frozenset[Any]:
    return frozenset(item for item in settings.items() if names_the_task(item[0]))


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """A seed that was run twice counts once: its latest finished run, or else its latest."""
    tasks: dict[frozenset[Any], dict[frozenset[Any], dict[str, Run]]] = defaultdict(lambda: defaultdict(dict))
    for run in sorted(runs, key=lambda run: run.status == "FINISHED"):
        task = _task(run.settings)
        tasks[task][frozenset(run.settings.items()) - task][run.seed] = run
    groups = []
    for configurations, task_name in zip(tasks.values(), _labels(list(tasks), "data.env"), strict=True):
        for seeds, method in zip(configurations.values(), _labels(list(configurations), "model"), strict=True):
            groups.append(Group(task_name, method, list(seeds.values())))
    return sorted(groups, key=lambda group: (group.task, group.method))


def _labels(items: list[frozenset[Any]], head: str) -> list[str]:
    """Each one's `head`, with the settings in which those of the same head differ."""
    everyone, labels = [dict(each) for each in items], []
    for settings in everyone:
        peers = [other for other in everyone if other.get(head) == settings.get(head)]
        keys = sorted(key for key in settings if any(other.get(key) != settings[key] for other in peers))
        differences = [f"{key.partition('.')[2]}={settings[key]}" for key in keys]
        labels.append(" ".join([settings.get(head, "no env"), *differences]))
    return labels
