"""EnvPool, as a vector env that takes a seed and gives its final observations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rl_lightning.envs.terms import Terms
from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.naming import import_extra

PREFIX = "envpool/"
_OURS = ("num_envs", "batch_size", "seed", "env_seed")


def is_pool(env: Any) -> bool:
    return hasattr(type(env), "async_reset") and hasattr(getattr(env, "spec", None), "gen_config")


def make_pool(name: str, num_envs: int, kwargs: Mapping[str, Any]) -> "SeededPool":
    envpool, task = import_extra("envpool", "envpool", name), name.removeprefix(PREFIX)
    if task not in (tasks := envpool.list_all_envs()):
        raise ConfigError(f"EnvPool has no env {task!r}.{did_you_mean(task, tasks)}")
    if taken := [key for key in _OURS if key in kwargs]:
        raise ConfigError(f"env_kwargs cannot set EnvPool's {taken[0]}. Set the data's num_envs and seed instead.")
    return SeededPool(envpool.make_gymnasium(task, num_envs=1, **kwargs), num_envs)


class SeededPool(VectorEnv):
    """A pool is seeded only as it is made, so every seeded reset makes a new one like it.

    Ended envs are reset by their ids at once, so that none spends a step on restarting.
    """

    autoreset_mode = AutoresetMode.DISABLED

    def __init__(self, pool: Any, num_envs: int | None = None) -> None:
        if not hasattr(pool, "is_vector_env") or pool.is_async or pool.config["max_num_players"] > 1:
            raise ConfigError("An EnvPool must come from make_gymnasium, with one player and no batch_size.")
        self.env, self._kind, self._spec = pool, type(pool), pool.spec
        self._rendering = {name: value for name, value in vars(pool).items() if name.startswith("_render")}
        self.num_envs, self.max_episode_length = num_envs or pool.num_envs, pool.config["max_episode_steps"]
        self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        self.observation_space = batch_space(pool.observation_space, self.num_envs)
        self.action_space = batch_space(pool.action_space, self.num_envs)
        self.episode_length_buf, self.terms = np.zeros(self.num_envs, np.int64), Terms()

    @property
    def config(self) -> dict[str, Any]:
        return {key: value for key, value in self._spec.config._asdict().items() if key not in _OURS}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options:
            ended = np.flatnonzero(options["reset_mask"])
            self.episode_length_buf[ended] = 0
            observation, info = self.env.reset(ended.astype(np.int32))
            return _spread(observation, info["env_id"], self.num_envs), {}
        # With one `seed`, env i gets seed + i, so neighbouring runs would share all but one stream.
        seeds = np.random.default_rng(seed).integers(2**31, size=self.num_envs).tolist()
        config = self._spec.gen_config(**self.config, num_envs=self.num_envs, env_seed=seeds)
        # Robots take 80 MB each, so the old ones go first.
        self.close_extras()
        self.env = self._kind(type(self._spec)(config))
        vars(self.env).update(self._rendering)
        self.episode_length_buf[:] = 0
        return self.env.reset()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(actions)
        self.episode_length_buf += 1
        if names := [key for key, value in info.items() if key.startswith("reward_") and value.ndim == 1]:
            self.terms.add(names, np.array([info[name] for name in names]).sum(1), self.num_envs)
        return observation, reward, terminated, truncated | (self.episode_length_buf >= self.max_episode_length), info

    def render(self) -> Any:
        return self.env.render()[0]

    def close_extras(self, **_: Any) -> None:
        pool, self.env = self.env, None
        if pool is not None:
            pool.close()


def _spread(rows: Any, places: np.ndarray, count: int) -> Any:
    if isinstance(rows, dict):
        return {key: _spread(value, places, count) for key, value in rows.items()}
    whole = np.zeros((count, *rows.shape[1:]), rows.dtype)
    whole[places] = rows
    return whole
