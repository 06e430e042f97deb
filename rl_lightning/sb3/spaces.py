"""The spaces that a saved model saw, and how an env's observations became its networks' inputs."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space

from rl_lightning.envs import trees
from rl_lightning.envs.observations import Entry
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.sb3.archive import Archive, class_in

_NUMBER = r"-?(?:inf|\d+\.?\d*(?:e[-+]?\d+)?)"
_ENTRY = re.compile(r"""(?:'([^']*)'|"([^"]*)")[:,] (\w+)\(((?:[^()]|\([^()]*\))*)\)""")
_BOX = re.compile(r"(\[.*\]|\S+), (\[.*\]|\S+), (\(.*\)), (\w+)", re.DOTALL)


@dataclass
class Input:
    """One observation entry, as both libraries feed it to a network.

    Attributes:
        key: Its key in a Dict, or None.
        order: For each of their input values, its place among ours.
        scale: Their input over ours.
    """

    key: str | None
    entry: Entry
    order: np.ndarray
    scale: float


def translate_spaces(archive: Archive, env: Spaces | None, notes: list[str]) -> tuple[Spaces, list[Input]]:
    """The converted policy's spaces, with its entries in the saved order. `env` settles what the file leaves open."""
    saved = _saved_space(archive, "observation_space")
    theirs = _by_key(saved)
    if "action_mask" in theirs:
        archive.refuse("reads its action_mask as an observation, where our networks only apply it")
    ours = _by_key(env.observation.space) if env else {key: _channels_last(leaf) for key, leaf in theirs.items()}
    if not env and any(map(_is_image, theirs.values())):
        notes.append("Images are taken as [height, width, channels]. If the env's differ, convert with --data.env.")
    sizes = [sum(math.prod(leaf.shape or ()) for leaf in leaves.values()) for leaves in (theirs, ours)]
    frames = max(1, sizes[0] // sizes[1])
    orders = {key: _order(leaf, ours[key], frames) if key in ours else None for key, leaf in theirs.items()}
    if env and (len(ours) != len(theirs) or any(order is None for order in orders.values())):
        raise ConfigError(
            f"{archive.path} observes {_brief(saved)}, but the env gives {_brief(env.observation.space)}. "
            "Give the env as it was trained, with any --data.env_kwargs, --data.wrappers or --data.atari."
        )
    if env and env.frame_stack not in (1, frames):
        raise ConfigError(f"{archive.path} sees {frames} of the env's frames at once. Set --data.frame_stack to that.")
    if env and env.frame_stack != frames:
        notes.append(f"The model observes {frames} of the env's frames at once, so frame_stack is {frames}.")
    observation = ours[None] if None in ours else Dict([(key, ours[key]) for key in theirs])
    spaces = replace(
        Spaces.of(observation, _action_space(archive, env)),
        masked=archive.algorithm == "MaskablePPO" or bool(env and env.masked),
        frame_stack=frames,
        image_size=env.image_size if env else None,
    )
    if spaces.masked and archive.algorithm != "MaskablePPO":
        notes.append(f"The env gives action masks. {archive.algorithm} ignored them, and this policy obeys them.")
    divides = archive.fields["policy_kwargs"].get("normalize_images", True)
    inputs = []
    for (key, leaf), entry in zip(theirs.items(), spaces.observation.entries, strict=True):
        scale = (255 if entry.kind == "pixels" else 1) / (255 if divides and _is_image(leaf) else 1)
        inputs.append(Input(key, entry, np.ravel(orders[key]), scale))  # type: ignore[arg-type]
    return spaces, inputs


def _action_space(archive: Archive, env: Spaces | None) -> Space:
    saved = _saved_space(archive, "action_space")
    given: Any = env.action.space if env else saved
    if isinstance(saved, Box):
        bounds, field = (saved.low, saved.high), archive.fields["action_space"]
        # The plain fields stop at eight decimals. A bound that they give exactly lies among the pickle's bytes.
        may_be_cut = not env and re.search(r"\.\d{8}|\.\.\.", field["low"] + field["high"])
        if may_be_cut and not all(bound.tobytes() in archive.pickled("action_space") for bound in bounds):
            raise ConfigError(f"{archive.path} does not give its action bounds in full. Add --data.env.")
        is_same = isinstance(given, Box) and given.shape == saved.shape
        is_same = is_same and np.allclose(bounds, (given.low, given.high), 1e-5, 1e-7)
    else:
        is_same = _has_same_choices(saved, given)
    if not is_same:
        raise ConfigError(
            f"{archive.path} acts in {_brief(saved)}, but the env takes {_brief(given)}. Give the env of its training."
        )
    return given


def _order(theirs: Any, ours: Any, frames: int) -> np.ndarray | None:
    """Our input's indices, put through `VecFrameStack` and `VecTransposeImage`. None if that gives another shape."""
    if isinstance(theirs, Discrete | MultiDiscrete):
        return np.arange(trees.choices(theirs)[0].sum()) if _has_same_choices(theirs, ours) and frames == 1 else None
    if not isinstance(ours, Box | MultiBinary):
        return None
    stack = np.arange(frames * math.prod(ours.shape)).reshape(frames, *ours.shape or (1,))
    first, last = np.concatenate(stack, 0), np.concatenate(stack, -1)
    if _is_image(theirs):
        # Our Atari frames have no axis for their one channel.
        forms = [stack] if stack.ndim == 3 else [first] if np.argmin(ours.shape) == 0 else [np.moveaxis(last, -1, 0)]
    else:
        forms = [last, first]
    return next((form for form in forms if form.shape == (theirs.shape or (1,))), None)


def _has_same_choices(theirs: Any, ours: Any) -> bool:
    return type(theirs) is type(ours) and all(map(np.array_equal, trees.choices(theirs), trees.choices(ours)))


def _is_image(space: Any) -> bool:
    """By their rule."""
    is_bytes = isinstance(space, Box) and len(space.shape) == 3 and space.dtype == np.uint8
    return is_bytes and bool((space.low == 0).all() and (space.high == 255).all())


def _channels_last(space: Any) -> Space:
    """They save an image's space with its channels first, however the env gave it. Most envs give them last."""
    is_transposed = _is_image(space) and np.argmin(space.shape) == 0 and space.shape[0] < min(space.shape[1:])
    return Box(0, 255, (*space.shape[1:], space.shape[0]), np.uint8) if is_transposed else space


def _by_key(space: Space) -> dict[Any, Any]:
    return dict(space.spaces) if isinstance(space, Dict) else {None: space}


def _brief(space: Space) -> str:
    return f"{' '.join(str(space).split()):.200}"


def _saved_space(archive: Archive, name: str) -> Any:
    field = archive.fields[name]
    kind = str(class_in(field[":type:"])).rpartition(".")[2]
    if kind == "Dict":
        entries = _ENTRY.findall(field["spaces"])
        return Dict([(key or quoted, _printed_space(archive, *rest)) for key, quoted, *rest in entries])
    if kind == "Box":
        return _box(field["low"], field["high"], str(field.get("_shape", field.get("shape"))), field["dtype"])
    start = f", start={field['start']}" if "start" in field else ""
    return _printed_space(archive, kind, f"{field.get('nvec', field.get('n'))}{start}")


def _printed_space(archive: Archive, kind: str, arguments: str) -> Space:
    """From what stands between the brackets of its `repr`."""
    if kind == "Box" and (match := _BOX.fullmatch(arguments)):
        return _box(*match.groups())
    if kind not in ("Discrete", "MultiDiscrete", "MultiBinary") or "..." in arguments:
        archive.refuse(f"has a {kind} space that its plain fields do not describe")
    counts, _, start = re.sub(r", dtype=.*|np\.int\d+", "", arguments).partition("start=")
    if any(_numbers(start)):
        archive.refuse(f"has a {kind} space that does not start at 0, and Stable-Baselines3 ignores such a start")
    sizes = [int(size) for size in _numbers(counts)]
    if kind == "MultiDiscrete":
        return MultiDiscrete(sizes)
    return Discrete(sizes[0]) if kind == "Discrete" else MultiBinary(sizes[0] if len(sizes) == 1 else sizes)


def _box(low: str, high: str, shape: str, dtype: str) -> Box:
    sizes = tuple(int(size) for size in _numbers(shape))

    def bound(text: str, widest: Any) -> np.ndarray:
        # NumPy prints only the edges of a large array.
        values = _numbers(text.replace("True", "1").replace("False", "0"))
        is_whole = len(values) == math.prod(sizes)
        return (np.reshape(values, sizes) if is_whole else np.full(sizes, widest(values))).astype(dtype)

    return Box(bound(low, min), bound(high, max), sizes, np.dtype(dtype).type)


def _numbers(text: str) -> list[Any]:
    return [int(each) if each.lstrip("-").isdigit() else float(each) for each in re.findall(_NUMBER, text)]
