"""A recording's episodes in the one data layout, checked against the spaces."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from rl_lightning.data.columns import concatenate
from rl_lightning.data.demonstrations.frames import FrameReader
from rl_lightning.data.demonstrations.labels import check_labels, indices
from rl_lightning.data.demonstrations.matching import Matcher, has_masks, key_of
from rl_lightning.data.demonstrations.naming import Sources
from rl_lightning.data.demonstrations.offsets import to_offsets
from rl_lightning.data.demonstrations.ragged import Ragged, times
from rl_lightning.data.demonstrations.recording import LEAVE_OUT, Recording, reading
from rl_lightning.data.demonstrations.tasks import read_keys, text_sources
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
_EPISODES_AT_ONCE = 256


class EpisodeReader:
    """Reads everything but pictures, of many episodes at once. A fault is reported as that of the first of them.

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
        self._leaves = {trees.dotted("action", path): leaf for path, leaf in trees.leaves(spaces.action.space)}
        self.actions = {name: leaf.shape for name, leaf in self._leaves.items()}
        self._wanted = {name: entry.shape for name, entry in self._entries.items()} | self.actions
        self._wanted |= {} if needs_rewards is False else {"reward": (), "terminated": ()}
        self._wanted |= {"terminated": ()} if "terminated" in chosen else {}
        if spaces.masked and has_masks(recording, chosen):
            self._wanted["action_mask"] = (spaces.action.mask_size,)
        self._derived = {name: values.shape[1:] for name, values in self._derive_for(recording.chosen[0]).items()}
        self._texts = text_sources(recording, chosen, spaces)
        numbers = {key: columns for key, columns in chosen.items() if key not in map(key_of, self._texts)}
        matcher = Matcher(recording, numbers, self._derived, spaces.image_size)
        if needs_rewards is None and not matcher.offers("reward"):
            del self._wanted["reward"]
        self.sources = matcher.match({name: each for name, each in self._wanted.items() if name not in self._texts})
        self.sources |= self._texts
        for name, leaf in self._leaves.items():
            check_labels(recording, self.sources[name], leaf)
        if needs_rewards and recording.doubt:
            raise DemonstrationError(recording.doubt)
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

    def read_all(self, episodes: Sequence[int]) -> tuple[list[int], Columns]:
        """The episodes that have a step to learn from, and their rows end to end."""
        columns = {column for columns in self.sources.values() for column in columns}
        self.recording.fetch(episodes, columns.difference(self._derived))
        for frames in self._images.values():
            frames.check(episodes)
        with self.recording.opened():
            rows = concatenate(list(self._blocks(episodes)))
        self.clip_actions(episodes, rows)
        has_steps = rows["valid"][rows["first"]]
        if has_steps.all():
            return list(episodes), rows
        if not has_steps.any():
            raise DemonstrationError(
                f"No step of {self.recording.path} has a next observation or terminates its episode, so nothing can "
                "be learnt from its rewards. If each ends for good, give --data.demo_columns '{terminated: true}'."
            )
        is_kept = rows["valid"] | ~rows["first"]
        return np.compress(has_steps, episodes).tolist(), {name: column[is_kept] for name, column in rows.items()}

    def _blocks(self, episodes: Sequence[int], size: int = _EPISODES_AT_ONCE) -> Iterator[Columns]:
        for start in range(0, len(episodes), size):
            block = episodes[start : start + size]
            try:
                yield self.rows(block, self.values(block))
            except DemonstrationError:
                if size == 1:
                    raise
                # One at a time, the fault gets its own episode and step.
                yield from self._blocks(block, 1)

    def clip_actions(self, episodes: Sequence[int], rows: Columns) -> None:
        """Move them inside the env's bounds, and make them offsets if the learner's are."""
        recorded, rows["action"] = rows["action"], self.spaces.env_action.clip(rows["action"])
        excess = np.abs(recorded - rows["action"])[rows["valid"]]
        if len(excess) and any(((excess > distance).mean(0) > share).any() for distance, share in _OVERSHOOT.items()):
            furthest = episodes[np.cumsum(rows["first"])[rows["valid"]][excess.max(1).argmax()] - 1]
            raise DemonstrationError(
                f"{(excess > min(_OVERSHOOT)).any(1).sum():,} of {len(excess):,} actions in {self.recording.path} lie "
                f"outside {self.spaces.env_action.space}, furthest in episode {self.recording.title(furthest)}. "
                "Convert them to the env's units, name another column with demo_columns, or leave episodes out with "
                "demo_episodes."
            )
        if self.spaces.offsets:
            rows["action"] = to_offsets(rows, self.spaces.offsets, self.recording.path)

    def _lengths(self, episodes: Sequence[int]) -> np.ndarray:
        return np.array([self.recording.lengths[episode] for episode in episodes])

    def values(self, episodes: Sequence[int]) -> dict[str, Ragged]:
        """What was recorded for each of `sources` but pictures: rows of the wanted shape, checked."""
        lengths, subject = self._lengths(episodes), self._subject(episodes[0])
        if lengths.min() < 1:
            raise DemonstrationError(f"{subject} has no steps. {_LEAVE_OUT}.")
        derived, values = [self._derive_for(episode) for episode in episodes if self._derived], {}
        for name, columns in self.sources.items():
            if name in self.cameras:
                continue
            if name in self._texts:
                values[name] = read_keys(self.recording, episodes, columns[0])
                continue
            if name in self._images:
                counts = lengths + self._has_final_frames(episodes, name)
                spans = zip(episodes, counts.tolist(), strict=True)
                values[name] = Ragged.of([self._images[name].read(episode, 0, count) for episode, count in spans])
                continue
            parts = [self._column(episodes, name, column, derived) for column in columns]
            for part, column in zip(parts, columns, strict=True):
                self._check_numbers(episodes[0], part, lengths, name, column)
            counts = np.min([part.counts for part in parts], axis=0)
            joined = np.hstack([part.first(counts).reshape(counts.sum(), -1) for part in parts])
            joined = (joined != 0).min(1, keepdims=True) if name == "terminated" else joined
            if joined.shape[1] != np.prod(shape := self._wanted[name]):
                raise DemonstrationError(
                    f"{subject}: column {' + '.join(columns)} has {joined.shape[1]} values in a row, but "
                    f"{key_of(name)} needs {list(shape)}. {_LEAVE_OUT}."
                )
            joined = indices(joined, leaf) if isinstance(leaf := self._leaves.get(name), trees.Labels) else joined
            values[name] = Ragged(joined.reshape(-1, *shape), counts)
        return values

    def _column(self, episodes: Sequence[int], name: str, column: str, derived: list[Columns]) -> Ragged:
        is_derived = column in self._derived
        with reading(self.recording.place(episodes[0], column), _mend(name)):
            for episode in episodes if name != "terminated" else ():
                self.recording.check(episode, "state" if is_derived else column, name in self.actions)
            if is_derived:
                return Ragged.of([each[column] for each in derived])
            return self.recording.read_many(episodes, column)

    def _check_numbers(self, episode: int, part: Ragged, lengths: np.ndarray, name: str, column: str) -> None:
        subject, values, mend = f"{self._subject(episode)}: column {column}", part.values, _mend(name)
        if ((part.counts < lengths) | (part.counts > lengths + 1)).any():
            raise DemonstrationError(f"{subject} has {len(values)} rows for {lengths[0]} steps. {mend}.")
        if values.dtype.kind not in "biuf":
            raise DemonstrationError(f"{subject} holds {values.dtype}, not numbers. {mend}.")
        if not np.isfinite(values).all():
            place = tuple(np.argwhere(~np.isfinite(values))[0])
            moment = self.recording.moment(episode, min(place[0], lengths[0]))
            raise DemonstrationError(f"{subject} is {values[place]} at {moment}. {mend}.")

    def _refuse_any(self, episode: int, is_wrong: np.ndarray, fault: str) -> None:
        if is_wrong.any():
            moment = self.recording.moment(episode, min(int(is_wrong.argmax()), self.recording.lengths[episode]))
            raise DemonstrationError(f"{self._subject(episode)}: {fault} at {moment}. {_LEAVE_OUT}.")

    def _check_choices(self, episode: int, values: np.ndarray, sizes: tuple[int, ...], column: str) -> None:
        if sizes:
            flat = values.reshape(len(values), -1)
            is_wrong = ((flat < 0) | (flat >= sizes) | (flat % 1 != 0)).any(1)
            self._refuse_any(episode, is_wrong, f"column {column} is none of its space's choices")

    def _check_masks(self, episode: int, rows: Columns) -> None:
        """Where a mask allows nothing, an env takes any action."""
        codec, masks = self.spaces.env_action, rows["action_mask"]
        taken = rows["action"][:, : len(codec.sizes)].astype(int) + np.cumsum((0, *codec.sizes[:-1]))
        is_allowed = (np.take_along_axis(masks, taken, 1) | codec.is_stuck(masks)).all(1)
        self._refuse_any(episode, rows["valid"] & ~is_allowed, "its mask forbids the action")

    def _subject(self, episode: int) -> str:
        return f"Episode {self.recording.title(episode)} of {self.recording.path}"

    def _has_final_frames(self, episodes: Sequence[int], name: str) -> np.ndarray:
        with reading(self.recording.place(episodes[0], column := self._images[name].column)):
            return np.array([self.recording.has_final_frame(episode, column) for episode in episodes], bool)

    def rows(self, episodes: Sequence[int], values: dict[str, Ragged]) -> Columns:
        """The episodes' `values` as rows. Where no final observation was recorded, the last one stands in."""
        lengths = self._lengths(episodes)
        ended = values["terminated"].at(lengths - 1) if "terminated" in values else np.zeros(len(lengths), bool)
        counts = self._count_steps(episodes, values, ended) + 1
        time, last = times(counts), np.repeat(counts - 2, counts)
        valid, ended = time <= last, np.repeat(ended, counts)
        actions = self.spaces.env_action.encode([values[name].first(counts) for name in self.actions])
        rewards = values["reward"].first(counts) if "reward" in values else 0
        rows = {
            "action": np.where(valid[:, None], actions, np.float32(0)),
            "reward": np.where(valid, rewards, 0).astype(np.float32),
            "first": time == 0,
            "terminated": (time == last) & ended,
            "truncated": (time == last) & ~ended,
            "valid": valid,
        }
        for name, entry in self._entries.items():
            if name in values:
                seen = values[name].first(counts) - entry.start if entry.sizes else values[name].first(counts)
                self._check_choices(episodes[0], seen, entry.sizes, " + ".join(self.sources[name]))
                rows[name] = seen.astype(entry.dtype)
        codec = self.spaces.env_action
        self._check_choices(episodes[0], rows["action"][:, : len(codec.sizes)], codec.sizes, "action")
        if "action_mask" in values:
            rows["action_mask"] = values["action_mask"].first(counts) != 0
            self._check_masks(episodes[0], rows)
        elif self.spaces.masked:
            rows["action_mask"] = np.ones((len(time), codec.mask_size), bool)
        return rows

    def _count_steps(self, episodes: Sequence[int], values: dict[str, Ragged], ended: np.ndarray) -> np.ndarray:
        """A stand-in for the final observation would teach a model that the last action changes nothing.

        So for replay that action is dropped, unless it terminates the episode or brings a demonstration's only reward.
        """
        lengths = self._lengths(episodes)
        if "reward" not in values:
            return lengths
        finals = [
            values[name].counts > lengths if name in values else self._has_final_frames(episodes, name)
            for name in self._entries
        ]
        is_kept = ended | np.all(finals, axis=0)
        if not self.recording.is_log:
            last, before = (values["reward"].at(np.maximum(lengths - back, 0)) != 0 for back in (1, 2))
            is_kept |= (lengths == 1) | (last & ~before)
        return lengths - ~is_kept


def _mend(name: str) -> str:
    if name == key_of(name):
        return _LEAVE_OUT
    return f"Correct it, {LEAVE_OUT}, or the column with --data.drop_observations '[{key_of(name)}]'"
