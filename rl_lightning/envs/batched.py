"""One object that holds a whole batch of envs."""

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.vector import VectorEnv

from rl_lightning.envs.base import Envs
from rl_lightning.envs.identity import describe_env
from rl_lightning.envs.isolation import Isolation
from rl_lightning.envs.layers import found, layers, owner
from rl_lightning.envs.terms import Terms


class BatchedEnvs(Envs):
    """It is seeded once, and seeds its later episodes itself."""

    takes_one_seed = True

    def __init__(self, env: Any, isolation: Isolation) -> None:
        self.env, self.identity, self._isolation = env, describe_env(env), isolation
        self.num_envs, self._bare = found(env, "num_envs") or env.num_envs, layers(env)[-1]
        self._holds_single_envs = isinstance(env, VectorEnv) and hasattr(self._bare, "call")
        self.terms = own if isinstance(own := found(env, "terms"), Terms) else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[bool, list[Any]]:
        if self._holds_single_envs:
            # Gymnasium does not say which it was.
            return True, list(self._isolation.call(0, self._bare.call, (name, *args), kwargs))
        value = getattr(owner(self.env, name), name)
        return callable(value), [self._isolation.call(0, value, args, kwargs) if callable(value) else value]

    def apply(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        return [function(self.env, *own) for own in arguments.values()]

    def close(self) -> None:
        self.env.close()
