"""What is compared with a trained policy: random actions, and any callable from observation to action."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rl_lightning.describing import describe_value, digest, importable_name
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.translation import Translation
from rl_lightning.errors import ConfigError
from rl_lightning.naming import call_checked, import_named
from rl_lightning.networks.custom import is_short_name
from rl_lightning.networks.distributions import ActionDistribution, Categoricals
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Appraisal, Policy
from rl_lightning.policies.controllers import Controller, team_view, view
from rl_lightning.policies.games.scripted import ScriptedPlayers
from rl_lightning.policies.reading import read_actions

RANDOM = "random"
# A policy, `random`, a callable from observation to action, a class of those, or an import path of either.
PolicySpec = str | Callable[..., Any]


class RandomPolicy(Policy):
    """Uniform over the legal choices and the bounded ranges."""

    tells_chances = True

    def forward(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        return self.random_action(observation), memory

    def wander(self, observation: Tensors, memory: Tensors) -> tuple[Tensor, Tensors]:
        return self.random_action(observation), memory

    def appraise(self, observation: Tensors, memory: Tensors) -> Appraisal:
        actions = self.spaces.agent.action
        if actions.num_continuous:
            return Appraisal()
        logits = self.like.new_zeros(*observation["first"].shape, actions.mask_size)
        return Appraisal(ActionDistribution(Categoricals(logits, actions.sizes, observation.get("action_mask")), None))


class ControllerPolicy(Policy):
    """Asks a controller in each env, with the observation in the form that the env gave it."""

    def __init__(self, spaces: Spaces, controller: Controller) -> None:
        super().__init__(spaces)
        self._controllers, self.remembers = [controller], controller.remembers
        # It is to get each text itself, and no vector.
        self.texts.columns = []

    def forward(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        columns = {name: column.cpu().numpy() for name, column in observation.items()}
        first, controllers, actions = columns["first"], self._controllers, []
        while len(controllers) < len(first):
            controllers.append(copy.deepcopy(controllers[0]) if controllers[0].remembers else controllers[0])
        for env, controller in enumerate(controllers[: len(first)]):
            if first[env]:
                controller.reset()
            own = {name: column[env] for name, column in columns.items()}
            actions.append(controller.act(*self._view(own)))
        vectors = self.as_tensors({"action": read_actions(self.spaces, actions)})["action"]
        return vectors if self.agents is None else self.agents.join_actions(vectors), memory

    def _view(self, row: Columns) -> tuple[Any, Any]:
        if (team := self.spaces.team) is None:
            return view(self.spaces.observation, row)
        seen, masks = team_view(
            team, row, range(len(team)) if team.as_tuples else row["observation.alive"].nonzero()[0]
        )
        return tuple(seen.values()) if team.as_tuples else seen, masks or None


def resolve_policy(spec: Any) -> Policy | Controller | None:
    """None stands for random actions, which need the env's spaces."""
    if isinstance(spec, Policy):
        return spec
    if isinstance(spec, str) and spec == RANDOM:
        return None
    if isinstance(spec, str) and spec.endswith(".ckpt"):
        raise ConfigError(f"{spec} is a checkpoint. Open it with load_policy, or give it as --ckpt_path.")
    found = import_named(spec, "policy") if isinstance(spec, str) and not is_short_name(spec) else spec
    found = call_checked(found, "The policy") if inspect.isclass(found) else found
    if isinstance(getattr(found, "policy", None), Policy):
        return found.policy
    if not callable(found):
        raise ConfigError(
            f"A policy is {RANDOM}, a callable from observation to action, or an import path such as "
            f"my_module.controller, not {spec!r:.60}."
        )
    return found if isinstance(found, Policy) else Controller(found)


def policy_for(spaces: Spaces, resolved: Policy | Controller | None) -> Policy:
    """What `resolve_policy` gave, ready for envs with these spaces."""
    if not isinstance(resolved, Policy):
        scripted = ScriptedPlayers if spaces.sides else ControllerPolicy
        return RandomPolicy(spaces) if resolved is None else scripted(spaces, resolved)
    Translation(resolved.spaces, spaces).check(acting=True)
    return resolved


def name_of_policy(spec: PolicySpec) -> str:
    """An import path, or else a name with a code that tells one lambda, or one set of gains, from another."""
    if isinstance(spec, Policy):
        return type(spec).__name__
    if path := spec if isinstance(spec, str) else importable_name(spec):
        return path.replace(":", ".")
    return f"{getattr(spec, '__name__', type(spec).__name__).strip('<>')} {digest(describe_value(spec))}"
