"""Resizing, done in one way for envs, demonstrations and a deployed policy."""

from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from rl_lightning import checks
from rl_lightning.envs import trees
from rl_lightning.envs.observations import Entry, entry_of, has_channels_last
from rl_lightning.errors import ConfigError

Size = tuple[int, int]


def check_size(size: Any) -> Size | None:
    """One number is a square."""
    if size is None:
        return None
    sides = size if isinstance(size, list | tuple) else [size]
    if len(sides) not in (1, 2):
        raise ConfigError(f"image_size must be [height, width], not {size!r}.")
    return checks.count("image_size", sides[0], 3, 8192), checks.count("image_size", sides[-1], 3, 8192)


def _plane_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    return (-3, -2) if len(shape) > 2 and has_channels_last(shape) else (-2, -1)


def resized_shape(shape: tuple[int, ...], size: Size | None) -> tuple[int, ...]:
    lengths = list(shape)
    for axis, length in zip(_plane_axes(shape), size or (), strict=False):
        lengths[axis] = length
    return tuple(lengths)


def resize(frame: np.ndarray, size: Size | None) -> np.ndarray:
    """One frame, with its channels first, last or absent, at (height, width).

    Shrinking averages bytes. Of other values it takes the nearest: the mean of two depths may lie on no surface.
    """
    if size is None or frame.shape == resized_shape(frame.shape, size):
        return frame
    axes = _plane_axes(frame.shape)
    if frame.dtype != np.uint8:
        for axis, length in zip(axes, size, strict=True):
            frame = frame.take((2 * np.arange(length) + 1) * frame.shape[axis] // (2 * length), axis)
        return frame
    if frame.shape[2:] == (3,) and axes == (-3, -2):
        return np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR))
    planes = np.moveaxis(frame, axes, (-2, -1))
    images = (Image.fromarray(plane) for plane in planes.reshape(-1, *planes.shape[-2:]))
    resized = np.stack([np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)) for image in images])
    return np.moveaxis(resized.reshape(*planes.shape[:-2], *size), (-2, -1), axes)


def with_resized(observation: Any, entries: list[Entry], size: Size) -> Any:
    """A copy of an observation, with the cameras among `entries` resized. What is no frame is left for the codec."""

    def replaced(value: Any, path: trees.Path, is_depth: bool) -> Any:
        if not path:
            frame = np.asarray(value)
            return resize(frame, size) if (is_depth or frame.dtype == np.uint8) and frame.ndim > 1 else value
        key, rest = path[0], path[1:]
        if isinstance(value, tuple | list):
            return tuple(replaced(item, rest, is_depth) if index == key else item for index, item in enumerate(value))
        has_key = isinstance(value, dict) and key in value
        return {**value, key: replaced(value[key], rest, is_depth)} if has_key else value

    for entry in entries:
        if entry.is_resized:
            observation = replaced(observation, entry.path, entry.kind == "depth")
    return observation


class ResizeImages(gym.ObservationWrapper):
    """Gymnasium's ResizeObservation needs OpenCV, and does not reach into a Dict."""

    def __init__(self, env: gym.Env, size: Size) -> None:
        super().__init__(env)
        leaves = dict(trees.leaves(env.observation_space))
        boxes = [entry_of(path, leaf) for path, leaf in leaves.items() if isinstance(leaf, gym.spaces.Box)]
        self._entries, self._size = [entry for entry in boxes if entry.kind == "pixels"], size
        for entry in self._entries:
            leaves[entry.path] = gym.spaces.Box(0, 255, resized_shape(entry.shape, size), np.uint8)
        self.observation_space = trees.with_leaves(env.observation_space, iter(leaves.values()))

    def observation(self, observation: Any) -> Any:
        return with_resized(observation, self._entries, self._size)
