"""A policy that acts by itself, while a teacher notes what it would have done."""

from dataclasses import replace

from torch import Tensor

from rl_lightning.envs.observations import Entry
from rl_lightning.envs.spaces import Spaces, stored_form
from rl_lightning.errors import ConfigError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy
from rl_lightning.policies.model_free import ActorCriticPolicy

LABEL = "label"
_TEACHERS = "teacher."


class Teacher:
    """A frozen policy, and the env's columns that stand for those that it acts on. It is no part of the weights.

    Args:
        policy: Brings its own statistics, frame stack and memory.
        spaces: The env's.
        keys: What to show it, in the order in which its own keys were listed. By default, those of the same names.
    """

    def __init__(self, policy: Policy, spaces: Spaces, keys: tuple[str, ...]) -> None:
        self.policy = policy.eval().requires_grad_(False)
        own = _entries(policy.spaces, policy.spaces.actor_keys) or policy.spaces.observation.entries
        if policy.spaces.team:
            kind = "game" if policy.spaces.sides else "team"
            raise ConfigError(f"The teacher is a {kind}'s policy, and the student is one agent. Name one agent's.")
        named = {entry.name: entry for entry in spaces.observation.entries}
        shown, names = _entries(spaces, keys), {entry.name for entry in own}
        if not shown or {entry.name for entry in shown} == names:
            shown = [named[entry.name] for entry in own if entry.name in named]
        if list(map(_form, shown)) != list(map(_form, own)):
            wanted, given = ("; ".join(map(str, entries)) for entries in (own, shown if keys else named.values()))
            raise ConfigError(
                f"The teacher acts on {wanted}, and would be given {given}. "
                "List the keys that stand for the teacher's, in that order, in teacher_observations."
            )
        if difference := policy.spaces.difference(replace(spaces, observation=policy.spaces.observation)):
            raise ConfigError(f"The teacher and the env differ in their {difference}. Use the env that it learned in.")
        self.sources = {entry.name: source.name for entry, source in zip(own, shown, strict=True)}
        theirs, ours = policy.spaces.offsets, spaces.offsets
        if (theirs and (self.sources[theirs.origin], theirs.offsets.space)) != (
            ours and (ours.origin, ours.offsets.space)
        ):
            raise ConfigError(
                f"The teacher learned with relative {policy.spaces.relative.describe()}, and its actions would mean "
                "something else to the student. Give both the same relative.origin and relative.action_limit."
            )

    def label(self, observation: Tensors, memory: Tensors) -> tuple[Tensor, Tensors]:
        """Its best actions [env, size] for the env's raw columns, and its memory, which starts empty."""
        seen: Tensors = {name: observation[name] for name in ("first", "action_mask") if name in observation}
        seen |= {name: observation[source] for name, source in self.sources.items()}
        return self.policy(seen, memory or self.policy.deployed_memory(len(seen["first"])), deterministic=True)


def _entries(spaces: Spaces, keys: tuple[str, ...]) -> list[Entry]:
    listed = (entry for key in keys for entry in spaces.seeing([key]).observation.entries)
    return list({entry.name: entry for entry in listed}.values())


def _form(entry: Entry) -> object:
    return entry.kind, stored_form(replace(entry, name=""))


class StudentPolicy(ActorCriticPolicy):
    """While it explores, its memory holds the teacher's answer to the last observation, as `label`."""

    teacher: Teacher | None = None
    exploration_memory = (*ActorCriticPolicy.exploration_memory, LABEL)

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().memory_shapes() | {LABEL: (self.spaces.action.size,)}

    def forward(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        theirs = {name.removeprefix(_TEACHERS): value for name, value in memory.items() if name.startswith(_TEACHERS)}
        own = {name: value for name, value in memory.items() if not name.startswith(_TEACHERS)}
        action, own = super().forward(observation, own, deterministic)
        if deterministic or self.teacher is None or not observation.keys() >= set(self.teacher.sources.values()):
            return action, own
        label, theirs = self.teacher.label(observation, theirs)
        return action, own | {LABEL: label.to(self.like.dtype)} | {_TEACHERS + name: theirs[name] for name in theirs}
