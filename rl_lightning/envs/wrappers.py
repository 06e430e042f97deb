"""The wrappers that Gymnasium lacks."""

import copy
from typing import Any, SupportsFloat

import gymnasium as gym

# The infos of all the steps that one repeated action took, so that sums over `info` miss none.
REPEATED_INFOS = "repeated_infos"


class ActionRepeat(gym.Wrapper):
    """Apply each action several times, or until the episode ends, and add up the rewards."""

    def __init__(self, env: gym.Env, times: int) -> None:
        super().__init__(env)
        self.times = times

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total: Any = 0.0
        infos = []
        for _ in range(self.times):
            # Some envs scale their action in place.
            observation, reward, terminated, truncated, info = self.env.step(copy.deepcopy(action))
            total = total + reward
            infos.append(dict(info))
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, {**info, REPEATED_INFOS: infos}


class FreshStart(gym.Wrapper):
    """Clears what some envs carry over from their last episode, so that a seed alone decides how one goes."""

    @classmethod
    def where_needed(cls, env: gym.Env) -> gym.Env:
        return cls(env) if type(env.unwrapped).__module__.startswith(("minatar.", "lbforaging.")) else env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        env: Any = self.unwrapped
        if hasattr(env, "game"):
            env.game.last_action = 0  # MinAtar's sticky action.
        else:
            for player in env.players:
                player.position = None  # Level-based foraging keeps new players off the old ones' cells.
        return self.env.reset(seed=seed, options=options)
