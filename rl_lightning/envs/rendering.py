"""Frames of an env, with or without a display."""

import inspect
import os
import sys
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from rl_lightning.envs.making import OPENSPIEL, EnvRecipe, locate, start_envs
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError, RLLightningError, first_line

_DEFAULT_RATE = 30
_SINGLE = "video films the id's single env, so leave out native_vector or video."


def render_without_display() -> None:
    """Choose back ends that need none, where there is none. MuJoCo reads its choice when it is imported."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


class Camera:
    """One env of a recipe, made so that it renders.

    Args:
        recipe: Where it makes an id's vector env, that id's single env is filmed.
        spaces: What the policy is to find in it.

    Attributes:
        rate: Decisions per second of the env's own time.
    """

    def __init__(self, recipe: EnvRecipe, spaces: Spaces | None = None) -> None:
        if isinstance(recipe.env, str) and recipe.env.startswith(OPENSPIEL):
            raise ConfigError("OpenSpiel draws no pictures of its games. Leave video off, or use one of PettingZoo's.")
        kwargs = {**recipe.kwargs, "render_mode": "rgb_array"} if _takes_render_mode(recipe.env) else recipe.kwargs
        try:
            self.envs = start_envs(replace(recipe, kwargs=kwargs, native_vector=False), 1, recipe.drop)
        except ConfigError as error:
            if not recipe.native_vector:
                raise
            raise ConfigError(f"{error} {_SINGLE}") from None
        if spaces and recipe.native_vector and (difference := spaces.difference(self.envs.spaces)):
            self.close()
            raise ConfigError(f"The vector env and the single one differ in their {difference}. {_SINGLE}")
        seconds, metadata = self._read("dt"), self._read("unwrapped")
        rate = getattr(metadata, "metadata", {}).get("render_fps") or _DEFAULT_RATE
        rate = 1 / float(seconds) if isinstance(seconds, Real) and 1e-3 < float(seconds) <= 1 else rate
        self.rate = float(rate) / recipe.action_repeat

    def _read(self, name: str) -> Any:
        try:
            return self.envs.call(name)[1][0]
        except (AttributeError, RLLightningError):
            return None

    def frame(self) -> np.ndarray:
        """[height, width, 3] bytes."""
        try:
            frame = self.envs.call("render")[1][0]
        except Exception as error:
            reason = first_line(error) or "it has no render()"
            raise ConfigError(f"The env cannot render ({reason}). Mend that, or leave video off.") from error
        frame = frame.numpy(force=True) if hasattr(frame, "detach") else frame
        is_batch = np.ndim(frame[0]) == 3 if isinstance(frame, list | tuple) else np.ndim(frame) == 4
        frame = np.asarray(frame[0] if is_batch else frame)
        if frame.ndim not in (2, 3) or frame.dtype.kind not in "biuf":
            raise ConfigError(
                "The env's render() gives no image. For video, it must take render_mode='rgb_array' and return an "
                "array shaped [height, width, 3]."
            )
        if frame.dtype.kind in "bf" and frame.max() <= 1:
            frame = frame * 255
        frame = np.atleast_3d(frame)[..., :3].astype(np.uint8)
        return np.ascontiguousarray(frame if frame.shape[-1] == 3 else frame[..., :1].repeat(3, -1))

    def close(self) -> None:
        self.envs.close()


def _takes_render_mode(env: Any) -> bool:
    target = locate(env) if isinstance(env, str) else env
    if isinstance(target, str):
        return True
    parameters = inspect.signature(target).parameters
    return "render_mode" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
