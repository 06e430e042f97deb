"""Well-known envs whose episodes depend on the one before, or that call a time-out a termination."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym


class Mended(gym.Wrapper):
    """Each function is given the bare env.

    Args:
        forget: Clears what would carry over a reset, so that a seed alone decides how an episode goes.
        timed_out: Whether an episode that has ended was merely cut short.
    """

    def __init__(
        self,
        env: gym.Env,
        forget: Callable[[Any], None] = lambda env: None,
        timed_out: Callable[[Any], bool] = lambda env: False,
    ) -> None:
        super().__init__(env)
        self._forget, self._timed_out = forget, timed_out

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._forget(self.unwrapped)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated and self._timed_out(self.unwrapped):
            terminated, truncated = False, True
        return observation, reward, terminated, truncated, info


def _forget_sticky_action(env: Any) -> None:
    env.game.last_action = 0


def _forget_positions(env: Any) -> None:
    """New players are kept off the old ones' cells."""
    for player in env.players:
        player.position = None


def is_one_mission(space: Any) -> bool:
    """MiniGrid's space of sentences, where it has no blanks to fill. BabyAI's subclass makes up its own."""
    return type(space).__name__ == "MissionSpace" and getattr(space, "ordered_placeholders", ()) is None


def mend(env: gym.Env) -> gym.Env:
    match type(env.unwrapped).__module__.partition(".")[0]:
        case "minatar":
            return Mended(env, forget=_forget_sticky_action)
        case "lbforaging":
            return Mended(env, forget=_forget_positions, timed_out=lambda env: env.field.any())
        case "rware":
            return Mended(env, timed_out=lambda env: True)
    return env
