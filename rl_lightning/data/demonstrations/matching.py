"""Which recorded column supplies each entry of an env's spaces, and the spaces of a recording with no env."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import gymnasium as gym
import numpy as np

from rl_lightning.data.demonstrations.recording import Recording
from rl_lightning.envs import trees
from rl_lightning.envs.images import Size, resized_shape
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import DemonstrationError, did_you_mean

Shapes = Mapping[str, tuple[int, ...]]

# What LeRobot and Diffusion Policy call the entries that their own envs give.
_OTHER_NAMES = {"observation": ("state", "obs"), "agent_pos": ("state",), "pixels": ("image", "img")}
_NOT_OBSERVED = ("action", "reward", "terminated", "truncated", "next.")
_BOOKKEEPING = re.compile(
    r".*time_?stamp.*|(?:(?:wall|unix|sim|system|elapsed|receive|capture)_?)?(?:time|clock)s?(?:_[mun]?s|_sec)?|t"
    r"|(?:episode|step|time_?step)s?|(?:(?:episode|frame|step|task)_)?(?:index|idx|id|number)|stage"
    r"|dones?|terminals?|timeouts?|success|discount|is_(?:first|last|terminal|success)|next_.*",
    re.IGNORECASE,
)


def is_bookkeeping(recording: Recording, column: str) -> bool:
    """Whether it tells of the recording or of what came next, which a deployed policy cannot know."""
    return column in recording.clocks or bool(_BOOKKEEPING.fullmatch(column))


def key_of(name: str) -> str:
    """An entry's name as `demo_columns` has it: `observation.arm` is `arm`."""
    return name.removeprefix("observation.")


def match_columns(wanted: Shapes, offered: Shapes, chosen: Mapping[str, str], place: str) -> dict[str, str]:
    """The recorded column for each wanted one. `chosen` is `demo_columns`, and `place` names the episode."""
    keys = [*map(key_of, wanted), "reward", "terminated"]
    for key in chosen:
        if key not in keys:
            hint = did_you_mean(key, keys) or f" It can set: {', '.join(keys)}."
            raise DemonstrationError(f"demo_columns sets {key!r}, which is not among the env's entries.{hint}")
    return {name: _match(key_of(name), shape, offered, chosen, place) for name, shape in wanted.items()}


def _match(key: str, shape: tuple[int, ...], offered: Shapes, chosen: Mapping[str, str], place: str) -> str:
    names = [key, key.removeprefix("pixels."), *_OTHER_NAMES.get(key, ())]
    usual = [prefix + name for name in names for prefix in ("", "observation.", "observation.images.")]
    present = [name for name in ([chosen[key]] if key in chosen else usual) if name in offered]
    for name in present:
        if _squeezed(offered[name]) == _squeezed(shape):
            return name
    flag = f"--data.demo_columns '{{{key}: COLUMN}}'"
    if present:
        mend = "Resize both with --data.image_size" if len(shape) == 3 else f"Name another column with {flag}"
        raise DemonstrationError(
            f"{place}: column {present[0]} has rows of {list(offered[present[0]])}, "
            f"but {key} needs {list(shape)}. {mend}."
        )
    listing = ", ".join(f"{name} {list(shape)}" for name, shape in offered.items())
    if key == "reward" and key not in chosen:
        raise DemonstrationError(
            f"{place} has no column reward, and this algorithm learns from rewards. Name one with {flag}, "
            f"or imitate with DiffusionPolicy. It has: {listing}."
        )
    raise DemonstrationError(
        f"{place} has no column {chosen.get(key, f'for {key}')}. Name one with {flag}. It has: {listing}."
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def spaces_of(
    recording: Recording, chosen: Mapping[str, str], drop: Sequence[str], size: Size | None, kept: Collection[str]
) -> Spaces:
    """With no env, the policy observes what `chosen` names, or else every observation that was recorded.

    Bookkeeping is left out, but for the entries in `kept`, which a trained policy observes already.
    Unless the format records bounds there are none, so that a policy can go on to other data of the same robot.
    """

    def space(column: str) -> gym.Space:
        if column in recording.images:
            return gym.spaces.Box(0, 255, resized_shape(recording.images[column], size), np.uint8)
        if column not in recording.shapes:
            known = [*recording.shapes, *recording.images]
            raise DemonstrationError(f"{recording.path} has no column {column}. It has: {', '.join(known)}.")
        return gym.spaces.Box(-np.inf, np.inf, recording.shapes[column], np.float32)

    observed = {key: column for key, column in chosen.items() if not key.startswith(_NOT_OBSERVED)}
    if recording.spaces and not observed:
        recorded = recording.spaces[0]
        leaves = {trees.dotted("observation", path): leaf for path, leaf in trees.leaves(recorded)}
        observation = trees.with_leaves(recorded, (space(n) if n in recording.images else leaves[n] for n in leaves))
    else:
        if not observed:
            columns = [name for name in (*recording.shapes, *recording.images) if not name.startswith(_NOT_OBSERVED)]
            marked = [name for name in columns if name.startswith("observation")]
            observed = {key_of(name): name for name in marked or columns if name not in chosen.values()}
            unseen = {key for key, name in observed.items() if is_bookkeeping(recording, name)}
            drop = [*drop, *unseen.difference(map(key_of, kept))]
        observation = gym.spaces.Dict({key: space(column) for key, column in observed.items()})
    is_recorded = recording.spaces and "action" not in chosen
    action = recording.spaces[1] if recording.spaces and is_recorded else space(chosen.get("action", "action"))
    spaces = Spaces.of(observation, action, drop)
    return replace(spaces, masked=bool(spaces.action.sizes) and "action_mask" in recording.shapes)
