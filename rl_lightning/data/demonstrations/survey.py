"""What a dataset holds and how it would be read, found in seconds from a sample of its episodes."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from rl_lightning.data.columns import concatenate
from rl_lightning.data.demonstrations.episodes import EpisodeReader
from rl_lightning.data.demonstrations.matching import passed_over
from rl_lightning.data.demonstrations.recording import scattered
from rl_lightning.data.demonstrations.source import Demonstrations
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import DemonstrationError

# For the small columns, and as long again for the frames.
_SECONDS = 3.0
_MAX_EPISODES, _MAX_FILMED_EPISODES, _MAX_BYTES, _MAX_FAULTS = 1000, 16, 2**28, 10


@dataclass(frozen=True)
class DatasetSurvey:
    """The counts are of the episodes that `demo_episodes` chooses, held-out ones included.

    Attributes:
        lengths: The shortest, the median and the longest episode's steps.
        fps: Rows per second, if the format records that.
        sources: The recorded columns that supply each `observation.KEY`, `action` or `action.KEY`, and `reward` and
            `terminated` if anything does.
        facts: What else the format says of how it was read.
        passed_over: Why each other column is not used.
        values: The sampled steps [rows, ...] of each observation entry but pictures, and `action` [rows, size] in the
            order of an action vector. All are in the recording's own units. Faulty episodes give none.
        returns: Of the sampled episodes, or None if there are no rewards.
        sampled_episodes, sampled_frames: How many were looked at. Frames count over all cameras.
        doubt: What a fit that learns from its rewards would stop on.
        faults: What a fit would stop on, each with its mend.
    """

    format: str
    episodes: int
    steps: int
    lengths: tuple[int, float, int]
    fps: float | None
    sources: dict[str, tuple[str, ...]]
    facts: dict[str, str]
    passed_over: dict[str, str]
    values: Columns
    returns: np.ndarray | None
    sampled_episodes: int
    sampled_frames: int
    doubt: str
    faults: tuple[str, ...]


def survey(demonstrations: Demonstrations, spaces: Spaces, index: int = 0) -> DatasetSurvey:
    """Of the dataset at `index`. Raises as a fit would if it cannot be opened, or has no columns that fit `spaces`."""
    reader = demonstrations.own_reader(demonstrations.datasets[index], spaces, needs_rewards=None)
    recording = reader.recording
    faults: list[str] = []
    with _noting(faults):
        demonstrations.check_count()
    order = scattered(recording.chosen)[:_MAX_EPISODES]
    looked_at, values = _sample_values(reader, order, faults)
    frames = _sample_frames(reader, sorted(order[:looked_at]), faults)
    lengths = [recording.lengths[number] for number in recording.chosen]
    rewards = [each.pop("reward") for each in values if "reward" in each]
    return DatasetSurvey(
        format=recording.format,
        episodes=len(lengths),
        steps=sum(lengths),
        lengths=(min(lengths), float(np.median(lengths)), max(lengths)),
        fps=recording.fps,
        sources=reader.sources,
        facts=recording.facts,
        passed_over=passed_over(recording, reader.sources),
        values={name: np.concatenate([each[name] for each in values]) for name in (values[0] if values else ())},
        returns=np.array([each.sum(dtype=np.float64) for each in rewards]) if "reward" in reader.sources else None,
        sampled_episodes=looked_at,
        sampled_frames=frames,
        doubt=recording.doubt if "reward" in reader.sources else "",
        faults=_one_of_each_kind(faults),
    )


def _sample_values(reader: EpisodeReader, order: list[int], faults: list[str]) -> tuple[int, list[Columns]]:
    """How many of the episodes there was time for, and the steps of the sound ones."""
    codec, tables, values, count, size = reader.spaces.action, {}, [], 0, 0
    origin = [reader.spaces.offsets.origin] if reader.spaces.offsets else []
    for episode in _in_time(order):
        count += 1
        with _noting(faults):
            read, length = reader.values([episode]), reader.recording.lengths[episode]
            rows, recorded = reader.rows([episode], read), {name: each.values for name, each in read.items()}
            tables[episode] = {name: rows[name] for name in ("action", "first", "valid", *origin)}
            steps = {"action": np.zeros((length, codec.size), np.float32)}
            for name, part in zip(reader.actions, codec.parts, strict=True):
                steps["action"][:, part.place] = recorded[name][:length].reshape(length, -1)
            shown = [entry.name for entry in reader.spaces.observation.entries if not entry.is_picture]
            values.append({name: recorded[name][:length] for name in (*shown, "reward") if name in recorded} | steps)
            size += sum(column.nbytes for column in values[-1].values())
        if size > _MAX_BYTES:
            break
    if tables:
        with _noting(faults):
            reader.clip_actions(list(tables), concatenate(list(tables.values())))
    return count, values


def _sample_frames(reader: EpisodeReader, episodes: list[int], faults: list[str]) -> int:
    """Decode the first and last frames of a few episodes, and look for the files of all, unless that downloads them."""
    recording, count, cameras = reader.recording, 0, []
    filmed = scattered([number for number in episodes if recording.lengths[number] > 0])[:_MAX_FILMED_EPISODES]
    for camera in reader.cameras.values():
        with _noting(faults):
            camera.check(filmed[:1] if recording.is_remote else episodes)
            cameras.append(camera)
    for episode in _in_time(filmed):
        for camera in cameras:
            with _noting(faults):
                for row in {0, recording.lengths[episode] - 1}:
                    count += len(camera.read(episode, row, row + 1))
    return count


def _in_time(episodes: list[int]) -> Iterator[int]:
    deadline = time.monotonic() + _SECONDS
    for episode in episodes:
        yield episode
        if time.monotonic() > deadline:
            return


def _one_of_each_kind(faults: list[str]) -> tuple[str, ...]:
    """One mistake, such as a wrong decimal mark, spoils every episode, and would crowd out the others."""
    kinds: dict[str, str] = {}
    for fault in faults:
        kinds.setdefault(re.sub(r"(?<!\w)-?\d[\d.,]*", "", fault), fault)
    shown = tuple(kinds.values())[:_MAX_FAULTS]
    more = len(faults) - len(shown)
    return (*shown, f"{more:,} more {'fault was' if more == 1 else 'faults were'} found.") if more else shown


@contextmanager
def _noting(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except DemonstrationError as error:
        if str(error) not in faults:
            faults.append(str(error))
