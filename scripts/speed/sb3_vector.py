"""A native vector env for Stable-Baselines3 and SBX, which would otherwise step its envs one by one."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv


class NativeVecEnv(VecEnv):
    """The step that an env spends on restarting passes for the next episode's first, and pays nothing."""

    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> Any:
        return self._env.reset(seed=self._seeds[0])[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observation, reward, terminated, truncated, _ = self._env.step(self._actions)
        infos: list[dict[str, Any]] = [{}] * self.num_envs
        for index in np.flatnonzero(truncated & ~terminated):
            infos[index] = {"TimeLimit.truncated": True, "terminal_observation": observation[index]}
        return observation, reward, terminated | truncated, infos

    def close(self) -> None:
        self._env.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._env, attr_name)] * self.num_envs

    def _refuse(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError("A native vector env holds no single envs")

    set_attr = env_method = env_is_wrapped = _refuse
