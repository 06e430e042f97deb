"""Where envs keep their action masks. `ActionCodec.flatten_mask` reads the values."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym

from rl_lightning.envs.answers import read_reset, read_step
from rl_lightning.envs.layers import has, layers

MASKS_COME_AND_GO = "an action mask came with some observations but not others. Give one after every reset and step"
# Stable-Baselines3's name, and SMAC's.
MASK_METHODS = ("action_masks", "get_avail_actions")
MASK_KEYS = ("action_mask", "action_masks", "avail_actions")


def given_mask(observation: Any, info: Mapping[str, Any] | None) -> Any:
    """The action mask in an observation or its info, or None."""
    if isinstance(observation, dict) and "action_mask" in observation:
        return observation["action_mask"]
    if info:
        for key in MASK_KEYS:
            if key in info:
                return info[key]
    return None


def mask_method(env: Any) -> Callable[..., Any] | None:
    """What asks the outermost layer that has masks for them. They may be an attribute too."""
    for layer in layers(env):
        for name in MASK_METHODS:
            if has(layer, name) or hasattr(layer, name):
                is_method = not isinstance(getattr(type(layer), name, None), property) and callable(
                    getattr(layer, name)
                )
                return getattr(layer, name) if is_method else partial(getattr, layer, name)
    return None


def final_mask(method: Callable[[], Any]) -> Any:
    """A target bootstraps from a truncated episode's last observation, but an env need not answer by then."""
    try:
        return method()
    except Exception:
        return None


def keep_wrapped_masks(env: gym.Env) -> None:
    """Have `info` carry a mask that a wrapper, such as `FlattenObservation`, takes out of the observation."""
    spaces = [(layer, getattr(layer, "observation_space", None)) for layer in layers(env)]
    inner = next(
        (each for each, space in spaces if isinstance(space, gym.spaces.Dict) and "action_mask" in space.spaces), env
    )
    if inner is not env and "reset" not in vars(inner) and inner.action_space == env.action_space:
        vars(inner)["reset"] = partial(_noting_mask, inner.reset, read_reset)
        vars(inner)["step"] = partial(_noting_mask, inner.step, read_step)


def _noting_mask(method: Callable[..., Any], read: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
    observation, *rest, info = read(method(*args, **kwargs))
    return observation, *rest, {"action_mask": given_mask(observation, {}), **info}
