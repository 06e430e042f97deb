"""An env's observations as columns: one array per entry of the space."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rl_lightning.envs import trees
from rl_lightning.envs.answers import as_numbers
from rl_lightning.envs.texts import keys_of, texts_of
from rl_lightning.errors import ConfigError, EnvError, NonFiniteError
from rl_lightning.flags import all_set

Columns = dict[str, np.ndarray]
# How many numbers a network gets for a text.
TEXT_FEATURES = 256


@dataclass(frozen=True)
class Entry:
    """One leaf of an observation space.

    Attributes:
        kind: `pixels` are bytes from 0 to 255, and a `grid` is any other array with two spatial axes.
            A `categorical` entry holds indices that count from 0. `depth` is a `DepthMap`.
            A `text` is stored as its key, which a policy turns into a vector.
        sizes: How many values each variable of a categorical entry takes.
        per_metre: What a depth is divided by.
    """

    name: str
    kind: Literal["vector", "categorical", "pixels", "grid", "depth", "text"]
    shape: tuple[int, ...]
    sizes: tuple[int, ...] = ()
    dtype: np.dtype = field(default=np.dtype(np.float32), compare=False)
    path: trees.Path = field(default=(), compare=False)
    start: Any = field(default=None, compare=False)
    per_metre: int = 1

    @property
    def read_shape(self) -> tuple[int, ...]:
        """That of what a network is given."""
        return (*self.shape, TEXT_FEATURES) if self.kind == "text" else self.shape

    @property
    def is_image(self) -> bool:
        return self.kind in ("pixels", "grid", "depth")

    @property
    def is_scalable(self) -> bool:
        """Whether `normalize_observations` can apply."""
        return self.kind in ("vector", "grid") and self.dtype != bool

    @property
    def is_resized(self) -> bool:
        """Whether `image_size` applies."""
        return self.kind in ("pixels", "depth")

    @property
    def is_picture(self) -> bool:
        """Pixels, or a grid as large as an image. A board's few cells do as well without convolutions."""
        return self.is_resized or (self.kind == "grid" and math.prod(self.shape) >= 32 * 32)

    def __str__(self) -> str:
        if self.kind == "text" and not self.shape:
            return f"{self.name}: text"
        unit = " in millimetres" if self.per_metre == 1000 else ""
        start = f" from {self.start.ravel().tolist()}" if self.sizes and self.start.any() else ""
        return f"{self.name}: {self.kind} {list(self.sizes or self.shape)}{start}{unit}"


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether the last three axes are height, width, channels: by the square they make, else by size."""
    first, middle, last = shape[-3:]
    return first == middle or (middle != last and last < first)


def entry_of(path: trees.Path, space: Any) -> Entry:
    name = trees.dotted("observation", path)
    if isinstance(space, spaces.Text | trees.TextKeys):
        return Entry(name, "text", space.shape or (), (), np.dtype(np.int64), path)
    if not isinstance(space, trees.LEAF_SPACES):
        mend = "Turn it into numbers with a wrapper"
        if path and isinstance(path[-1], str):
            key = name.removeprefix("observation.")
            mend += f", or if the task can be done without it, set --data.drop_observations '[{key}]'"
        raise ConfigError(f"{name} is a {type(space).__name__} space, which no network can read. {mend}.")
    shape, dtype = tuple(map(int, space.shape or ())), np.dtype(space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes, start = trees.choices(space)
        return Entry(name, "categorical", shape, tuple(sizes.tolist()), np.dtype(np.int64), path, start.reshape(shape))
    if isinstance(space, trees.DepthMap):
        return Entry(name, "depth", shape, (), dtype, path, per_metre=space.per_metre)
    if len(shape) == 3 or (len(shape) in (2, 4) and dtype.itemsize == 1):
        plane = shape[-3:-1] if len(shape) > 2 and has_channels_last(shape) else shape[-2:]
        if min(plane) >= 3:
            is_pixels = isinstance(space, spaces.Box) and dtype == np.uint8 and space.high.max() == 255
            return Entry(name, "pixels" if is_pixels else "grid", shape, (), _stored(dtype), path)
    return Entry(name, "vector", shape, (), _stored(dtype), path)


def _stored(dtype: np.dtype) -> np.dtype:
    # Networks compute in float32, and torch has next to no operations for wide unsigned integers.
    if dtype.kind == "f" and dtype.itemsize > 4:
        return np.dtype(np.float32)
    return np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize > 1 else dtype


class ObservationCodec:
    """Reads observations of one space into columns shaped [batch, *entry shape]."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.entries = [entry_of(path, leaf) for path, leaf in trees.leaves(space)]
        names = [entry.name for entry in self.entries]
        if not names:
            raise ConfigError("The observation space has no entry left to learn from. Keep at least one.")
        if len(set(names)) < len(names):
            raise ConfigError(f"Two observation entries share a dotted name among {names}. Rename one.")
        only = self.entries[0]
        # The one entry of a space that is just an array of floats, which needs no more than a copy.
        self.bare = only if not only.path and only.dtype.kind == "f" and only.kind != "text" else None

    def allocate(self, count: int) -> Columns:
        return {entry.name: np.zeros((count, *entry.shape), entry.dtype) for entry in self.entries}

    def write(self, columns: Columns, row: int | slice, observation: Any) -> None:
        """Copy one observation into a row, or a batched observation into a slice of rows."""
        for entry in self.entries:
            value, column = observation, columns[entry.name]
            try:
                for key in entry.path:
                    value = value[key]
            except (KeyError, IndexError, TypeError):
                raise EnvError(f"{entry.name} is missing, though the observation space has it") from None
            shape = entry.shape if isinstance(row, int) else column[row].shape
            if entry.kind == "text" and not entry.shape:
                value = _keyed(entry.name, value, shape)
            elif type(value) is not np.ndarray or value.shape != shape:
                value = _reshaped(entry.name, value, shape)
            if entry.start is not None:
                value = value - entry.start
            if entry.dtype.kind != "f" and value.dtype != entry.dtype:
                _check_fits(entry, value)
            column[row] = value

    def decode_batch(self, columns: Columns) -> Any:
        """Columns back as a batched observation, with the space's nesting, offsets and dtypes."""
        pairs = zip(self.entries, trees.leaves(self.space), strict=True)
        return trees.assemble(self.space, (_decoded(entry, leaf, columns[entry.name]) for entry, (_, leaf) in pairs))

    def check(self, columns: Columns, first_index: int = 0) -> None:
        """Raise for the first value that is not finite, or not one of its space's choices."""
        for entry in self.entries:
            column = columns[entry.name]
            if entry.dtype.kind == "f":
                check_finite(entry.name, column, first_index)
            elif entry.sizes:
                flat = column.reshape(len(column), -1)
                outside = ((flat < 0) | (flat >= entry.sizes)).any(axis=1)
                if outside.any():
                    row = int(outside.argmax())
                    raise EnvError(
                        f"Env {first_index + row}: {entry.name} is {column[row] + entry.start}, outside its "
                        "space. Correct the env or its observation_space"
                    )


def _keyed(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """One text may stand for a whole batch's."""
    try:
        return np.broadcast_to(keys_of(value).squeeze(), shape)
    except (TypeError, ValueError):
        raise EnvError(f"{name} must be {'a text for each env' if shape else 'text'}, but is {value!r:.80}") from None


def _decoded(entry: Entry, leaf: spaces.Space, column: np.ndarray) -> Any:
    if isinstance(leaf, spaces.Text):
        return texts_of(column.tolist())
    return (column + entry.start if entry.sizes else column).astype(leaf.dtype)


def check_finite(name: str, column: np.ndarray, first_index: int = 0) -> None:
    if not all_set(np.isfinite(column)):
        row, *place = np.argwhere(~np.isfinite(column))[0].tolist()
        raise NonFiniteError(f"Env {first_index + row}: {name}{place or ''} is {column[row, *place]}")


def _check_fits(entry: Entry, value: np.ndarray) -> None:
    """A wrapper that scales pixels and keeps their space would otherwise train on black images."""
    with np.errstate(invalid="ignore"):
        lost = np.ravel(value)[np.ravel(value.astype(entry.dtype) != value)]
    if lost.size:
        raise EnvError(f"{entry.name} holds {lost[0]}, but its space is of {entry.dtype}. Correct observation_space")


def _reshaped(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = as_numbers(name, value)
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise EnvError(f"{name} has shape {array.shape}, but its space says {shape}")
    return array.reshape(shape)
