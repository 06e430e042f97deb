"""One of a run's datasets: how it is written in `demonstrations`, and what it is called."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from rl_lightning import checks
from rl_lightning.data.demonstrations import splitting
from rl_lightning.data.demonstrations.formats import open_recording
from rl_lightning.data.demonstrations.matching import action_columns
from rl_lightning.data.demonstrations.naming import DemoColumns, Naming, Sources
from rl_lightning.data.demonstrations.recording import Recording
from rl_lightning.data.demonstrations.selection import DemoEpisodes, Selection
from rl_lightning.errors import ConfigError, did_you_mean

Listed = str | PathLike[str] | Mapping[str, Any]

_KEYS = ("path", "weight", "name", "columns", "episodes", "task", "fps")


@dataclass
class Dataset:
    """Nothing is opened until it is needed.

    Attributes:
        name: What metrics and checkpoints call it, wherever it is moved.
        weight: Its share of the samples, against the others'.
        task: What all its episodes do, in place of any recorded task.
        fps: Stands in for its recorded rate.
        env_limit: Gives the time limit of the env beside it, if that is known.
        hint: How to get it, if it is not there.
    """

    path: str
    naming: Naming
    selection: Selection
    env_limit: Callable[[], int | None]
    hint: str
    name: str = ""
    weight: float | None = None
    task: str | None = None
    fps: float | None = None

    @cached_property
    def recording(self) -> Recording:
        """With its episodes chosen."""
        recording = open_recording(self.path, replace(self.naming, env_limit=self.env_limit()), self.hint)
        recording.chosen, recording.fps = self.selection.of(recording, self.path), self.fps or recording.fps
        if not recording.own_keys and (self.naming.time_limit or self.naming.terminates is not None):
            raise ConfigError(
                f"{self.path} records its own episodes. Leave time_limit, or a true or false for terminated, out of "
                "demo_columns: they are for tables and arrays."
            )
        if self.task:
            recording.set_task(self.task)
        return recording

    @property
    def sources(self) -> Sources:
        own = self.recording.own_keys
        return {key: columns for key, columns in self.naming.columns.items() if columns and key not in own}

    @property
    def steps(self) -> int:
        return sum(self.recording.lengths[episode] for episode in self.recording.chosen)

    @cached_property
    def fingerprints(self) -> dict[int, str]:
        """Of the chosen episodes."""
        recording = self.recording
        named = [column for columns in action_columns(recording, self.sources).values() for column in columns]
        actions = recording.shapes.keys() & named
        recording.fetch(recording.chosen, actions)
        with recording.opened():
            return splitting.fingerprints(recording, actions)


def read_datasets(
    given: Listed | Sequence[Listed] | None, columns: DemoColumns, episodes: DemoEpisodes, *rest: Any
) -> list[Dataset]:
    """A dataset's own `columns` add to the run's, and its own `episodes` replace the run's."""
    # These are checked even if there is no dataset.
    Naming.of(columns), Selection(episodes)
    if given is None:
        return []
    if not (listed := given if isinstance(given, list | tuple) else [given]):
        raise ConfigError("demonstrations is an empty list. Give a path in it, or leave it out.")
    datasets = []
    for own in map(_read_entry, listed):
        naming, selection = Naming.of({**columns, **own.pop("columns", {})}), Selection(own.pop("episodes", episodes))
        datasets.append(Dataset(own.pop("path"), naming, selection, *rest, **own))
    if len({each.weight is None for each in datasets}) > 1:
        raise ConfigError("Give every dataset in demonstrations a weight, or none. Weights are shares of the samples.")
    _name(datasets)
    return datasets


def _read_entry(entry: object) -> dict[str, Any]:
    given: Mapping[Any, Any] = entry if isinstance(entry, Mapping) else {"path": entry}
    own = {key: value for key, value in given.items() if value is not None}
    for key in own:
        if key not in _KEYS:
            hint = did_you_mean(str(key), _KEYS) or f" It takes: {', '.join(_KEYS)}."
            raise ConfigError(f"A dataset in demonstrations has no setting {key!r}.{hint}")
    if not isinstance(own.get("path"), str | PathLike):
        raise ConfigError(f"A dataset in demonstrations is a path, or {{path: PATH, weight: 2}}, and not {entry!r}.")
    if not isinstance(own.get("columns", {}), Mapping):
        raise ConfigError(f"The columns of {own['path']} must be a mapping, as demo_columns is.")
    own |= {key: checks.positive(f"The {key} of {own['path']}", own[key]) for key in own.keys() & {"weight", "fps"}}
    return own | {key: str(own[key]) for key in own.keys() & {"name", "task"}} | {"path": str(os.fspath(own["path"]))}


def _name(datasets: list[Dataset]) -> None:
    """By the file or the folder, with as many folders above it as tell it from the others."""
    paths = [Path(os.path.abspath(each.path)).parts for each in datasets]
    for dataset, parts in zip(datasets, paths, strict=True):
        others, depth = set(paths) - {parts}, 1
        while any(other[-depth:] == parts[-depth:] for other in others):
            depth += 1
        dataset.name = dataset.name or "/".join(parts[-depth:])
    for name, count in Counter(each.name for each in datasets).items():
        if count > 1:
            raise ConfigError(
                f"demonstrations has {name} {count} times. Give each a name, as in {{path: PATH, name: a}}."
            )
