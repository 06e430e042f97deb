"""Knows robot simulators by what they offer. None of them is imported, nor torch until one is found."""

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from rl_lightning.envs.layers import declared_autoreset, found
from rl_lightning.envs.simulators.envpool import SeededPool, is_pool
from rl_lightning.errors import ConfigError


def adapt_simulator(env: Any, num_envs: int | None) -> Any:
    """An EnvPool as a vector env that can be seeded, Playground as a tensor env, and any other env as it is."""
    if is_pool(env):
        return SeededPool(env)
    if _offers(env, "reset_fn", "step_fn", "num_actions"):
        # Playground's wrapper for rsl_rl.
        env, num_envs = env.env, env.num_envs
    if _offers(env, "action_size", "observation_size", "reset", "step") and not hasattr(env, "action_space"):
        from rl_lightning.envs.simulators.playground import Playground

        return Playground(env, num_envs or 1)
    if _offers(env, "get_observations", "num_actions", "episode_length_buf") and not is_tensor_env(env):
        raise ConfigError(
            f"{type(env).__name__} is made for rsl_rl, whose step hides how an episode ended and what it ended on. "
            "Return the env that it wraps."
        )
    return env


def is_tensor_env(env: Any) -> bool:
    """A batch of envs that live on a torch device."""
    single = found(env, "single_observation_space")
    if single is None or found(env, "num_envs") is None or found(getattr(env, "unwrapped", env), "device") is None:
        return False
    if isinstance(env, VectorEnv):
        return declared_autoreset(env) in (AutoresetMode.SAME_STEP, AutoresetMode.DISABLED)
    # A wrapper such as ManiSkill's CPUGymWrapper makes a batch of one into a single env.
    return found(env, "observation_space") != single


def answers_in_tensors(env: Any) -> bool:
    """A vector env may compute on a device, and still return arrays."""
    if not isinstance(env, VectorEnv):
        return True
    value: Any = env.reset(seed=0)
    while isinstance(value, Mapping | tuple):
        value = next(iter(value.values() if isinstance(value, Mapping) else value))
    return hasattr(value, "detach")


def is_batched(env: Any) -> bool:
    return isinstance(env, VectorEnv) or is_tensor_env(env)


def _offers(env: Any, *names: str) -> bool:
    # Not `hasattr`, which would evaluate Playground's sizes by tracing a reset.
    return all(name in dir(env) for name in names)
