"""A run's settings for a game, and the seats that their names stand for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike
from typing import Any, Literal

import numpy as np

from rl_lightning import checks
from rl_lightning.envs.team import Team
from rl_lightning.errors import ConfigError, did_you_mean

# By name, the slots of some agents.
Seats = dict[str, tuple[int, ...]]
# `random`, a checkpoint's path, a policy, a callable from one agent's observation to its action, or its import path.
Player = str | Callable[..., Any] | PathLike[str]

MAX_POOL_SIZE = 100
# Each is evaluated by itself, and a crowd would make that cost its size squared.
_MOST_CAMPS = 8


@dataclass
class Game:
    """For agents that take turns or have their own rewards. Giving any of it makes a parallel env a game.

    Agents are named in full, or by the start of their names, as `adversary` stands for `adversary_0` and the rest.

    Args:
        sides: Groups with a network and statistics each: a list of names, or a list for each side by its name.
            By default one network plays every seat.
        frozen: Who plays in place of the learner, by side or agent: `random`, a checkpoint, or a callable from one
            agent's observation to its action. None leaves it to the learner.
        opponents: Whom validation and test play against, from each seat. Any of those, or `self`. A mapping names them.
            By default the frozen players or else `random`, and `self` where the reward is shared.
        pool_size: Keep this many earlier policies to train against.
        pool_every: Steps between their snapshots. By default the pool spans the run.
        pool_share: The share of episodes that are played against one.
        pool_rule: Draw them `uniform`ly, or by the learner's chance p of winning: (1 − p)² for the `hardest`, and
            p(1 − p) for the most `even`.
        trust: Import and run the code that those checkpoints name.
    """

    # The command line's parser takes the first type that fits, and would import a name that stood for a callable.
    sides: list[str] | dict[str, list[str]] | None = None
    frozen: dict[str, Any] | None = None
    opponents: list[Any] | dict[str, Any] | None = None
    pool_size: int = 0
    pool_every: int | None = None
    pool_share: float = 0.2
    pool_rule: Literal["uniform", "hardest", "even"] = "uniform"
    trust: bool = False

    def __post_init__(self) -> None:
        for name in ("sides", "opponents"):
            if not isinstance(given := getattr(self, name), list | tuple | Mapping | None):
                setattr(self, name, [given])
        if not isinstance(self.frozen, Mapping | None):
            raise ConfigError(f"game.frozen must be like {{player_1: random}}, not {self.frozen!r:.60}.")
        for name in ("frozen", "opponents"):
            # A flag's mapping adds to a config's, and needs a way to take an entry out.
            if isinstance(given := getattr(self, name), Mapping):
                setattr(self, name, {key: player for key, player in given.items() if player is not None})
        self.pool_size = checks.count("game.pool_size", self.pool_size, 0, MAX_POOL_SIZE)
        self.pool_every = None if self.pool_every is None else checks.count("game.pool_every", self.pool_every)
        self.pool_share = checks.positive_fraction("game.pool_share", self.pool_share)
        checks.one_of("game.pool_rule", self.pool_rule, ("uniform", "hardest", "even"))
        for name in self.describe() or () if not self.pool_size else ():
            if name.startswith("pool_"):
                raise ConfigError(f"game.{name} would do nothing with no pool. Set game.pool_size, or leave it out.")

    @classmethod
    def of(cls, given: "Game | dict[str, Any] | None") -> "Game":
        if isinstance(given, dict):
            names = [each.name for each in fields(cls)]
            return cls(**{checks.one_of("A key of game", key, names): given[key] for key in given})
        if not isinstance(given, Game | None):
            raise ConfigError(f"game must be like {{sides: [adversary, agent]}}, not {given!r:.60}.")
        return given or cls()

    def describe(self) -> dict[str, Any] | None:
        """The fields that are set, or None if there are none."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if getattr(self, each.name)}
        return {name: value for name, value in values.items() if value != getattr(Game, name)} or None

    def sides_of(self, team: Team) -> Seats:
        if not self.sides:
            return everyone(team)
        named = self.sides if isinstance(self.sides, Mapping) else {name: [name] for name in self.sides}
        sides = {str(side): _seats_of("game.sides", team, names) for side, names in named.items()}
        for seat, agent in enumerate(team.agents):
            if len(own := [side for side, seats in sides.items() if seat in seats]) != 1:
                place = f"both {own[0]} and {own[1]}" if own else "no side"
                raise ConfigError(f"game.sides puts {agent} on {place}. Put each of {_listed(team)} on just one.")
        # Weights are saved by their side's index, which the order of the names must not move.
        return dict(sorted(sides.items(), key=lambda side: side[1]))

    def frozen_seats(self, team: Team, sides: Seats) -> Seats:
        """By the keys of `frozen`."""
        seats = {key: sides.get(key) or _seats_of("game.frozen", team, key) for key in self.frozen or ()}
        taken = [seat for own in seats.values() for seat in own]
        if twice := [seat for seat in taken if taken.count(seat) > 1]:
            raise ConfigError(f"game.frozen gives {team.agents[twice[0]]} two players. Name each agent once.")
        if len(taken) == len(team):
            raise ConfigError(
                f"game.frozen covers every agent, so none would learn. Leave one of {', '.join(map(str, seats))} out "
                "of it, or set that one to null."
            )
        return seats

    def all_frozen(self, team: Team, sides: Seats) -> list[int]:
        return [seat for own in self.frozen_seats(team, sides).values() for seat in own]


def everyone(team: Team) -> Seats:
    return {"all": tuple(range(len(team)))}


def camps(team: Team, sides: Seats, without: Sequence[int] = ()) -> Seats:
    """The seats that a policy takes together against an opponent: each side, or of only one side each agent."""
    if len(sides) == 1:
        parts = np.array_split(np.arange(len(team)), min(len(team), _MOST_CAMPS))
        ends = [dict.fromkeys(str(team.agents[seat]) for seat in part[[0, -1]]) for part in parts]
        sides = {"-".join(names): tuple(part.tolist()) for names, part in zip(ends, parts, strict=True)}
    left = {name: tuple(seat for seat in seats if seat not in without) for name, seats in sides.items()}
    return {name: seats for name, seats in left.items() if seats}


def _seats_of(setting: str, team: Team, names: Any) -> tuple[int, ...]:
    agents, seats = list(map(str, team.agents)), set()
    for name in map(str, names if isinstance(names, list | tuple) and names else [names]):
        found = (
            [agents.index(name)] if name in agents else [at for at, each in enumerate(agents) if each.startswith(name)]
        )
        if not found:
            hint = did_you_mean(name, agents) or f" The agents are {_listed(team)}."
            raise ConfigError(f"{setting} names {name!r}, and no agent's name starts so.{hint}")
        seats.update(found)
    return tuple(sorted(seats))


def _listed(team: Team) -> str:
    return ", ".join(map(str, team.agents[:10])) + ", …" * (len(team) > 10)
