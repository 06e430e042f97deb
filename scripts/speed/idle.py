"""A simulator that takes no time, so that what is timed is the library."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch


class Idle(gym.Env):
    """Has a quadruped's spaces and Isaac Lab's contract, and computes nothing. Its `seconds` are its own."""

    max_episode_length, seconds = 1000, 0.0

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.device = num_envs, device
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (48,))
        self.single_action_space = gym.spaces.Box(-np.inf, np.inf, (12,))
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._seen, self._reward = torch.randn(num_envs, 48, device=device), torch.ones(num_envs, device=device)

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self._seen, {}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        start = time.perf_counter()
        over = self.episode_length_buf.add_(1) >= self.max_episode_length
        self.episode_length_buf.masked_fill_(over, 0)
        info = {"final_obs": self._seen, "success": over, "log": {"Episode_Reward/alive": self._reward.mean()}}
        Idle.seconds += time.perf_counter() - start
        return self._seen, self._reward, over & False, over, info
