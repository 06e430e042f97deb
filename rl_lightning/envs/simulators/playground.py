"""MuJoCo Playground's pure functions of a state, as a tensor env that resets within the step."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rl_lightning.envs.layers import has


class _Watcher:
    """Stands inside the wrapper that resets, and so sees the final observations that it throws away."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def step(self, state: Any, action: Any) -> Any:
        self.arrival = self.env.step(state, action)
        return self.arrival

    def ending(self) -> tuple[Any, Any]:
        """A full reset overwrites the flag of a time-out too."""
        return self.arrival.obs, self.arrival.info["truncation"]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["env"], name)


class Playground(VectorEnv):
    """Arrays pass between JAX and torch through DLPack, on their device.

    Args:
        env: As `wrap_for_brax_training` returns it, or else bare, with the episode length of its config.
    """

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any, num_envs: int) -> None:
        self._jax = jax = import_module("jax")
        if not has(env, "_full_reset"):
            wrap = import_module("mujoco_playground").wrapper.wrap_for_brax_training
            env = wrap(env, env._config.episode_length, env._config.action_repeat)
        self._repeat = env.action_repeat
        self.num_envs, self.max_episode_length = num_envs, -(-env.episode_length // self._repeat)
        # What the run is recorded as having trained on.
        self.env = env.unwrapped
        watcher = env.env = _Watcher(env.env)
        self._reset = jax.jit(env.reset)
        self._step = jax.jit(lambda state, action: (env.step(state, action), watcher.ending()))
        observation, _ = self.reset(seed=0)
        self.single_observation_space = _space_of(observation)
        self.single_action_space = spaces.Box(-1, 1, (env.action_size,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.device = _as_tensors(self._state.reward).device

    @property
    def episode_length_buf(self) -> torch.Tensor:
        return _as_tensors(self._state.info["steps"]) // self._repeat

    @episode_length_buf.setter
    def episode_length_buf(self, steps: torch.Tensor) -> None:
        self._state.info["steps"] = self._jax.numpy.from_dlpack(steps * self._repeat)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._state = self._reset(self._jax.random.split(self._jax.random.PRNGKey(seed), self.num_envs))
        return _as_tensors(self._state.obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._state, (arrival, truncation) = self._step(self._state, self._jax.numpy.from_dlpack(actions.contiguous()))
        state, metrics = self._state, _as_tensors(self._state.metrics)
        done, truncated = _as_tensors(state.done) > 0, _as_tensors(truncation) > 0
        log = {name: value.float().mean() for name, value in metrics.items() if isinstance(value, torch.Tensor)}
        info = metrics | {"final_obs": _as_tensors(arrival), "log": log}
        return _as_tensors(state.obs), _as_tensors(state.reward), done & ~truncated, truncated, info


def _as_tensors(tree: Any) -> Any:
    return (
        {key: _as_tensors(each) for key, each in tree.items()} if isinstance(tree, Mapping) else torch.from_dlpack(tree)
    )


def _space_of(batch: Any) -> spaces.Space:
    if isinstance(batch, Mapping):
        return spaces.Dict({key: _space_of(each) for key, each in batch.items()})
    return spaces.Box(-np.inf, np.inf, batch.shape[1:])
