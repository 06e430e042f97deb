"""The wrappers that Gymnasium lacks."""

import copy
import signal
import threading
from functools import partial
from typing import Any, SupportsFloat, cast

import gymnasium as gym

from rl_lightning.envs.answers import one_number, read_step
from rl_lightning.envs.layers import layers
from rl_lightning.errors import ConfigError, EnvError

# The infos of all the steps that one repeated action took, so that sums over `info` miss none.
REPEATED_INFOS = "repeated_infos"
# In a step's info: the action is not to be repeated any further.
ENDS_REPEAT = "ends_repeat"


class ActionRepeat(gym.Wrapper):
    """Apply each action several times, or until the episode ends, and add up the rewards."""

    def __init__(self, env: gym.Env, times: int) -> None:
        super().__init__(env)
        self.times = times

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total = 0.0
        infos = []
        for _ in range(self.times):
            # Some envs scale their action in place.
            observation, reward, terminated, truncated, info = read_step(self.env.step(copy.deepcopy(action)))
            total += float(one_number("reward", reward))
            infos.append(dict(info))
            if one_number("terminated", terminated) or one_number("truncated", truncated) or ENDS_REPEAT in info:
                break
        return observation, total, terminated, truncated, {**info, REPEATED_INFOS: infos}


class FireStart(gym.Wrapper):
    """In an Atari game that has FIRE, take actions 1 and 2 at the start of every life, as Stable-Baselines3 does.

    Attributes:
        fires: False for the runs and policies that began without it.
    """

    fires = True

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._game = cast(Any, env.unwrapped)
        is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
        meanings = self._game.get_action_meanings() if is_discrete else []
        self._opening, self._lives = (1, 2) if meanings[1:2] == ["FIRE"] and len(meanings) > 2 else (), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        observation, _, terminated, truncated, latest = self._serve(observation, 0.0, False, False, info)
        return self.env.reset(seed=seed, options=options) if terminated or truncated else (observation, info | latest)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        answer = self.env.step(action)
        before, self._lives = self._lives, self._game.ale.lives()
        return self._serve(*answer) if self._lives < before else answer

    def _serve(self, observation: Any, total: Any, terminated: bool, truncated: bool, info: Any) -> Any:
        for action in self._opening if self.fires else ():
            if not (terminated or truncated):
                observation, reward, terminated, truncated, info = self.env.step(action)
                total += reward
        self._lives = self._game.ale.lives()
        return observation, total, terminated, truncated, info


def set_fire_start(env: Any, fires: bool) -> bool:
    """Returns whether the env has a `FireStart`."""
    found = [layer for layer in layers(env) if isinstance(layer, FireStart)]
    for layer in found:
        layer.fires = fires
    return bool(found)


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
