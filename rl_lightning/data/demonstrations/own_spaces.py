"""The spaces of a recording that is used with no env."""

import math
from collections.abc import Sequence
from dataclasses import replace

import gymnasium as gym
import numpy as np

from rl_lightning.data.demonstrations.labels import labels_of
from rl_lightning.data.demonstrations.levels import levels_of
from rl_lightning.data.demonstrations.matching import (
    KINDS,
    NOT_OBSERVED,
    Shape,
    action_columns,
    has_masks,
    is_bookkeeping,
    key_of,
    refuse_unusable,
    shape_of,
)
from rl_lightning.data.demonstrations.naming import Sources, setting
from rl_lightning.data.demonstrations.recording import (
    ACTIONS,
    OBSERVATIONS,
    REWARDS,
    WHOLE_OBSERVATIONS,
    Recording,
    reading,
)
from rl_lightning.data.demonstrations.tasks import key_of_text, observed_texts
from rl_lightning.envs import trees
from rl_lightning.envs.images import Size, resized_shape
from rl_lightning.envs.spaces import Spaces, without_entries
from rl_lightning.envs.trees import squeezed
from rl_lightning.errors import DemonstrationError

# Whole numbers that span more than this are taken for amounts, such as a servo's ticks or a valve's percent.
_MOST_ACTIONS, _MOST_STATES = 64, 10_000


def spaces_of(
    recording: Recording,
    chosen: Sources,
    drop: Sequence[str],
    size: Size | None,
    trained: Spaces | None,
    is_continuous: bool,
) -> Spaces:
    """The policy observes what `chosen` names, or else every observation that was recorded.

    Bookkeeping is left out. A `trained` policy goes on observing what it did, if that is all there.
    Unless the format records bounds there are none, so that a policy can go on to other data of the same robot.
    """
    texts = observed_texts(recording, chosen, drop, trained)
    # Text is added last, and naming it leaves the other observations as they were.
    chosen = {key: columns for key, columns in chosen.items() if columns[0] not in recording.texts}
    drop = [key for key in drop if recording.spaces or key not in map(key_of_text, recording.texts)]
    leaves = _Leaves(recording, chosen, size, trained)
    observed = {key: each for key, each in chosen.items() if not key.startswith(NOT_OBSERVED) and key not in KINDS}
    if recording.spaces and not observed:
        observation = _recorded_observation(recording, [*drop, *texts], size)
    else:
        if not observed:
            observed, before = _observations(recording, chosen), leaves.observed_before
            is_all_there = before and before.keys() <= observed.keys()
            unseen = [
                key
                for key, (column,) in observed.items()
                if is_all_there or column in recording.outcomes or is_bookkeeping(recording, column)
            ]
            # A column that would be passed over may be dropped all the same.
            drop = [key for key in drop if not {key, f"observation.{key}"} & recording.unusable.keys()]
            drop += [key for key in unseen if key not in before]
        kept = [key for key in observed if key not in drop]
        is_plain = len(kept) == 1 and kept[0] in WHOLE_OBSERVATIONS and _is_plain(recording, kept[0], trained)
        _check_present(recording, observed)
        # Measuring what is dropped might download a video.
        entries = {key: leaves.observation("observation" if is_plain else key, observed[key], is_plain) for key in kept}
        observation = gym.spaces.Dict({key: entries.get(key, gym.spaces.Discrete(1)) for key in observed})
        if is_plain:
            observation, drop = trees.at(without_entries(observation, drop), (kept[0],)), []
    actions = action_columns(recording, chosen) or {"action": ("action",)}
    if recording.spaces and "action" not in chosen:
        action = recording.spaces[1]
    elif "action" in actions:
        action = leaves.action("action", actions["action"], is_continuous)
    else:
        parts = [
            (key.removeprefix("action."), leaves.action(key, columns, is_continuous))
            for key, columns in actions.items()
        ]
        action = gym.spaces.Dict(parts)
    spaces = Spaces.of(with_texts(observation, texts), action, drop)
    return replace(spaces, masked=bool(spaces.action.sizes) and has_masks(recording, chosen))


def _is_plain(recording: Recording, key: str, trained: Spaces | None) -> bool:
    """Whether the one array that is observed stands alone, and not in a dict under `key`."""
    if trained is None:
        return recording.is_log
    return f"observation.{key}" not in trained.names


def with_texts(observation: gym.Space, keys: Sequence[str]) -> gym.Space:
    held = {key_of(trees.dotted("observation", path)) for path, _ in trees.leaves(observation)}
    if not (added := [(key, trees.any_text()) for key in keys if key not in held]):
        return observation
    own = observation.spaces.items() if isinstance(observation, gym.spaces.Dict) else [("observation", observation)]
    return gym.spaces.Dict([*own, *added])


def _recorded_observation(recording: Recording, drop: Sequence[str], size: Size | None) -> gym.Space:
    assert recording.spaces is not None
    leaves = {trees.dotted("observation", path): leaf for path, leaf in trees.leaves(recording.spaces[0])}
    for name in recording.images:
        if leaves[name].dtype == np.uint8:
            leaves[name] = gym.spaces.Box(0, 255, resized_shape(leaves[name].shape, size), np.uint8)
    observation = trees.with_leaves(recording.spaces[0], iter(leaves.values()))
    return trees.without(observation, set(map(key_of, recording.unusable)).difference(drop))


def _observations(recording: Recording, chosen: Sources) -> dict[str, tuple[str, ...]]:
    taken = {column for key, columns in chosen.items() if key not in KINDS for column in columns}
    columns = [name for name in recording.columns if not name.startswith(NOT_OBSERVED)]
    marked = {key_of(name): name for name in columns if name.startswith("observation")}
    if recording.is_log:
        refuse_unusable(recording, OBSERVATIONS)
        columns = [name for name in columns if name not in (*ACTIONS, *REWARDS)]
        parted = [(name, *name.partition(".")[::2]) for name in columns if name not in recording.layout]
        marked = {key or "observation": name for name, group, key in parted if group in OBSERVATIONS}
    found = marked or {key_of(name): name for name in columns}
    return {key: (name,) for key, name in found.items() if name not in taken}


def _check_present(recording: Recording, sources: Sources) -> None:
    for key, columns in sources.items():
        refuse_unusable(recording, columns)
        for column in set(columns).difference(recording.columns):
            raise DemonstrationError(
                f"{recording.path} has no column {column}. It has: {', '.join(sorted(recording.columns))}. "
                f"Name one with {setting(f'{key}: COLUMN')}."
            )


class _Leaves:
    """The space of each entry and of each part of the action."""

    def __init__(self, recording: Recording, chosen: Sources, size: Size | None, trained: Spaces | None) -> None:
        self._recording, self._chosen, self._size = recording, chosen, size
        _check_present(recording, {kind: chosen[kind] for kind in KINDS if kind in chosen})
        entries = trained.observation.entries if trained else []
        self.observed_before = {key_of(entry.name): entry for entry in entries if entry.kind != "text"}
        roots = {"observation": trained.observation.space, "action": trained.action.space} if trained else {}
        self._before = {
            key_of(trees.dotted(root, path)): leaf for root in roots for path, leaf in trees.leaves(roots[root])
        }

    def observation(self, key: str, columns: tuple[str, ...], is_whole: bool = False) -> gym.Space:
        """An observation that is one whole number is the index of a state."""
        shape, entry = self._shape(key, columns), self.observed_before.get(key)
        kind = entry.kind if entry else None
        if entry and kind == "vector" and squeezed(entry.shape) == squeezed(shape):
            return _unbounded(entry.shape)
        if len(columns) == 1 and columns[0] in self._recording.images:
            return levels_of(self._recording, columns[0]).space(self._size, prefers_pixels=kind == "pixels")
        if entry and entry.sizes and squeezed(entry.shape) == squeezed(shape):
            return self._before[key]
        if span := self._choices(columns, _MOST_STATES if is_whole and not squeezed(shape) else 0):
            return discrete(np.minimum(span[0], 0), span[1])
        return _unbounded(shape or (1,) if is_whole else shape)

    def action(self, key: str, columns: tuple[str, ...], is_continuous: bool) -> gym.Space:
        recording, shape, before = self._recording, self._shape(key, columns), self._before.get(key)
        is_told = any(set(columns) & set(self._chosen.get(kind, ())) for kind in KINDS)
        if before is not None and not is_told and squeezed(before.shape or ()) == squeezed(shape):
            return before
        if len(columns) == 1 and columns[0] in recording.words:
            return labels_of(recording, columns[0])
        # A robot's gripper is often 0 or 1, and is imitated with the rest of its action.
        may_choose = (recording.is_log or key == "action") and not is_continuous
        span = self._choices(columns, _MOST_ACTIONS if may_choose else 0)
        if span is None:
            return _unbounded(shape or (1,) if recording.is_log and key == "action" else shape)
        if len(span[0]) == 1 and key == "action" and has_masks(recording, self._chosen):
            first = min(1, max(0, int(span[0][0])))
            size = math.prod(self._shape("action_mask", self._chosen.get("action_mask", ("action_mask",))))
            return gym.spaces.Discrete(size, start=first if span[1][0] >= size else 0)
        if not is_told:
            names = ", ".join(columns)
            mend = setting(f"continuous: [{names}]")
            recording.facts["Choices"] = f"{names} holds a few whole numbers. If they are amounts, give {mend}"
        return discrete(*span)

    def _shape(self, key: str, columns: tuple[str, ...]) -> Shape:
        _check_present(self._recording, {key: columns})
        shapes = [shape_of(self._recording, column) for column in columns]
        return shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)

    def _choices(self, columns: tuple[str, ...], most: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The least and the greatest of each variable, if the user or `most` makes them choices."""
        recording = self._recording
        discrete, continuous = (set(columns) & set(self._chosen.get(kind, ())) for kind in KINDS)
        if discrete and continuous:
            raise DemonstrationError(
                f"demo_columns joins {min(discrete)}, which is discrete, with {min(continuous)}. Give each its own key."
            )
        if columns[0] in recording.images or continuous or not (discrete or most):
            return None
        if not (discrete or all(_is_whole(recording, recording.sample(column)) for column in columns)):
            return None
        parts = []
        for column in columns:
            with reading(f"column {column} of {recording.path}"):
                values = recording.read_many(recording.chosen, column).values
            parts.append(values.reshape(len(values), -1))
        if not (discrete or all(_is_whole(recording, part) for part in parts)):
            return None
        # A value that is no number is reported with its episode, once that is read.
        variables = [each[np.isfinite(each)] for part in parts for each in part.T]
        lows, highs = np.array([(each.min(), each.max()) if len(each) else (0, 0) for each in variables], int).T
        return (lows, highs) if discrete or has_masks(recording, self._chosen) or (highs - lows < most).all() else None


def _is_whole(recording: Recording, values: np.ndarray | None) -> bool:
    if values is None or values.dtype.kind != "f":
        return values is not None and values.dtype.kind in "biu"
    return not recording.keeps_types and not (values[np.isfinite(values)] % 1).any()


def _unbounded(shape: Shape) -> gym.Space:
    return gym.spaces.Box(-np.inf, np.inf, shape, np.float32)


def discrete(lows: np.ndarray, highs: np.ndarray) -> gym.Space:
    if len(lows) == 1:
        return gym.spaces.Discrete(int(highs[0] - lows[0]) + 1, start=int(lows[0]))
    return gym.spaces.MultiDiscrete(highs - lows + 1, start=lows)
