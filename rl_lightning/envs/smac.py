"""The interface of the StarCraft Multi-Agent Challenge (Samvelyan et al., 2019), which is not Gymnasium's."""

import inspect
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning.envs.layers import has, layers
from rl_lightning.errors import EnvError

_METHODS = ("get_env_info", "get_obs", "get_avail_actions", "reset", "step")


def speaks_smac(env: Any) -> bool:
    """Also true of the Gymnasium envs that follow it, such as SMAClite's."""
    return any(has(layer, name) for layer in layers(env) for name in ("get_avail_actions", "get_state"))


def adapt_smac(env: Any) -> Any:
    """An env with SMAC's own interface as a Gymnasium env, and any other as it is."""
    is_smac = not hasattr(env, "unwrapped") and all(hasattr(env, name) for name in _METHODS)
    return SmacEnv(env) if is_smac else env


class SmacEnv(gym.Env):
    """Has Tuple spaces. The masks and the state are found on the env inside."""

    def __init__(self, env: Any) -> None:
        self.env, sizes = env, env.get_env_info()
        self.n_agents, self.max_steps = int(sizes["n_agents"]), int(sizes.get("episode_limit") or 0)
        self._takes_seed = "seed" in inspect.signature(env.reset).parameters
        own = spaces.Box(-np.inf, np.inf, np.ravel(sizes["obs_shape"]).tolist())
        self.observation_space = spaces.Tuple([own] * self.n_agents)
        self.action_space = spaces.Tuple([spaces.Discrete(int(sizes["n_actions"]))] * self.n_agents)

    @property
    def unwrapped(self) -> Any:
        return self.env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """SMAC takes its seed only as it is made. Later versions of the interface take one here."""
        self.env.reset(**{"seed": seed} if self._takes_seed else {})
        return self.env.get_obs(), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        answer = self.env.step(list(action))
        match answer:
            case (reward, over, dict(info)):
                truncated = bool(over and info.get("episode_limit"))
                return self.env.get_obs(), reward, bool(over) and not truncated, truncated, info
            case (_, reward, terminated, truncated, info):
                return self.env.get_obs(), reward, terminated, truncated, info
        raise EnvError(f"step() must return (reward, terminated, info), as SMAC's does, but gave {answer!r:.60}")

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()
