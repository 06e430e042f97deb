"""What is compared with a trained policy: random actions, and any callable from observation to action."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from rl_lightning.describing import describe_value, digest, importable_name
from rl_lightning.envs.agents import is_pettingzoo
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.naming import call_checked, import_named
from rl_lightning.networks.custom import is_short_name
from rl_lightning.networks.distributions import ActionDistribution, Categoricals
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Appraisal, Policy
from rl_lightning.policies.reading import read_actions, row_of

RANDOM = "random"
# A policy, `random`, a callable from observation to action, a class of those, or an import path of either.
PolicySpec = str | Callable[..., Any]


class RandomPolicy(Policy):
    """Uniform over the legal choices and the bounded ranges."""

    def forward(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        return self.random_action(observation), memory

    def wander(self, observation: Tensors, memory: Tensors) -> tuple[Tensor, Tensors]:
        return self.random_action(observation), memory

    def appraise(self, observation: Tensors, memory: Tensors) -> Appraisal:
        actions = self.spaces.action
        if actions.num_continuous or self.spaces.team:
            return Appraisal()
        logits = self.like.new_zeros(len(observation["first"]), actions.mask_size)
        return Appraisal(ActionDistribution(Categoricals(logits, actions.sizes, observation.get("action_mask")), None))


class Controller:
    """A user's callable for one env. It gets `action_mask` if it takes that, and any `reset()` as an episode starts."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._owner: Any = getattr(function, "__self__", function)
        is_env = isinstance(self._owner, gym.Env) or is_pettingzoo(self._owner)
        self.remembers = not is_env and callable(getattr(self._owner, "reset", None))
        try:
            self._takes_mask = "action_mask" in inspect.signature(function).parameters
        except ValueError:  # Some built-in callables have no signature.
            self._takes_mask = False

    def reset(self, seed: int | None = None) -> None:
        if self.remembers:
            self._owner.reset()

    def act(self, observation: Any, action_mask: Any = None, deterministic: bool = True) -> Any:
        return self._function(observation, **({"action_mask": action_mask} if self._takes_mask else {}))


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
            actions.append(controller.act(*(self._team_view(own) if self.spaces.team else self._view(own))))
        vectors = self.as_tensors({"action": read_actions(self.spaces, actions)})["action"]
        return vectors if self.agents is None else self.agents.join_actions(vectors), memory

    def _view(self, row: Columns) -> tuple[Any, Any]:
        mask = row["action_mask"].copy() if "action_mask" in row else None
        return _with_mask(_decode(self.spaces.observation, row), mask), mask

    def _team_view(self, row: Columns) -> tuple[Any, Any]:
        team, seen, masks = self.spaces.team, {}, {}
        assert team is not None
        for slot in range(len(team)) if team.as_tuples else np.flatnonzero(row["observation.alive"]):
            own = {entry.name: row[f"observation.{team.key(entry)}"][slot] for entry in team.own.entries}
            agent, space = team.agents[slot], team.observed[slot].space
            value = _decode(team.own, own)
            if "action_mask" in row:
                masks[agent] = row["action_mask"].reshape(len(team), -1)[slot][team.offered[slot]].copy()
            value = value if team.is_alike else gym.spaces.unflatten(space, value[: gym.spaces.flatdim(space)])
            seen[agent] = _with_mask(value, masks.get(agent))
        return tuple(seen.values()) if team.as_tuples else seen, masks or None


def _decode(codec: Any, row: Columns) -> Any:
    return row_of(codec.space, codec.decode_batch({name: np.asarray(value)[None] for name, value in row.items()}), 0)


def _with_mask(observation: Any, mask: Any) -> Any:
    return observation | {"action_mask": mask} if isinstance(observation, dict) and mask is not None else observation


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
        return RandomPolicy(spaces) if resolved is None else ControllerPolicy(spaces, resolved)
    if difference := resolved.spaces.difference(spaces, acting=True):
        raise ConfigError(f"The policy and the env differ in their {difference}. Use the env that it was built for.")
    return resolved


def name_of_policy(spec: PolicySpec) -> str:
    """An import path, or else a name with a code that tells one lambda, or one set of gains, from another."""
    if isinstance(spec, Policy):
        return type(spec).__name__
    if path := spec if isinstance(spec, str) else importable_name(spec):
        return path.replace(":", ".")
    return f"{getattr(spec, '__name__', type(spec).__name__).strip('<>')} {digest(describe_value(spec))}"
