"""A user's callable from observation to action, and stored rows in the form that the env gave them."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from rl_lightning.envs.agents import is_pettingzoo
from rl_lightning.envs.observations import Columns, ObservationCodec
from rl_lightning.envs.team import Team
from rl_lightning.errors import ConfigError
from rl_lightning.policies.reading import row_of


class Controller:
    """A callable for one env. It gets `action_mask` and `agent` if it takes them, and any `reset()` at each start."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._owner: Any = getattr(function, "__self__", function)
        is_env = isinstance(self._owner, gym.Env) or is_pettingzoo(self._owner)
        self.remembers = not is_env and callable(getattr(self._owner, "reset", None))
        try:
            self._takes = set(inspect.signature(function).parameters)
        except ValueError:  # Some built-in callables have no signature.
            self._takes = set()

    def __str__(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)

    def require_call(self, *offered: str) -> None:
        """Refuse a function that needs more than an observation and these."""
        try:
            inspect.signature(self._function).bind(None, **dict.fromkeys(self._takes.intersection(offered)))
        except TypeError as error:
            raise ConfigError(
                f"{self} cannot be called: {error}. Have it take an observation, and any of {', '.join(offered)}."
            ) from None
        except ValueError:
            pass

    def reset(self, seed: int | None = None) -> None:
        if self.remembers:
            self._owner.reset()

    def act(self, observation: Any, action_mask: Any = None, deterministic: bool | None = None, **more: Any) -> Any:
        offered = {"action_mask": action_mask, **more}
        return self._function(observation, **{name: offered[name] for name in offered.keys() & self._takes})


def view(codec: ObservationCodec, row: Columns) -> tuple[Any, Any]:
    """One agent's observation and mask."""
    mask = row["action_mask"].copy() if "action_mask" in row else None
    return _with_mask(_decode(codec, row), mask), mask


def team_view(team: Team, row: Columns, slots: Iterable[int]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Those of the agents in these slots, by name."""
    seen, masks = {}, {}
    for slot in slots:
        own = {entry.name: row[f"observation.{team.key(entry)}"][slot] for entry in team.own.entries}
        agent, space = team.agents[slot], team.observed[slot].space
        value = _decode(team.own, own)
        if "action_mask" in row:
            masks[agent] = row["action_mask"].reshape(len(team), -1)[slot][team.offered[slot]].copy()
        value = value if team.is_alike else gym.spaces.unflatten(space, value[: gym.spaces.flatdim(space)])
        seen[agent] = _with_mask(value, masks.get(agent))
    return seen, masks


def _decode(codec: ObservationCodec, row: Columns) -> Any:
    return row_of(codec.space, codec.decode_batch({name: np.asarray(value)[None] for name, value in row.items()}), 0)


def _with_mask(observation: Any, mask: Any) -> Any:
    return observation | {"action_mask": mask} if isinstance(observation, dict) and mask is not None else observation
