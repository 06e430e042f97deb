"""Nested Dict and Tuple spaces as flat lists of leaves, and as plain data."""

import string
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

Path = tuple[str | int, ...]

LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Envs write "no bound" as the largest float as often as they write it as infinity.
NO_BOUND = 1e30
# MuJoCo's largest value, which dm_control writes.
_HUGE = 1e10


class DepthMap(spaces.Box):
    """A recorded camera that measures. Its frames keep their units, of which `per_metre` make a network's 1."""

    def __init__(self, shape: tuple[int, ...], per_metre: int) -> None:
        super().__init__(-np.inf, np.inf, shape, np.float32)
        self.per_metre = per_metre


class TextKeys(spaces.Box):
    """Several texts as their keys, which is how a team's joint observation holds them."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(-(2**63), 2**63 - 1, shape, np.int64)


def any_text() -> spaces.Text:
    """Stands for any space of texts. Nothing checks a text's length or its characters."""
    return spaces.Text(256, min_length=0, charset=string.printable)


class Labels(spaces.Discrete):
    """Choices that a log records as text. An action is the index of its label."""

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__(len(labels))
        self.labels = list(labels)

    def __repr__(self) -> str:
        return f"Labels({self.labels})"


def leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf space with its path. The order is the space's, whatever order the env's dicts have."""
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from leaves(child, (*path, index))
    else:
        yield path, space


def assemble(space: spaces.Space, values: Iterator[Any]) -> Any:
    """Nest one value per leaf as the space does."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, values) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, values) for child in space.spaces)
    return next(values)


def at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def with_leaves(space: spaces.Space, new: Iterator[spaces.Space]) -> spaces.Space:
    """The space's nesting, around other leaves."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_leaves(child, new)) for key, child in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([with_leaves(child, new) for child in space.spaces])
    return next(new)


def dotted(root: str, path: Path) -> str:
    return ".".join((root, *map(str, path)))


def dotted_keys(space: spaces.Space) -> set[str]:
    """The key of every leaf, and of everything that holds one."""
    return {".".join(map(str, path[:end])) for path, _ in leaves(space) for end in range(1, len(path) + 1)}


def only(space: spaces.Space, keys: Collection[str], prefix: str = "") -> spaces.Space:
    """Just what is at or under the dotted keys. Every leaf keeps its path, so a Tuple is left with empty places."""
    if prefix[:-1] in keys:
        return space
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(only(child, keys, f"{prefix}{i}.") for i, child in enumerate(space.spaces))
    children = space.spaces.items() if isinstance(space, spaces.Dict) else ()
    kept = [(key, only(child, keys, f"{prefix}{key}.")) for key, child in children]
    return spaces.Dict([(key, child) for key, child in kept if any(leaves(child))])


def without(space: spaces.Space, keys: set[str], prefix: str = "") -> spaces.Space:
    """The space less the Dict entries at the given dotted keys."""
    if isinstance(space, spaces.Dict):
        kept = [(key, child) for key, child in space.spaces.items() if f"{prefix}{key}" not in keys]
        return spaces.Dict([(key, without(child, keys, f"{prefix}{key}.")) for key, child in kept])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(without(child, keys, f"{prefix}{i}.") for i, child in enumerate(space.spaces))
    return space


def squeezed(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def choices(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sizes and first values of the categorical variables in a leaf, both flat."""
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        return np.full(count, 2), np.zeros(count, np.int64)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(sizes).astype(np.int64), np.ravel(space.start).astype(np.int64)


def has_bounds(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which lower and upper bounds are real. A range such as 0 to 5e10 is, but a huge one about zero is not."""
    is_vast = (low <= -_HUGE) & (high >= _HUGE)
    has_low, has_high = ((size < NO_BOUND) & (size != _HUGE) & ~is_vast for size in (-low, high))
    return has_low, has_high


def bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """A leaf's lowest and highest values in float64. Where it lacks either, they are -1 and 1."""
    low, high = (np.full(space.shape, getattr(space, name, np.inf), np.float64) for name in ("low", "high"))
    is_bounded = np.logical_and(*has_bounds(low, high)) & np.isfinite(low)
    return np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)


def describe(space: Any) -> dict[str, Any]:
    """The space as primitives, for checkpoints."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [(key, describe(child)) for key, child in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(child) for child in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": [int(size) for size in space.shape]}
    if isinstance(space, DepthMap):
        return {"type": "DepthMap", "shape": list(space.shape), "per_metre": space.per_metre}
    if isinstance(space, Labels):
        return {"type": "Labels", "labels": space.labels}
    if isinstance(space, spaces.Text):
        return {"type": "Text"}
    if isinstance(space, TextKeys):
        return {"type": "TextKeys", "shape": list(space.shape)}
    dtype = str(space.dtype)
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "n": space.nvec.tolist(),
            "start": space.start.tolist(),
            "dtype": dtype,
        }
    low, high = _compact(space.low), _compact(space.high)
    return {"type": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": dtype}


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def rebuild(description: dict[str, Any]) -> spaces.Space:
    match description:
        case {"type": "Dict", "spaces": children}:
            return spaces.Dict([(key, rebuild(child)) for key, child in children])
        case {"type": "Tuple", "spaces": children}:
            return spaces.Tuple(rebuild(child) for child in children)
        case {"type": "MultiBinary", "shape": shape}:
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case {"type": "Discrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.Discrete(n, start=start, dtype=dtype)
        case {"type": "MultiDiscrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(n, start=start, dtype=dtype)
        case {"type": "Labels", "labels": labels}:
            return Labels(labels)
        case {"type": "DepthMap", "shape": shape, "per_metre": per_metre}:
            return DepthMap(tuple(shape), per_metre)
        case {"type": "Text"}:
            return any_text()
        case {"type": "TextKeys", "shape": shape}:
            return TextKeys(tuple(shape))
        case {"type": "Box", "low": low, "high": high, "shape": shape, "dtype": dtype}:
            return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)
    raise ValueError(f"Unknown kind of space: {description!r}.")
