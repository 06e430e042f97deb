"""Everything that a policy must know about its env."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import gymnasium as gym

from rl_lightning import checks
from rl_lightning.envs import trees
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.envs.games.settings import Seats, everyone
from rl_lightning.envs.observations import Entry, ObservationCodec
from rl_lightning.envs.quirks import is_mission, is_one_mission
from rl_lightning.envs.relative import ActionOffsets, Relative, moving_entries
from rl_lightning.envs.team import Team
from rl_lightning.errors import ConfigError, did_you_mean

# A Gymnasium space, or else an observation's size or shape, or an action's count or counts of choices.
SpaceLike = gym.Space | int | Sequence[int]
# For all observation entries, or by dotted key with `auto` for the rest.
Normalization = bool | Literal["auto", "unclipped"] | dict[str, bool]


@dataclass(frozen=True)
class Spaces:
    """The translated observation and action spaces, and how observations are prepared.

    Attributes:
        observation: The observation's entries, with their shapes.
        action: The action as one vector: a choice for each of `sizes`, and then `num_continuous` values.
        masked: The env gives an action mask with every observation.
        frame_stack: Networks see this many observations at once, on an axis before each entry's own.
        normalize_observations: What is standardised by running statistics.
        team: The agents, if there are several. `observation` and `action` are then their joint ones.
        image_size: Raw frames of any size are resized to this height and width, which `observation` has already.
        is_simulator: The env is a robot simulator, whose keys say by custom which network they are for.
        actor_keys, critic_keys: The dotted keys that each network observes. None at all stands for every one.
        relative: What the learner sees as offsets. Set it with `relative_to`.
        offsets: If actions are among that, how `action`, which is then the learner's, relates to `env_action`.
        sides: In a game, the slots of the agents that share each network. Otherwise it is empty.
        from_logs: They were inferred from recordings, with no env. See `Translation`.
    """

    observation: ObservationCodec
    action: ActionCodec
    masked: bool = False
    frame_stack: int = 1
    normalize_observations: Normalization = False
    team: Team | None = None
    image_size: tuple[int, int] | None = None
    is_simulator: bool = False
    actor_keys: tuple[str, ...] = ()
    critic_keys: tuple[str, ...] = ()
    relative: Relative = field(default_factory=Relative, hash=False)
    offsets: ActionOffsets | None = None
    sides: Seats = field(default_factory=dict, hash=False)
    from_logs: bool = False

    @classmethod
    def of(cls, observation_space: gym.Space, action_space: gym.Space, drop: Sequence[str] = ()) -> "Spaces":
        """Translate Gymnasium spaces, less the observation entries in `drop` and any `action_mask` entry."""
        return cls(ObservationCodec(without_entries(observation_space, drop)), ActionCodec(action_space))

    @classmethod
    def of_team(cls, team: Team) -> "Spaces":
        joint = cls.of(team.observation_space, team.vector_space(len(team)))
        return replace(joint, team=team, sides=everyone(team) if team.rules else {})

    def of_side(self, side: Team) -> "Spaces":
        """What the policy of some of a game's agents is built for: those of one agent, which is told its place."""
        setting = self.normalize_observations
        return replace(
            replace(Spaces.of_team(side), frame_stack=self.frame_stack).agent,
            masked=(self.masked and bool(side.sizes)) or not side.legal.all(),
            normalize_observations={f"own.{key}": setting[key] for key in setting}
            if isinstance(setting, dict)
            else setting,
        )

    @property
    def learned(self) -> list["Spaces"]:
        """What the networks are built for: each side's spaces in a game, and otherwise `agent`."""
        team = self.team
        return [self.of_side(team.part(seats)) for seats in self.sides.values() if team] or [self.agent]

    @property
    def takes_turns(self) -> bool:
        return bool(self.team and self.team.rules and self.team.rules.takes_turns)

    @property
    def is_contest(self) -> bool:
        """Whether several agents are each after their own reward."""
        return bool(self.team and self.team.rules and not self.team.rules.shares_reward and len(self.team) > 1)

    def takes_best(self, deterministic: bool | None) -> bool:
        """By default a policy does, unless a rival could then read what it hides."""
        if deterministic is not None:
            return deterministic
        return not (self.is_contest and self.team and self.team.rules and self.team.rules.hides_information)

    def relative_to(self, relative: Relative) -> "Spaces":
        """For a learner that sees these offsets, in place of any earlier ones."""
        if self.team and relative.describe():
            raise ConfigError("relative is for one agent, and this env has several. Leave it out.")
        if relative.frame_differences and (self.frame_stack == 1 or not moving_entries(self.observation)):
            raise ConfigError("relative.frame_differences needs a frame_stack of 2 or more, and vectors of floats.")
        relative.check_points(self.observation)
        offsets = None if relative.action_limit is None else ActionOffsets(relative, self.observation, self.env_action)
        return replace(self, relative=relative, offsets=offsets, action=offsets.offsets if offsets else self.env_action)

    @property
    def raw(self) -> "Spaces":
        """For a controller, which takes single observations and gives actions as the env has them."""
        return replace(self.relative_to(Relative()), frame_stack=1, normalize_observations=False)

    @property
    def env_action(self) -> ActionCodec:
        """The actions that the env takes."""
        return self.offsets.absolute if self.offsets else self.action

    @cached_property
    def agent(self) -> "Spaces":
        """What a network that all agents share sees and decides; see `AgentView`. One agent's are these spaces."""
        if self.team is None:
            return self
        seen = gym.spaces.Dict(own=self.team.own.space, agent=gym.spaces.Discrete(len(self.team)))
        return replace(Spaces.of(seen, self.team.vector_space(1)), frame_stack=self.frame_stack)

    @cached_property
    def actor(self) -> "Spaces":
        """With just the entries that the policy acts on."""
        return self.seeing(self.actor_keys)

    @cached_property
    def critic(self) -> "Spaces":
        return self.seeing(self.critic_keys)

    def seeing(self, keys: Sequence[str]) -> "Spaces":
        return replace(self, observation=ObservationCodec(trees.only(self.observation.space, keys))) if keys else self

    @cached_property
    def names(self) -> list[str]:
        """The observation's columns, sorted."""
        return sorted(entry.name for entry in self.observation.entries)

    @property
    def has_groups(self) -> bool:
        return bool(self.actor_keys or self.critic_keys)

    @property
    def agent_axes(self) -> tuple[int, ...]:
        return () if self.team is None else (len(self.team),)

    @property
    def global_state_size(self) -> int:
        """The size of the env's own state, or else of every agent's observation joined."""
        assert self.team is not None
        joined = sum(math.prod(entry.read_shape) * max(entry.sizes, default=1) for entry in self.team.own.entries)
        return self.team.state_size or len(self.team) * joined

    def normalization_of(self, column: str, entry: Entry) -> bool | Literal["auto", "unclipped"]:
        """Whether a column is standardised. `auto` is for those of its values that are far from unit scale."""
        setting = self.normalize_observations
        if not entry.is_scalable:
            return False
        if isinstance(setting, dict):
            return next((setting[key] for key in self._keys_of(column) if key in setting), "auto")
        return "auto" if setting == "auto" else entry.kind == "vector" and setting

    def _keys_of(self, column: str) -> list[str]:
        """The dotted keys that cover a column, from its own outwards."""
        path = column.removeprefix("observation.own" if self.team and ".own" in column else "observation").split(".")
        return [".".join(path[1:end]) for end in range(len(path), 1, -1)]

    def check_normalization(self) -> None:
        entries = self.observation.entries
        if self.sides:
            # Each side has its own entries back, where the joint observation has flattened them.
            entries = [entry for each in self.learned for entry in each.observation.entries]
        for key, wanted in self.normalize_observations.items() if isinstance(self.normalize_observations, dict) else ():
            keys = {each for entry in entries if entry.is_scalable or not wanted for each in self._keys_of(entry.name)}
            if key not in keys:
                hint = did_you_mean(key, keys) or f" It has: {', '.join(sorted(keys)) or 'no such keys'}."
                raise ConfigError(f"normalize_observations names {key!r}, but no observed numbers have that key.{hint}")

    def difference(self, other: "Spaces", acting: bool = False) -> str | None:
        """Why a policy built for these spaces cannot learn in the other's env, or with `acting` even act there."""
        if self.team and other.team and (difference := self.team.difference(other.team)):
            return difference
        ours, theirs = (sorted(s.observation.entries, key=lambda entry: entry.name) for s in (self, other))
        if acting and (self.sides or other.sides):
            # A team's policy may play in a game, which has no global state.
            ours, theirs = ([each for each in own if each.name != "observation.global_state"] for own in (ours, theirs))
        if acting and self.actor_keys:
            ours = [entry for entry in ours if entry.name in (*self.actor.names, *other.names)]
            theirs = [entry for entry in theirs if entry.name in self.names] or theirs
        if unlike := set(map(stored_form, ours)) ^ set(map(stored_form, theirs)):
            listed = ("; ".join(str(each) for each in own if stored_form(each) in unlike) for own in (ours, theirs))
            return "observations " + " against ".join(f"({text or 'no such entry'})" for text in listed)
        if trees.describe(self.env_action.space) != trees.describe(other.env_action.space):
            return f"actions {self.env_action.space} against {other.env_action.space}"
        return None if (self.team is None) == (other.team is None) else "agents"

    def describe(self) -> dict[str, Any]:
        return {
            "observation": trees.describe(self.observation.space),
            "action": trees.describe(self.env_action.space),
            "masked": self.masked,
            "frame_stack": self.frame_stack,
            "normalize_observations": self.normalize_observations,
            "team": self.team and self.team.describe(),
            "image_size": self.image_size and list(self.image_size),
            "is_simulator": self.is_simulator,
            "groups": [list(self.actor_keys), list(self.critic_keys)],
            "relative": self.relative.describe(),
            "sides": {name: list(seats) for name, seats in self.sides.items()},
            "from_logs": self.from_logs,
        }

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "Spaces":
        actor_keys, critic_keys = description.get("groups", ((), ()))
        spaces = cls(
            ObservationCodec(trees.rebuild(description["observation"])),
            ActionCodec(trees.rebuild(description["action"])),
            description["masked"],
            description["frame_stack"],
            description["normalize_observations"],
            description["team"] and Team.rebuild(description["team"]),
            description["image_size"] and tuple(description["image_size"]),
            description.get("is_simulator", False),
            tuple(actor_keys),
            tuple(critic_keys),
            sides={name: tuple(seats) for name, seats in description.get("sides", {}).items()},
            from_logs=description.get("from_logs", False),
        )
        return spaces.relative_to(Relative.of(description.get("relative")))


def stored_form(entry: Entry) -> tuple[Entry, tuple[int, ...]]:
    """Bytes are stored alike, whether a policy reads them as pixels or as they are. An index counts from its start."""
    stored = replace(entry, kind="pixels") if entry.kind == "grid" and entry.dtype == "uint8" else entry
    return stored, tuple(entry.start.flat) if entry.sizes else ()


def as_spaces(observation: Spaces | SpaceLike, action: SpaceLike | None) -> Spaces:
    """What a network that stands alone is given. Sizes stand for floats, and counts for discrete choices."""
    if isinstance(observation, Spaces):
        return observation
    if not isinstance(observation, gym.Space):
        observation = gym.spaces.Box(-math.inf, math.inf, _sizes("An observation's size", observation))
    if not isinstance(action, gym.Space):
        action = gym.spaces.MultiDiscrete(_sizes("A count of actions", action))
    return Spaces.of(observation, action)


def _sizes(name: str, value: Any) -> list[int]:
    values = value if isinstance(value, list | tuple) and value else [value]
    return [checks.count(name, each, maximum=checks.MAX_ROWS) for each in values]


def without_entries(space: gym.Space, drop: Sequence[str]) -> gym.Space:
    """An observation space less the entries at the dotted keys in `drop`, any `action_mask`, and any constant text."""
    paths = [path for path, _ in trees.leaves(space)]
    constant = [".".join(map(str, path)) for path, leaf in trees.leaves(space) if is_one_mission(leaf)]
    ends = [(path, end) for path in paths for end, key in enumerate(path, 1) if isinstance(key, str)]
    keys = {".".join(map(str, path[:end])) for path, end in ends}
    for key in drop:
        if key not in keys:
            hint = did_you_mean(key, keys) or f" It has: {', '.join(sorted(keys)) or 'no keys'}."
            raise ConfigError(f"drop_observations names {key!r}, which the observation lacks.{hint}")
    kept = trees.without(space, {*drop, *constant, "action_mask"})
    return trees.with_leaves(kept, (trees.any_text() if is_mission(leaf) else leaf for _, leaf in trees.leaves(kept)))
