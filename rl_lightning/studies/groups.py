"""Runs grouped by what was tried on which task."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rl_lightning.runtime.settings import as_released, describe_settings, names_the_task
from rl_lightning.studies.runs import Run

Items = frozenset[tuple[str, str]]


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


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """A seed that was run twice counts once: its latest finished run, or else its latest."""
    successors: dict[Items, set[Items]] = defaultdict(set)
    for run in runs:
        if not run.is_inferred:
            successors[frozenset(as_released(run.settings).items())].add(frozenset(run.settings.items()))
    tasks: dict[Items, dict[Items, dict[tuple[str, ...], dict[str, Run]]]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: run.status == "FINISHED"):
        settings = frozenset(run.settings.items())
        # A run of 0.1.0 joins the newer ones that it would have recorded alike, if those are of one kind.
        if run.is_inferred and len(alike := successors[frozenset(as_released(run.settings).items())]) == 1:
            (settings,) = alike
        task = frozenset(item for item in settings if names_the_task(item[0]))
        tasks[task].setdefault(settings - task, defaultdict(dict))[run.history][run.seed] = run
    groups = [
        Group(task, ", ".join([method, *history]), list(seeds.values()))
        for methods, task in zip(tasks.values(), _labels(list(tasks), "data.env", "data.eval_env"), strict=True)
        for histories, method in zip(methods.values(), _labels(list(methods), "model"), strict=True)
        for history, seeds in histories.items()
    ]
    return sorted(groups, key=lambda group: (group.task, group.method))


def _labels(items: list[Items], *keys: str) -> list[str]:
    """Each one's value for the first of `keys` that it has, with the settings in which its namesakes differ."""
    heads = [next((dict(each)[key] for key in keys if key in dict(each)), "no env") for each in items]
    peers = Counter(heads)
    sharers = Counter((name, item) for name, each in zip(heads, items, strict=True) for item in each)
    return [
        f"{name} {describe_settings(dict(sorted(item for item in each if sharers[name, item] < peers[name])))}".strip()
        for name, each in zip(heads, items, strict=True)
    ]
