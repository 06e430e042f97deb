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
