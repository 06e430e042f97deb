"""What a policy remembers of how its env was set up."""

import json
from dataclasses import dataclass, field
from typing import Any

from rl_lightning.envs.statistics import Statistics, note_raw_rewards, write_statistics


@dataclass
class EnvSetup:
    """`statistics` are those of the env's `NormalizeObservation` wrappers. `EnvDataModule` documents the others.

    `fire_start` is false for the `atari` runs of 0.1.0, which left FIRE to the policy.
    """

    action_repeat: int = 1
    atari: bool = False
    statistics: Statistics = field(default_factory=list)
    fire_start: bool = True

    def metadata(self) -> dict[str, str]:
        """For an exported model, which is deployed without this class."""
        listed = [{name: each[name].tolist() for name in ("mean", "var")} for each in self.statistics]
        return {"wrapper_statistics": json.dumps(listed)} if listed else {}

    def freeze_wrappers(self, env: Any) -> Any:
        """Give the env's `NormalizeObservation` wrappers the statistics of training, for good. Returns the env."""
        write_statistics(env, self.statistics, frozen=True)
        note_raw_rewards(env)
        return env
