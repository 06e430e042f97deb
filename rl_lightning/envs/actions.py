"""Actions of any space as one float32 vector, and masks as one boolean vector."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_lightning.envs import trees
from rl_lightning.envs.answers import as_numbers
from rl_lightning.errors import ConfigError, EnvError


class _Choices:
    """A Discrete, MultiDiscrete or MultiBinary leaf."""

    def __init__(self, space: Any, offset: int) -> None:
        self.space = space
        self.sizes, self.start = trees.choices(space)
        self._has_start = bool(self.start.any())
        self.place = slice(offset, offset + len(self.sizes))
        self._is_single = isinstance(space, spaces.Discrete) and not self._has_start

    def decode(self, actions: np.ndarray) -> np.ndarray:
        if self._is_single:
            return actions[:, self.place.start].astype(self.space.dtype)
        values = actions[:, self.place] + self.start if self._has_start else actions[:, self.place]
        return values.astype(self.space.dtype).reshape(len(actions), *self.space.shape)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values - self.start


class _Continuous:
    """A Box leaf. [-1, 1] spans each dimension that has two bounds; the others keep their own scale."""

    def __init__(self, space: spaces.Box, offset: int) -> None:
        self.space = space
        self.low, self.high = (np.ravel(bound).astype(np.float64) for bound in (space.low, space.high))
        has_low, has_high = trees.has_bounds(self.low, self.high)
        self.bounded = has_low & has_high
        low, high = np.where(has_low, self.low, 0), np.where(has_high, self.high, 0)
        self.centre = np.where(self.bounded, (low + high) / 2, low + high)
        self.radius = np.where(self.bounded, (high - low) / 2, 1)
        self.place = slice(offset, offset + len(self.low))
        self.is_whole = np.dtype(space.dtype).kind != "f"

    def decode(self, actions: np.ndarray) -> np.ndarray:
        values = np.minimum(np.maximum(self.centre + self.radius * actions[:, self.place], self.low), self.high)
        if self.is_whole:
            values = values.round()
        return values.astype(self.space.dtype).reshape(len(actions), *self.space.shape)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / np.where(self.radius > 0, self.radius, 1)


class ActionCodec:
    """Turns action vectors into what the env takes.

    A vector holds the index of each categorical variable, then every continuous value, each in the space's
    order. A mask holds each categorical variable's choices, one variable after another.

    Attributes:
        sizes: How many choices each categorical variable has.
        num_continuous: How many continuous values follow them.
        parts: For each leaf of the space, its `place` in the vector and how it is decoded.
        unbounded: The names of the continuous dimensions that lack a bound.
        centre, radius: A continuous value v means `centre + radius * v` to the env. Both are [num_continuous], as
            `is_bounded` is.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        leaves = list(trees.leaves(space))
        for path, leaf in leaves:
            if not isinstance(leaf, trees.LEAF_SPACES):
                raise ConfigError(
                    f"{trees.dotted('action', path)} is a {type(leaf).__name__} space. Use a wrapper that "
                    "offers Box, Discrete, MultiDiscrete or MultiBinary actions, in any Dict or Tuple."
                )
        self.sizes = tuple(
            int(size) for _, leaf in leaves if not isinstance(leaf, spaces.Box) for size in trees.choices(leaf)[0]
        )
        self.unbounded: list[str] = []
        self.parts: list[_Choices | _Continuous] = []
        next_choice, next_value = 0, len(self.sizes)
        for path, leaf in leaves:
            if isinstance(leaf, spaces.Box):
                self.parts.append(box := _Continuous(leaf, next_value))
                self.unbounded += [f"{trees.dotted('action', path)}[{i}]" for i in np.flatnonzero(~box.bounded)]
                next_value = box.place.stop
            else:
                self.parts.append(_Choices(leaf, next_choice))
                next_choice = self.parts[-1].place.stop
        boxes = [part for part in self.parts if isinstance(part, _Continuous)]
        self.centre = np.concatenate([[], *(box.centre for box in boxes)])
        self.radius = np.concatenate([[], *(box.radius for box in boxes)])
        self.is_bounded = np.concatenate([[], *(box.bounded for box in boxes)]).astype(bool)
        self.size = next_value
        self.num_continuous = self.size - len(self.sizes)
        self.mask_size = sum(self.sizes)
        self._mask_starts = np.cumsum((0, *self.sizes[:-1]))
        self._is_nested = not isinstance(space, trees.LEAF_SPACES)
        # What the env has meant by a zero in a mask, once its other values have shown that.
        self._zero_is_legal: bool | None = None
        if not self.size:
            raise ConfigError(f"The action space {space} is empty. Give the env something to decide.")

    def encode(self, leaves: Sequence[np.ndarray]) -> np.ndarray:
        """The values [batch, ...] of each leaf of the space, to [batch, size]."""
        actions = np.zeros((len(leaves[0]), self.size), np.float32)
        for part, values in zip(self.parts, leaves, strict=True):
            actions[:, part.place] = part.encode(values.reshape(len(values), -1))
        return actions

    def clip(self, actions: np.ndarray) -> np.ndarray:
        """Action vectors [batch, size], moved inside the space's bounds."""
        return self.encode([part.decode(actions) for part in self.parts])

    def decode_batch(self, actions: np.ndarray) -> Any:
        """[batch, size] to a vector env's batched action."""
        return trees.assemble(self.space, (part.decode(actions) for part in self.parts))

    def decode(self, actions: np.ndarray) -> Any:
        """[batch, size] to a sequence of actions, each with the space's exact nesting, shape and dtype."""
        if not self._is_nested:
            return self._split(self.parts[0], self.parts[0].decode(actions))
        parts = [self._split(part, part.decode(actions)) for part in self.parts]
        return [trees.assemble(self.space, iter(values)) for values in zip(*parts, strict=True)]

    @staticmethod
    def _split(part: _Choices | _Continuous, values: np.ndarray) -> Any:
        # Indexing gives NumPy scalars, which Discrete wants and a Box of shape () does not.
        is_scalar_box = values.ndim == 1 and isinstance(part, _Continuous)
        return [np.asarray(value) for value in values] if is_scalar_box else values

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """One env's mask, flat or nested like the action space, as booleans shaped [mask_size]."""
        flat = mask.ravel() if type(mask) is np.ndarray else _flatten(mask, self.space)
        if len(flat) != self.mask_size:
            raise EnvError(
                f"the action mask has {len(flat)} entries, but {self.space} has {self.mask_size} choices. Give a flag "
                "for each choice, not a list of the legal ones"
            )
        kind = flat.dtype.kind
        # No negative integer has only ASCII bytes, and nothing is quicker to ask.
        if kind == "b" or (self._zero_is_legal is False and kind in "iu" and flat.tobytes().isascii()):
            return flat.astype(bool)
        return self._legal(flat if kind in "iuf" else as_numbers("The action mask", flat))

    def _legal(self, values: np.ndarray) -> np.ndarray:
        """Positive values are legal and negative ones are not. So is zero, unless the mask is for adding to logits."""
        positive = values > 0
        allowed, nonzero = np.count_nonzero(positive), np.count_nonzero(values)
        are_indices = values[-1] == allowed > 1 and np.array_equal(values, np.arange(len(values)))
        if are_indices or (allowed < nonzero and (np.isnan(values).any() or 0 < allowed < nonzero < len(values))):
            raise EnvError(
                f"the action mask {values.tolist()!r:.60} is ambiguous. Give 1 for a legal action and 0 for the "
                "others, or 0 and -inf"
            )
        if nonzero:
            self._zero_is_legal = not allowed
        is_additive = values.dtype.kind == "f" if self._zero_is_legal is None else self._zero_is_legal
        return values == 0 if is_additive else positive

    def allows(self, mask: np.ndarray, action: np.ndarray) -> bool:
        """Whether a flat mask leaves each choice of an action vector open."""
        return not self.sizes or bool(mask[self._mask_starts + action[: len(self.sizes)].astype(int)].all())

    def is_stuck(self, masks: np.ndarray) -> np.ndarray:
        """For masks [batch, mask_size], whether each variable has no legal choice: [batch, variables]."""
        return ~np.logical_or.reduceat(masks, self._mask_starts, axis=1)


def _flatten(mask: Any, space: Any) -> np.ndarray:
    if isinstance(mask, dict) and isinstance(space, spaces.Dict):
        parts = [_flatten(mask.get(key), child) for key, child in space.spaces.items()]
    elif isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        nested = isinstance(space, spaces.Tuple) and len(space) == len(mask)
        parts = [_flatten(part, space[i] if nested else None) for i, part in enumerate(mask)]
    else:
        return np.zeros(0, bool) if mask is None else as_numbers("The action mask", mask).ravel()
    return np.concatenate(parts)
