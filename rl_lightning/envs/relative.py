"""Actions and observations that a learner sees as offsets, while the env and the robot keep to absolute ones."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rl_lightning import checks
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.envs.observations import Columns, Entry, ObservationCodec
from rl_lightning.errors import ConfigError, did_you_mean


@dataclass
class Relative:
    """What any algorithm learns as offsets. The env, `act`, recordings and exports keep to the env's own values.

    Args:
        origin: The observation key that offsets are measured from, such as the position that actions command.
        action_limit: Learn actions as offsets from the origin's current value, of at most this size in the env's
            units. A list has a limit for each value, or null for one that stays absolute, such as a gripper's.
        observations: Keys that hold points in the origin's units, which networks then see as offsets from it.
        frame_differences: Of stacked frames, show each vector's latest value and its standardised changes.
    """

    origin: str | None = None
    action_limit: float | list[float | None] | None = None
    observations: list[str] | None = None
    frame_differences: bool = False

    def __post_init__(self) -> None:
        limit, name = self.action_limit, "relative.action_limit"
        if isinstance(limit, list | tuple):
            self.action_limit = [None if each is None else checks.positive(name, each) for each in limit]
            if not any(self.action_limit):
                raise ConfigError(f"{name} has only null, so no action would be an offset. Leave it out.")
        elif limit is not None:
            self.action_limit = checks.positive(name, limit)
        keys = [self.observations] if isinstance(self.observations, str) else self.observations
        self.observations = list(dict.fromkeys(keys or ())) or None
        if self.origin is None and (limit is not None or self.observations):
            raise ConfigError("relative.origin is missing. Name the observation key that offsets are measured from.")
        if self.origin is not None and limit is None and not self.observations:
            raise ConfigError("relative.origin alone does nothing. Add relative.action_limit or relative.observations.")
        if self.origin in (self.observations or ()):
            raise ConfigError(f"relative.observations has the origin, which would be 0. Leave {self.origin} out.")

    @classmethod
    def of(cls, given: "Relative | dict[str, Any] | None") -> "Relative":
        if isinstance(given, dict):
            return cls(**{checks.one_of("A key of relative", key, asdict(cls())): given[key] for key in given})
        if not isinstance(given, Relative | None):
            raise ConfigError(f"relative must be like {{origin: agent_pos, action_limit: 64}}, not {given!r}.")
        return given or cls()

    def describe(self) -> dict[str, Any] | None:
        """The fields that are set, or None if there are none."""
        return {name: value for name, value in asdict(self).items() if value} or None

    def origin_in(self, observation: ObservationCodec) -> Entry:
        return _find(observation, self.origin or "", "relative.origin")

    def check_points(self, observation: ObservationCodec) -> None:
        for entry in (_find(observation, key, "relative.observations") for key in self.observations or ()):
            if entry.shape[-1] % (size := self.origin_in(observation).shape[-1]):
                raise ConfigError(f"relative.observations needs points of {size} values like the origin, not {entry}.")


def moving_entries(observation: ObservationCodec) -> list[Entry]:
    """Those that can be subtracted from one another: vectors of floats."""
    return [entry for entry in observation.entries if entry.kind == "vector" and entry.dtype.kind == "f"]


def measure_from(origin: Any, points: Any) -> Any:
    """Points [..., n × size], one after another, less an origin [..., size]. Both are arrays, or both tensors."""
    each = points.reshape(*points.shape[:-1], points.shape[-1] // origin.shape[-1], origin.shape[-1])
    return (each - origin[..., None, :]).reshape(points.shape)


def _find(observation: ObservationCodec, key: str, setting: str) -> Entry:
    flat = (entry for entry in moving_entries(observation) if len(entry.shape) == 1)
    entries = {entry.name.removeprefix("observation."): entry for entry in flat}
    if key not in entries:
        hint = did_you_mean(key, entries) or f" It has: {', '.join(entries) or 'none'}."
        raise ConfigError(f"{setting} names {key!r}, which is no flat vector of floats in the observation.{hint}")
    return entries[key]


class ActionOffsets:
    """Relates the action vectors that a learner chooses to those that the env takes.

    Attributes:
        absolute, offsets: The env's codec, and the learner's.
        origin: The column that offsets are measured from.
        is_relative: Which values are offsets: [size].
    """

    def __init__(self, relative: Relative, observation: ObservationCodec, absolute: ActionCodec) -> None:
        space, origin, limits = absolute.space, relative.origin_in(observation), relative.action_limit
        if not isinstance(space, Box) or space.dtype.kind != "f":
            raise ConfigError(f"relative.action_limit is for a Box of floats, and the actions are {space}.")
        if origin.shape != (absolute.size,):
            raise ConfigError(
                f"relative.origin needs one value for each of {absolute.size} in an action, not {origin}."
            )
        limits = limits if isinstance(limits, list) else [limits] * absolute.size
        if len(limits) != absolute.size:
            raise ConfigError(f"relative.action_limit has {len(limits)} limits for {absolute.size} action values.")
        limit = np.reshape([each or 0 for each in limits], space.shape).astype(space.dtype)
        low, high = np.where(limit > 0, -limit, space.low), np.where(limit > 0, limit, space.high)
        self.absolute, self.offsets = absolute, ActionCodec(Box(low, high, dtype=space.dtype.type))
        self.origin, self.is_relative = origin.name, limit.ravel() > 0

    def measure(self, rows: Columns) -> np.ndarray:
        """The offsets [rows, size] of rows that hold the env's action vectors, in its units and not yet limited."""
        return self.absolute.centre + self.absolute.radius * rows["action"] - rows[self.origin] * self.is_relative

    def encode(self, rows: Columns) -> np.ndarray:
        """The same as the learner's action vectors."""
        return self.offsets.encode([self.measure(rows)])
