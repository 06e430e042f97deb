"""The wrappers that Gymnasium lacks."""

import copy
import signal
import threading
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym

from rl_lightning.errors import ConfigError, EnvError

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


def set_timeout(env: Any, seconds: float) -> None:
    """Interrupt a `reset` or `step` that takes longer. Unlike a worker's limit, it cannot end a hang in C code."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        raise ConfigError("Here, env_timeout needs workers. Set num_env_workers, or leave env_timeout out.")

    def ring(*_: Any) -> None:
        raise EnvError(f"it gave no answer for {seconds:g} s. If it is only slow, raise --data.env_timeout")

    def timed(method: Any, *args: Any, **kwargs: Any) -> Any:
        handler = signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            return method(env, *args, **kwargs)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)

    env.reset, env.step = partial(timed, type(env).reset), partial(timed, type(env).step)
