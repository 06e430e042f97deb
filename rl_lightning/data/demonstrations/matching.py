"""Which recorded columns supply each entry of some spaces."""

import math
import re
from collections.abc import Mapping, Sequence

from rl_lightning.data.demonstrations.levels import levels_of
from rl_lightning.data.demonstrations.naming import Sources
from rl_lightning.data.demonstrations.recording import ACTIONS, REWARDS, Recording
from rl_lightning.envs.images import Size, resized_shape
from rl_lightning.envs.trees import squeezed
from rl_lightning.errors import DemonstrationError, did_you_mean

Shape = tuple[int, ...]

# What LeRobot, Diffusion Policy and their converters call the entries that their own envs give.
_OTHER_NAMES = {"observation": ("state", "obs", "observations"), "agent_pos": ("state",), "pixels": ("image", "img")}
_OTHER_NAMES |= {"action": ACTIONS[1:], "reward": REWARDS[1:]}
_PREFIXES = ("", "observation.", "observation.images.", "obs.", "observations.")
# `next.done` marks every episode's last frame, so alone it does not tell an ending from a time limit.
_ENDINGS = (("next.done", "next.success"), ("terminated",))
NOT_OBSERVED = ("action", "reward", "terminated", "truncated", "next.")
# The keys of `demo_columns` that say which kind of space a column gets when there is no env.
KINDS = ("discrete", "continuous")
_ACTION_PART = re.compile(r"actions?[._](?!mask$|(?:.*[._])?is_pad$)(.+)")
_BOOKKEEPING = re.compile(
    r".*time_?stamp.*|(?:(?:wall|unix|sim|system|elapsed|receive|capture)_?)?(?:time|clock)s?(?:_[mun]?s|_sec)?|t"
    r"|(?:episode|step|time_?step)s?|(?:(?:episode|frame|step|task|subtask)_)?(?:index|idx|id|number)|stage"
    r"|dones?|terminals?|timeouts?|success|discount|is_(?:first|last|terminal|success)|next_.*",
    re.IGNORECASE,
)
# September 2001, in seconds. Finer units give more.
_UNIX_TIME = 1e9


def is_bookkeeping(recording: Recording, column: str) -> bool:
    """Whether it tells of the recording or of what came next, which a deployed policy cannot know."""
    # A temperature, and the stage of a disease or of a process.
    is_measured = recording.is_log and column in ("T", "stage", "Stage")
    if column in recording.layout or (_BOOKKEEPING.fullmatch(column) and not is_measured):
        return True
    values = recording.sample(column) if column in recording.shapes else None
    if values is None or values.dtype.kind not in "iuf" or len(values) < 2:
        return False
    return bool((values > _UNIX_TIME).all() and (values[1:] >= values[:-1]).mean() > 0.9)


def key_of(name: str) -> str:
    """An entry's name as `demo_columns` has it: `observation.arm` is `arm`."""
    return name.removeprefix("observation.")


def shape_of(recording: Recording, column: str) -> Shape:
    """Of a row as it is stored, if that differs from what the metadata declares."""
    if column in recording.images:
        return levels_of(recording, column).shape
    declared, values = recording.shapes[column], recording.sample(column)
    return declared if values is None or math.prod(values.shape[1:]) == math.prod(declared) else values.shape[1:]


def action_columns(recording: Recording, chosen: Sources) -> dict[str, tuple[str, ...]]:
    """The columns of the action, or of each part of one that was recorded in parts, by its key."""
    if named := {key: columns for key, columns in chosen.items() if key.partition(".")[0] == "action"}:
        return named
    for name in ACTIONS:
        if name in recording.shapes:
            return {"action": (name,)}
    return {key: (column,) for key, column in _action_parts(recording).items()}


def has_masks(recording: Recording, chosen: Sources) -> bool:
    return "action_mask" in chosen or "action_mask" in recording.shapes


def _action_parts(recording: Recording) -> dict[str, str]:
    found = filter(None, map(_ACTION_PART.fullmatch, recording.shapes))
    return {f"action.{each[1]}": each[0] for each in found if not _BOOKKEEPING.fullmatch(each[1])}


class Matcher:
    """Finds the columns for the entries of some spaces.

    Args:
        chosen: `demo_columns`.
        derived: The row shapes of the columns that a task adds.
        size: What images are resized to.
    """

    def __init__(self, recording: Recording, chosen: Sources, derived: Mapping[str, Shape], size: Size | None) -> None:
        self._recording, self._chosen, self._derived, self._size = recording, chosen, derived, size
        self._offered = recording.columns | dict(derived)

    def match(self, wanted: Mapping[str, Shape]) -> dict[str, tuple[str, ...]]:
        """`terminated` is left out unless something supplies it."""
        keys = list(dict.fromkeys([*map(key_of, wanted), "reward", "terminated"]))
        for key in self._chosen:
            if key not in (*keys, *KINDS):
                hint = did_you_mean(key, keys) or f" It can set: {', '.join(keys)}."
                raise DemonstrationError(f"demo_columns sets {key!r}, which is not among the env's entries.{hint}")
        needed = {name: shape for name, shape in wanted.items() if name != "terminated" or self.offers(name)}
        return {name: self._match(key_of(name), shape) for name, shape in needed.items()}

    def offers(self, key: str) -> bool:
        return key in self._chosen or bool(self._present(key))

    def _present(self, key: str) -> list[tuple[str, ...]]:
        """The sources that `key` may have, the likeliest first."""
        parts = _action_parts(self._recording)
        names = [key, key.removeprefix("pixels."), *_OTHER_NAMES.get(key, ()), parts.get(key, key)]
        # robomimic's `states` are its simulator's.
        names += ["states"] if key == "observation" and "states" not in self._recording.layout else []
        candidates: list[tuple[str, ...]] = [(prefix + name,) for name in names for prefix in _PREFIXES]
        if key in self._chosen:
            candidates = [self._chosen[key]]
        elif key == "terminated":
            candidates = list(_ENDINGS)
        elif key == "action" and parts:
            candidates.append(tuple(parts.values()))
        return [columns for columns in candidates if all(column in self._offered for column in columns)]

    def _match(self, key: str, shape: Shape) -> tuple[str, ...]:
        present, flag = self._present(key), f"--data.demo_columns '{{{key}: COLUMN}}'"
        place = f"Episode {self._recording.chosen[0]} of {self._recording.path}"
        for columns in present:
            if (
                all(self._fits((each,), shape) for each in columns)
                if key == "terminated"
                else self._fits(columns, shape)
            ):
                self._check_order(key, columns)
                return columns
        if present:
            mend = "Resize both with --data.image_size" if len(shape) == 3 else f"Name another column with {flag}"
            raise DemonstrationError(
                f"{place}: column {' + '.join(present[0])} has rows of "
                f"{' + '.join(str(list(self._shape(each))) for each in present[0])}, "
                f"but {key} needs {list(shape)}. {mend}."
            )
        refuse_unusable(self._recording, self._chosen.get(key, (key, f"observation.{key}", *_OTHER_NAMES.get(key, ()))))
        listing = ", ".join(f"{name} {list(shape)}" for name, shape in self._offered.items())
        if key == "reward" and key not in self._chosen:
            raise DemonstrationError(
                f"{place} has no column reward, and this algorithm learns from rewards. Name one with {flag}, "
                f"or imitate with BC or DiffusionPolicy. It has: {listing}."
            )
        absent = next((each for each in self._chosen.get(key, ()) if each not in self._offered), f"for {key}")
        raise DemonstrationError(f"{place} has no column {absent}. Name one with {flag}. It has: {listing}.")

    def _shape(self, column: str) -> Shape:
        return self._derived[column] if column in self._derived else shape_of(self._recording, column)

    def _fits(self, columns: tuple[str, ...], shape: Shape) -> bool:
        shapes, images = [self._shape(column) for column in columns], self._recording.images.keys() & columns
        if len(columns) > 1:
            return not images and sum(map(math.prod, shapes)) == math.prod(shape)
        return squeezed(shape) in (squeezed(shapes[0]), images and squeezed(resized_shape(shapes[0], self._size)))

    def _check_order(self, key: str, columns: tuple[str, ...]) -> None:
        """Where names only sort by the alphabet, the one safe guess is that a gripper follows its arm."""
        is_guessed = key == "action" and key not in self._chosen and not self._recording.keeps_order
        if is_guessed and len(columns) > 1 and ["grip" in column for column in columns] != [False, True]:
            raise DemonstrationError(
                f"{self._recording.path} has the action in parts, and does not record their order. Give the env's "
                f"order, as in --data.demo_columns '{{action: [{', '.join(columns)}]}}'."
            )


def refuse_unusable(recording: Recording, columns: Sequence[str]) -> None:
    for column in recording.unusable.keys() & columns:
        raise DemonstrationError(
            f"Column {column} of {recording.path} cannot be used: {recording.unusable[column]}. "
            "Name another with demo_columns."
        )


def passed_over(recording: Recording, sources: Sources) -> dict[str, str]:
    """Why each column that supplies nothing is not used."""

    def reason(column: str) -> str:
        if column.startswith(NOT_OBSERVED):
            return "another column gives the action" if _ACTION_PART.fullmatch(column) else "it is no observation"
        if column in recording.endings:
            return "it only says where episodes end"
        if column in recording.outcomes:
            return "it gives the episode's return away"
        return "it is bookkeeping" if is_bookkeeping(recording, column) else "the policy does not observe it"

    used = {column for columns in sources.values() for column in columns}
    texts = dict.fromkeys(recording.texts, "it is text that the policy does not observe")
    reasons = {column: reason(column) for column in recording.columns} | recording.unusable | texts
    return {column: why for column, why in reasons.items() if column not in used}
