"""A recording's episodes in the one data layout, checked against the spaces."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from rl_lightning.data.demonstrations.formats import reading
from rl_lightning.data.demonstrations.matching import match_columns
from rl_lightning.data.demonstrations.recording import Recording
from rl_lightning.envs import trees
from rl_lightning.envs.images import resized_shape
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import DemonstrationError

# From an episode's recorded `state` column and the names that are wanted, to more columns.
Derive = Callable[[Columns, Collection[str]], Columns]

_LEAVE_OUT = "Correct it, or leave the episode out with demo_episodes"
# Distances beyond an action's bounds, in half ranges, each with the share of steps that may lie further out. Gaussian
# exploration that was logged before the env clipped it stays within these, and other units do not.
_OVERSHOOT = {0.05: 0.5, 1: 0.1, 10: 0}


class EpisodeReader:
    """Reads everything but images.

    Args:
        recording: What to read.
        spaces: What the columns must fit.
        chosen: `demo_columns`.
        needs_rewards: Whether the algorithm learns from rewards. If not, they are zero.
        derive: A task's way to complete an episode.

    Attributes:
        cameras: The recorded column of each image entry, once an episode has been read.
    """

    def __init__(
        self,
        recording: Recording,
        spaces: Spaces,
        chosen: Mapping[str, str],
        needs_rewards: bool,
        derive: Derive | None = None,
    ) -> None:
        self.recording, self.spaces, self._chosen, self._derive = recording, spaces, chosen, derive
        self._actions = {trees.dotted("action", path): leaf.shape for path, leaf in trees.leaves(spaces.action.space)}
        self._wanted = {entry.name: entry.shape for entry in spaces.observation.entries} | self._actions
        self._wanted |= {"reward": ()} if needs_rewards else {}
        self._wanted |= {"terminated": ()} if "terminated" in chosen else {}
        self.cameras: dict[str, str] = {}

    def read_all(self, episodes: Sequence[int]) -> list[Columns]:
        tables = [self._read(episode) for episode in episodes]
        excess = []
        for table in tables:
            recorded, table["action"] = table["action"], self.spaces.action.clip(table["action"])
            excess.append(np.abs(recorded - table["action"])[:-1])
        joined = np.concatenate(excess)
        if any(((joined > distance).mean(0) > share).any() for distance, share in _OVERSHOOT.items()):
            raise DemonstrationError(
                f"{(joined > min(_OVERSHOOT)).any(1).sum():,} of {len(joined):,} actions in {self.recording.path} lie "
                f"outside {self.spaces.action.space}, furthest in episode "
                f"{episodes[int(np.argmax([each.max() for each in excess]))]}. Convert them to the env's units, name "
                "another column with demo_columns, or leave episodes out with demo_episodes."
            )
        return tables

    def _read(self, episode: int) -> Columns:
        """The episode's rows. Where no final observation was recorded, the last one stands in.

        That would teach a model that the last action changes nothing. So for replay that action is dropped, unless
        it terminates the episode or brings a sparse reward.
        """
        recording, place = self.recording, f"episode {episode} of {self.recording.path}"
        length, subject = recording.lengths[episode], f"E{place[1:]}"
        if length < 1:
            raise DemonstrationError(f"{subject} has no steps. {_LEAVE_OUT}.")
        with reading(place):
            recorded = recording.read(episode)
            if self._derive:
                recorded = self._derive(recorded, self._wanted) | recorded
        offered = {name: values.shape[1:] for name, values in recorded.items()}
        offered |= {name: resized_shape(shape, self.spaces.image_size) for name, shape in recording.images.items()}
        sources = match_columns(self._wanted, offered, self._chosen, subject)
        self.cameras = {name: column for name, column in sources.items() if column not in recorded}
        for name, column in sources.items():
            is_derived = column not in recording.shapes and column not in recording.images
            if name != "terminated":
                with reading(f"column {column} in {place}"):
                    recording.check(episode, "state" if is_derived else column, name in self._actions)

        def checked(column: str, shape: tuple[int, ...]) -> np.ndarray:
            return _checked(recorded[column], length, f"{subject}: column {column}").reshape(-1, *shape)

        values = {name: checked(column, self._wanted[name]) for name, column in sources.items() if column in recorded}
        ended = values.get("terminated", recorded.get("terminated", np.zeros(length))).ravel()[length - 1] != 0
        rewards = values.get("reward", np.zeros(length))[:length]
        is_needed = "reward" not in values or ended or length == 1 or (rewards[-1] and not rewards[-2])
        steps = length if recording.has_final_observations or is_needed else length - 1
        rows = self._steps([values[name][:steps] for name in self._actions], rewards[:steps], ended)
        for entry in self.spaces.observation.entries:
            if entry.name in values:
                rows[entry.name] = _with_final(values[entry.name] - (entry.start if entry.sizes else 0), steps)
                _check_choices(rows[entry.name], entry.sizes, f"{subject}: column {sources[entry.name]}")
                rows[entry.name] = rows[entry.name].astype(entry.dtype)
        sizes = self.spaces.action.sizes
        _check_choices(rows["action"][:, : len(sizes)], sizes, f"{subject}: column action")
        if self.spaces.masked:
            shape = (self.spaces.action.mask_size,)
            masks = checked("action_mask", shape) if "action_mask" in recorded else np.ones((length, *shape))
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


def _checked(values: np.ndarray, length: int, subject: str) -> np.ndarray:
    if len(values) not in (length, length + 1):
        raise DemonstrationError(f"{subject} has {len(values)} rows for {length} steps. {_LEAVE_OUT}.")
    if values.dtype.kind not in "biuf":
        raise DemonstrationError(f"{subject} holds {values.dtype}, not numbers. {_LEAVE_OUT}.")
    if not np.isfinite(values).all():
        place = tuple(np.argwhere(~np.isfinite(values))[0])
        raise DemonstrationError(f"{subject} is {values[place]} at step {place[0]}. {_LEAVE_OUT}.")
    return values


def _check_choices(values: np.ndarray, sizes: tuple[int, ...], subject: str) -> None:
    flat = values.reshape(len(values), -1)
    if sizes and (wrong := ((flat < 0) | (flat >= sizes) | (flat % 1 != 0)).any(1)).any():
        raise DemonstrationError(f"{subject} is none of its space's choices at step {wrong.argmax()}. {_LEAVE_OUT}.")


def _with_final(values: np.ndarray, length: int) -> np.ndarray:
    return values[np.minimum(np.arange(length + 1), len(values) - 1)]
