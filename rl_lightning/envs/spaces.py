"""Everything that a policy must know about its env."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from rl_lightning.envs import trees
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.envs.observations import ObservationCodec
from rl_lightning.errors import ConfigError, did_you_mean


@dataclass(frozen=True)
class Spaces:
    """The translated observation and action spaces, and how observations are prepared.

    Attributes:
        masked: The env gives an action mask with every observation.
        frame_stack: Networks see this many observations at once, on an axis before each entry's own.
        normalize_observations: Vectors are standardised by running statistics.
    """

    observation: ObservationCodec
    action: ActionCodec
    masked: bool = False
    frame_stack: int = 1
    normalize_observations: bool = False

    @classmethod
    def of(cls, observation_space: gym.Space, action_space: gym.Space, drop: Sequence[str] = ()) -> "Spaces":
        """Translate Gymnasium spaces, less the observation entries in `drop` and any `action_mask` entry."""
        paths = [path for path, _ in trees.leaves(observation_space)]
        ends = [(path, end) for path in paths for end, key in enumerate(path, 1) if isinstance(key, str)]
        keys = {".".join(map(str, path[:end])) for path, end in ends}
        for key in drop:
            if key not in keys:
                hint = did_you_mean(key, keys) or f" It has: {', '.join(sorted(keys)) or 'no keys'}."
                raise ConfigError(f"drop_observations names {key!r}, which the observation lacks.{hint}")
        kept = trees.without(observation_space, {*drop, "action_mask"})
        return cls(ObservationCodec(kept), ActionCodec(action_space))

    def difference(self, other: "Spaces") -> str | None:
        """Why a policy built for these spaces cannot act in the other's env, if it cannot."""
        ours, theirs = (sorted(s.observation.entries, key=lambda entry: entry.name) for s in (self, other))
        if ours != theirs:
            return f"observations ({'; '.join(map(str, ours))}) against ({'; '.join(map(str, theirs))})"
        if trees.describe(self.action.space) != trees.describe(other.action.space):
            return f"actions {self.action.space} against {other.action.space}"
        return None

    def describe(self) -> dict[str, Any]:
        return {
            "observation": trees.describe(self.observation.space),
            "action": trees.describe(self.action.space),
            "masked": self.masked,
            "frame_stack": self.frame_stack,
            "normalize_observations": self.normalize_observations,
        }

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "Spaces":
        return cls(
            ObservationCodec(trees.rebuild(description["observation"])),
            ActionCodec(trees.rebuild(description["action"])),
            description["masked"],
            description["frame_stack"],
            description["normalize_observations"],
        )
