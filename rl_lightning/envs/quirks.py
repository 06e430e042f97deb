"""Well-known envs whose episodes depend on the one before, whose time-outs terminate, or whose spaces mislead."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rl_lightning.envs import trees
from rl_lightning.envs.layers import layers

_LARGEST_MINIGRID, _LARGEST_CODE = 32, 10


class Mended(gym.Wrapper):
    """Each function is given the bare env.

    Args:
        forget: Clears what would carry over a reset, so that a seed alone decides how an episode goes.
        timed_out: Whether an episode that has ended was merely cut short.
    """

    def __init__(
        self,
        env: gym.Env,
        forget: Callable[[Any], None] = lambda env: None,
        timed_out: Callable[[Any], bool] = lambda env: False,
    ) -> None:
        super().__init__(env)
        self._forget, self._timed_out = forget, timed_out

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._forget(self.unwrapped)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated and self._timed_out(self.unwrapped):
            terminated, truncated = False, True
        return observation, reward, terminated, truncated, info


def _forget_sticky_action(env: Any) -> None:
    env.game.last_action = 0


def _forget_positions(env: Any) -> None:
    """New players are kept off the old ones' cells."""
    for player in env.players:
        player.position = None


def is_one_mission(space: Any) -> bool:
    """MiniGrid's space of sentences, where it has no blanks to fill. BabyAI's subclass makes up its own."""
    return type(space).__name__ == "MissionSpace" and getattr(space, "ordered_placeholders", ()) is None


def is_mission(space: Any) -> bool:
    """Its observations are texts, though it is no `Text`."""
    return any(cls.__name__ == "MissionSpace" for cls in type(space).__mro__)


def with_codes_declared(env: gym.Env) -> gym.Env:
    """MiniGrid declares its cells' small codes as pixels. Divided by 255, they would all look alike."""
    stack = layers(env)
    is_minigrid = any(cls.__name__ == "MiniGridEnv" for cls in type(stack[-1]).__mro__)
    if not is_minigrid or any(type(layer).__name__.startswith("RGBImg") for layer in stack):
        return env

    def declared(leaf: Any) -> gym.Space:
        is_grid = isinstance(leaf, gym.spaces.Box) and leaf.dtype == np.uint8 and len(leaf.shape) > 2
        is_coded = is_grid and max(leaf.shape) <= _LARGEST_MINIGRID
        return gym.spaces.Box(0, _LARGEST_CODE, leaf.shape, np.uint8) if is_coded else leaf

    mended, leaves = Mended(env), trees.leaves(env.observation_space)
    mended.observation_space = trees.with_leaves(env.observation_space, (declared(leaf) for _, leaf in leaves))
    return mended


def mend_joint_types() -> None:
    """Gymnasium-Robotics' helpers assert that a NumPy integer is among MuJoCo's enums. On MuJoCo 4 it is not."""
    if "gymnasium_robotics" not in sys.modules:
        return
    helpers: Any = import_module("gymnasium_robotics.utils.mujoco_utils")
    if helpers.mujoco is (mujoco := sys.modules["mujoco"]):
        joints = SimpleNamespace(**{name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()})
        helpers.mujoco = SimpleNamespace(**vars(mujoco) | {"mjtJoint": joints})


def moves_its_goal_when_asked(env: Any) -> bool:
    """The `compute_terminated` of the older mazes draws the next goal of a task that never terminates."""
    return (
        getattr(env.compute_terminated, "__module__", "") == "gymnasium_robotics.envs.maze.maze" and env.continuing_task
    )


def mend(env: gym.Env) -> gym.Env:
    match type(env.unwrapped).__module__.partition(".")[0]:
        case "minatar":
            return Mended(env, forget=_forget_sticky_action)
        case "lbforaging":
            return Mended(env, forget=_forget_positions, timed_out=lambda env: env.field.any())
        case "rware":
            return Mended(env, timed_out=lambda env: True)
    return env
