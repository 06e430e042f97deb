"""Unpadded convolutions that a CPU computes faster than `nn.Conv2d`, with the same weights and results."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from rl_lightning.networks.layers import is_eager_on_cpu

# Pixels in an int32.
_WORD = 4
# With infinity, a tile has up to six. More would multiply the rounding errors.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
# Beyond these, transforming costs more than it saves.
_FEWEST_IMAGES, _FEWEST_CHANNELS, _SIDES = 32, 32, range(4, 15)


class PixelConv(nn.Conv2d):
    """Also takes bytes, for which 255 is 1. They wait for the backward pass as they are, in a quarter of the room."""

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype != torch.uint8:
            return super().forward(images)
        weight, (down, across) = self.weight / 255, self.stride
        is_whole = not any(each % _WORD for each in (images.shape[3], images.storage_offset(), weight.shape[3], across))
        if is_whole and images.is_contiguous():
            # Channels go side by side five times as fast word by word. A word's pixels then count as channels too.
            words = images.view(torch.int32).movedim(1, -1).contiguous().flatten(2)
            images = words.view(torch.uint8).unflatten(2, (-1, _WORD * self.in_channels)).movedim(-1, 1)
            weight, across = weight.unflatten(3, (-1, _WORD)).movedim(4, 2).flatten(1, 2), across // _WORD
        images, weight = (each.contiguous(memory_format=torch.channels_last) for each in (images, weight))
        return _ConvolveBytes.apply(images, weight, self.bias, (down, across))


class _ConvolveBytes(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, int]) -> Tensor:
        context.save_for_backward(images)
        context.shape, context.stride = weight.shape, stride
        return F.conv2d(images.to(weight.dtype), weight, bias, stride)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images,) = context.saved_tensors
        weight = conv2d_weight(images.to(gradient.dtype), context.shape, gradient, context.stride)
        return None, weight, gradient.sum((0, 2, 3)) if context.needs_input_grad[2] else None, None


class WinogradConv(nn.Conv2d):
    """3×3 at stride 1, with about a third of the multiplications (Lavin and Gray, 2016, arXiv:1509.09308).

    Maps and kernels are evaluated as polynomials at a few points, where convolving is one matrix product for each.
    Autograd's gradients save as much. They are where the time is gained, so without them it is a plain layer.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3)

    def forward(self, maps: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and is_eager_on_cpu(self.weight) and self._pays(maps)):
            return super().forward(maps)
        for_maps, for_kernels, for_results = zip(*map(_transforms, maps.shape[2:]), strict=True)
        seen = _along_both(for_maps, maps.permute(2, 3, 0, 1))
        results = _along_both(for_results, seen @ _along_both(for_kernels, self.weight.permute(2, 3, 1, 0)))
        return (results if self.bias is None else results + self.bias).permute(2, 3, 0, 1).contiguous()

    def _pays(self, maps: Tensor) -> bool:
        is_large = len(maps) >= _FEWEST_IMAGES and min(self.in_channels, self.out_channels) >= _FEWEST_CHANNELS
        return maps.ndim == 4 and is_large and all(side in _SIDES for side in maps.shape[2:])


@cache
def _transforms(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one axis, tile by tile: a map's [points, side], a kernel's [points, 3], a result's [side - 2, points]."""
    for_map, for_kernel, for_result = [], [], []
    for tile in np.array_split(np.arange(side - 2), math.ceil((side - 2) / (len(_POINTS) - 1))):
        points = len(tile) + 2
        for_map.append(np.linalg.inv(_powers(points, points)).T @ np.eye(points, side, tile[0]))
        for_kernel.append(_powers(points, 3))
        for_result.append(_powers(points, len(tile)) @ np.eye(len(tile), side - 2, tile[0]))
    return np.vstack(for_map), np.vstack(for_kernel), np.vstack(for_result).T


def _powers(points: int, terms: int) -> np.ndarray:
    """[points, terms], which evaluates a polynomial. Its value at infinity is its last coefficient."""
    return np.vstack([np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1]])


def _along_both(matrices: tuple[np.ndarray, ...], planes: Tensor) -> Tensor:
    """Multiplies the first two axes of [rows, columns, a, b] by a matrix each."""
    vertical, horizontal = map(planes.new_tensor, matrices)
    rows = (vertical @ planes.flatten(1)).unflatten(1, (planes.shape[1], -1))
    return torch.bmm(horizontal.expand(len(rows), -1, -1), rows).unflatten(2, planes.shape[2:])
