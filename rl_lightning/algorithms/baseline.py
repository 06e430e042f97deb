"""A controller or random actions, in the form that a Trainer can test."""

from typing import NoReturn

from rl_lightning.algorithms.base import Algorithm
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.policies.baselines import RANDOM, PolicySpec, name_of_policy, policy_for, resolve_policy
from rl_lightning.policies.controllers import Controller
from rl_lightning.runtime import identity
from rl_lightning.runtime.coordinator import RunCoordinator


class Baseline(Algorithm):
    """Plays the episodes that a trained policy with the same seed plays. Each test is a run of its own in `report`.

    Args:
        policy: `random`, or a callable from observation to action, a class of those, or an import path of either.
        name: What `report` calls it. By default its import path, or its name with a code for its content.
    """

    plays_games = True

    def __init__(self, policy: PolicySpec = RANDOM, name: str | None = None) -> None:
        if isinstance(resolved := resolve_policy(policy), Controller):
            # What it remembers of an earlier test is no part of its name.
            resolved.reset()
        # Lightning copies whatever the arguments name by then, and a controller may not allow that.
        policy = name or name_of_policy(policy)
        super().__init__()
        # In a tuple, so that a policy is not taken for a part of the model before it is built.
        self._resolved, self.name, self.arguments = (resolved,), policy, {}

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.experience()
        if not self.trainer.datamodule.has_env:  # type: ignore[attr-defined]
            raise ConfigError("A baseline is scored in an env. Add --data.env.")
        if hasattr(self, "policy"):
            del self.policy
        RunCoordinator.of(self.trainer).within(identity.run_apart(self.trainer))
        if stage == "test":
            identity.record_baseline(self, self.name)

    def adapt_spaces(self, spaces: Spaces) -> Spaces:
        return spaces.raw

    def build(self, spaces: Spaces) -> None:
        self.policy = policy_for(spaces, *self._resolved)

    def experience(self) -> NoReturn:
        raise ConfigError("A baseline learns nothing, and has no loss. Use test, with no held-out demonstrations.")
