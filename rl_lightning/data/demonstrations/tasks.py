"""A recording's columns of text: which of them a policy observes, and their rows as keys."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from rl_lightning.data.demonstrations.naming import Sources, setting
from rl_lightning.data.demonstrations.ragged import Ragged
from rl_lightning.data.demonstrations.recording import LEAVE_OUT, OBSERVATIONS, Recording, reading
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.texts import keys_of
from rl_lightning.errors import DemonstrationError

TASK = "task"
_EPISODES_AT_ONCE = 64


def read_keys(recording: Recording, episodes: Sequence[int], column: str) -> Ragged:
    """A key for each step, and one for each episode's final observation."""
    lengths = np.array([recording.lengths[episode] for episode in episodes])
    if column == TASK and recording.task:
        return Ragged(np.full((lengths + 1).sum(), keys_of(recording.task)), lengths + 1)
    mend = f"Correct it, {LEAVE_OUT}, or the text with --data.drop_observations '[{key_of_text(column)}]'"
    with reading(recording.place(episodes[0], column), mend):
        texts = recording.read_many(episodes, column)
        if texts.values.size != len(texts.values) or not np.isin(texts.counts - lengths, (0, 1)).all():
            raise ValueError("it does not have one text for each step")
        try:
            keys = keys_of(texts.values.ravel())
        except TypeError:
            raise ValueError("a row holds no text") from None
    return Ragged(Ragged(keys, texts.counts).first(lengths + 1), lengths + 1)


def _varies(columns: Sequence[tuple[Recording, str]]) -> bool:
    """Whether these columns, each of its own recording, hold several texts among them."""
    keys: set[int] = set()
    for recording, column in columns:
        chosen = [each for each in recording.chosen if recording.lengths[each]]
        chosen = chosen if recording.may_vary(column) else chosen[: len(columns) > 1]
        for start in range(0, len(chosen), _EPISODES_AT_ONCE):
            recording.fetch(episodes := chosen[start : start + _EPISODES_AT_ONCE], [column])
            keys.update(read_keys(recording, episodes, column).values.tolist())
            if len(keys) > 1:
                return True
    return False


def key_of_text(column: str) -> str:
    group, _, key = column.partition(".")
    return key if key and group in OBSERVATIONS else column


def _by_key(recording: Recording) -> dict[str, str]:
    return {key_of_text(column): column for column in sorted(recording.texts)}


def _tasks(recording: Recording) -> dict[str, str]:
    """The columns that may say what to do, by key. A format that records its spaces has only observed text."""
    return {key: column for key, column in _by_key(recording).items() if key == TASK or recording.spaces}


def varying_tasks(datasets: Sequence[tuple[Recording, Sources]], drop: Collection[str]) -> list[str]:
    """The keys of the tasks that differ within the datasets or between them, less those that the user has named."""
    found: dict[str, list[tuple[Recording, str]]] = {}
    for recording, chosen in datasets:
        named = {columns[0] for columns in chosen.values()}
        for key, column in _tasks(recording).items():
            if key not in (*chosen, *drop) and column not in named:
                found.setdefault(key, []).append((recording, column))
    return [key for key, columns in found.items() if _varies(columns)]


def text_keys(spaces: Spaces) -> list[str]:
    return [entry.name.removeprefix("observation.") for entry in spaces.observation.entries if entry.kind == "text"]


def observed_texts(recording: Recording, chosen: Sources, drop: Collection[str], trained: Spaces | None) -> list[str]:
    """With no env: the keys that `chosen` gives text, and any task that varies. A `trained` policy keeps its own."""
    named = {key: columns[0] for key, columns in chosen.items() if columns[0] in recording.texts}
    tasks = {key: column for key, column in _tasks(recording).items() if key not in (*chosen, *drop)}
    if trained:
        found = [key for key in text_keys(trained) if key in tasks]
    else:
        found = varying_tasks([(recording, chosen)], drop)
    return [key for key in (*named, *found) if key not in drop]


def text_sources(recording: Recording, chosen: Sources, spaces: Spaces) -> dict[str, tuple[str, ...]]:
    """The column for each text entry, by the entry's name. An env's only text also takes the task."""
    entries, offered, sources = [e for e in spaces.observation.entries if e.kind == "text"], _by_key(recording), {}
    for entry in entries:
        key = entry.name.removeprefix("observation.")
        sources[entry.name] = chosen.get(key, (offered.get(key) or offered.get(TASK * (len(entries) == 1), ""),))
        if len(sources[entry.name]) > 1 or sources[entry.name][0] not in recording.texts:
            raise DemonstrationError(
                f"{recording.path} has no column of text for {key}. Name one with {setting(f'{key}: COLUMN')}, or "
                f"set --data.drop_observations '[{key}]'. Its text is in: {', '.join(offered.values()) or 'none'}."
            )
    return sources


def untold_tasks(datasets: Sequence[tuple[Recording, Sources]], spaces: Spaces, drop: Collection[str]) -> str:
    """A warning, if the episodes are of several tasks and a policy for these spaces cannot tell them apart."""
    with suppress(DemonstrationError):
        for key in () if text_keys(spaces) else varying_tasks(datasets, drop):
            return (
                f"{', '.join(str(recording.path) for recording, _ in datasets)} has several tasks in its column {key}, "
                "but the env or the checkpoint has no text to observe, so the policy will blend them. Give the env a "
                f"Text entry named {key}, start a new policy with no env, or choose one task's episodes with "
                "demo_episodes."
            )
    return ""
