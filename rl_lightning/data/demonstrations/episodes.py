"""A recording's episodes in the one data layout, checked against the spaces."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from rl_lightning.data.demonstrations.frames import FrameReader
from rl_lightning.data.demonstrations.matching import Matcher, Sources, key_of
from rl_lightning.data.demonstrations.recording import LEAVE_OUT, Recording, reading
from rl_lightning.envs import trees
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import DemonstrationError

# From an episode's recorded `state` column and the names that are wanted, to more columns.
Derive = Callable[[Columns, Collection[str]], Columns]

_LEAVE_OUT = f"Correct it, or {LEAVE_OUT}"
# Distances beyond an action's bounds, in half ranges, each with the share of steps that may lie further out. Gaussian
# exploration that was logged before the env clipped it stays within these, and other units do not.
_OVERSHOOT = {0.05: 0.5, 1: 0.1, 10: 0}


class EpisodeReader:
    """Reads everything but pictures.

    Args:
        recording: What to read.
        spaces: What the columns must fit.
        chosen: `demo_columns`.
        needs_rewards: Whether the algorithm learns from rewards. If not, they are zero. None reads any that there are.
        derive: A task's way to complete an episode.

    Attributes:
        sources: The columns of each observation entry and part of the action, and of any reward, ending and mask.
        actions: The shape of each part of the action.
        cameras: What reads each picture entry.
    """

    def __init__(
        self,
        recording: Recording,
        spaces: Spaces,
        chosen: Sources,
        needs_rewards: bool | None,
        derive: Derive | None = None,
    ) -> None:
        self.recording, self.spaces, self._derive = recording, spaces, derive
        self._entries = {entry.name: entry for entry in spaces.observation.entries}
        self.actions = {trees.dotted("action", path): leaf.shape for path, leaf in trees.leaves(spaces.action.space)}
        self._wanted = {name: entry.shape for name, entry in self._entries.items()} | self.actions
        self._wanted |= {} if needs_rewards is False else {"reward": (), "terminated": ()}
        self._wanted |= {"terminated": ()} if "terminated" in chosen else {}
        if spaces.masked and "action_mask" in recording.shapes:
            self._wanted["action_mask"] = (spaces.action.mask_size,)
        self._derived = {name: values.shape[1:] for name, values in self._derive_for(recording.chosen[0]).items()}
        matcher = Matcher(recording, chosen, self._derived, spaces.image_size)
        if needs_rewards is None and not matcher.offers("reward"):
            del self._wanted["reward"]
        self.sources = matcher.match(self._wanted)
        self._images = {
            name: FrameReader(recording, self.sources[name][0], entry, spaces)
            for name, entry in self._entries.items()
            if self.sources[name][0] in recording.images
        }
        self.cameras = {name: frames for name, frames in self._images.items() if frames.entry.is_picture}

    def _derive_for(self, episode: int) -> Columns:
        if not self._derive or "state" not in self.recording.shapes:
            return {}
        with reading(self.recording.place(episode, "state")):
            derived = self._derive({"state": self.recording.read(episode, "state")}, self._wanted)
        return {name: values for name, values in derived.items() if name not in self.recording.columns}

    def read_all(self, episodes: Sequence[int]) -> list[Columns]:
        columns = {column for columns in self.sources.values() for column in columns}
        self.recording.fetch(episodes, columns.difference(self._derived))
        for frames in self._images.values():
            frames.check(episodes)
        tables = {episode: self.rows(episode, self.values(episode)) for episode in episodes}
        self.clip_actions(tables)
        return list(tables.values())

    def clip_actions(self, tables: Mapping[int, Columns]) -> None:
        excess = {}
        for episode, table in tables.items():
            recorded, table["action"] = table["action"], self.spaces.action.clip(table["action"])
            excess[episode] = np.abs(recorded - table["action"])[:-1]
        joined = np.concatenate(list(excess.values()))
        if any(((joined > distance).mean(0) > share).any() for distance, share in _OVERSHOOT.items()):
            raise DemonstrationError(
                f"{(joined > min(_OVERSHOOT)).any(1).sum():,} of {len(joined):,} actions in {self.recording.path} lie "
                f"outside {self.spaces.action.space}, furthest in episode "
                f"{max(excess, key=lambda episode: excess[episode].max())}. Convert them to the env's units, name "
                "another column with demo_columns, or leave episodes out with demo_episodes."
            )

    def values(self, episode: int) -> Columns:
        """What was recorded for each of `sources` but pictures: [time, *wanted shape], checked."""
        recording, subject = self.recording, self._subject(episode)
        if (length := recording.lengths[episode]) < 1:
            raise DemonstrationError(f"{subject} has no steps. {_LEAVE_OUT}.")
        derived, values = self._derive_for(episode), {}
        for name, columns in self.sources.items():
            if name in self.cameras:
                continue
            if name in self._images:
                values[name] = self._images[name].read(episode, 0, length + self._has_final_frame(episode, name))
                continue
            parts = [self._column(episode, name, column, derived) for column in columns]
            joined = np.hstack([part.reshape(len(part), -1)[: min(map(len, parts))] for part in parts])
            joined = (joined != 0).min(1, keepdims=True) if name == "terminated" else joined
            if joined.shape[1] != np.prod(shape := self._wanted[name]):
                raise DemonstrationError(
                    f"{subject}: column {' + '.join(columns)} has {joined.shape[1]} values in a row, but "
                    f"{key_of(name)} needs {list(shape)}. {_LEAVE_OUT}."
                )
            values[name] = joined.reshape(-1, *shape)
        return values

    def _column(self, episode: int, name: str, column: str, derived: Columns) -> np.ndarray:
        mend = _LEAVE_OUT
        if name != key_of(name):
            mend = f"Correct it, {LEAVE_OUT}, or the column with --data.drop_observations '[{key_of(name)}]'"
        with reading(self.recording.place(episode, column), mend):
            if name != "terminated":
                self.recording.check(episode, "state" if column in derived else column, name in self.actions)
            values = derived[column] if column in derived else self.recording.read(episode, column)
        _check_numbers(values, self.recording.lengths[episode], f"{self._subject(episode)}: column {column}", mend)
        return values

    def _subject(self, episode: int) -> str:
        return f"Episode {episode} of {self.recording.path}"

    def _has_final_frame(self, episode: int, name: str) -> bool:
        with reading(self.recording.place(episode, column := self._images[name].column)):
            return self.recording.has_final_frame(episode, column)

    def rows(self, episode: int, values: Columns) -> Columns:
        """An episode's `values` as rows. Where no final observation was recorded, the last one stands in.

        That would teach a model that the last action changes nothing. So for replay that action is dropped, unless
        it terminates the episode or brings a sparse reward.
        """
        length, subject = self.recording.lengths[episode], self._subject(episode)
        ended = np.bool_("terminated" in values and values["terminated"][length - 1])
        rewards = values.get("reward", np.zeros(length))[:length]
        is_needed = "reward" not in values or ended or length == 1 or (rewards[-1] and not rewards[-2])
        finals = (len(values[n]) > length if n in values else self._has_final_frame(episode, n) for n in self._entries)
        steps = length if is_needed or all(finals) else length - 1
        rows = self._steps([values[name][:steps] for name in self.actions], rewards[:steps], ended)
        for name, entry in self._entries.items():
            if name in values:
                rows[name] = _with_final(values[name] - entry.start if entry.sizes else values[name], steps)
                _check_choices(rows[name], entry.sizes, f"{subject}: column {' + '.join(self.sources[name])}")
                rows[name] = rows[name].astype(entry.dtype)
        sizes = self.spaces.action.sizes
        _check_choices(rows["action"][:, : len(sizes)], sizes, f"{subject}: column action")
        if self.spaces.masked:
            masks = values.get("action_mask", np.ones((length, self.spaces.action.mask_size)))
            rows["action_mask"] = _with_final(masks != 0, steps)
        return rows

    def _steps(self, actions: list[np.ndarray], rewards: np.ndarray, ended: np.bool_) -> Columns:
        length, time = len(rewards), np.arange(len(rewards) + 1)
        return {
            "action": np.pad(self.spaces.action.encode(actions), ((0, 1), (0, 0))),
            "reward": np.pad(rewards, (0, 1)).astype(np.float32),
            "first": time == 0,
            "terminated": (time == length - 1) & ended,
            "truncated": (time == length - 1) & ~ended,
            "valid": time < length,
        }


def _check_numbers(values: np.ndarray, length: int, subject: str, mend: str) -> None:
    if len(values) not in (length, length + 1):
        raise DemonstrationError(f"{subject} has {len(values)} rows for {length} steps. {mend}.")
    if values.dtype.kind not in "biuf":
        raise DemonstrationError(f"{subject} holds {values.dtype}, not numbers. {mend}.")
    if not np.isfinite(values).all():
        place = tuple(np.argwhere(~np.isfinite(values))[0])
        raise DemonstrationError(f"{subject} is {values[place]} at step {place[0]}. {mend}.")


def _check_choices(values: np.ndarray, sizes: tuple[int, ...], subject: str) -> None:
    flat = values.reshape(len(values), -1)
    if sizes and (wrong := ((flat < 0) | (flat >= sizes) | (flat % 1 != 0)).any(1)).any():
        raise DemonstrationError(f"{subject} is none of its space's choices at step {wrong.argmax()}. {_LEAVE_OUT}.")


def _with_final(values: np.ndarray, length: int) -> np.ndarray:
    return values[np.minimum(np.arange(length + 1), len(values) - 1)]
