"""Image encoders: [batch, channels, height, width] in [0, 1] to [batch, features]."""

import math
from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor, nn

from rl_lightning.networks.convolutions import PixelConv, WinogradConv
from rl_lightning.networks.layers import is_eager_on_cpu

# The kernels and strides of Mnih et al. (2015), which leave nothing of an image under 36 pixels.
_ATARI_LAYERS = ((8, 4), (4, 2), (3, 1))
_SMALLEST_ATARI_SIDE = 36
_CELL_FEATURES = 32
# So many pixels for each thread, and their maps, stay in the cache: 32 stacks of Atari frames.
_PIECE = 32 * 4 * 84 * 84


class ConvEncoder(nn.Sequential):
    """Unpadded ReLU convolutions, one per width in `channels`, then a projection. Small grids get 3×3 kernels.

    It also takes pixels as bytes.
    """

    def __init__(
        self, observation_shape: Sequence[int], channels: Sequence[int] = (32, 64, 64), features: int = 512
    ) -> None:
        depth, *plane = observation_shape
        presets = _ATARI_LAYERS if min(plane) >= _SMALLEST_ATARI_SIDE else ()
        layers: list[nn.Module] = []
        for index, width in enumerate(channels):
            small = (min(3, *plane), 2 if min(plane) > 16 and not presets else 1)
            kernel, stride = presets[index] if index < len(presets) else small
            if index and (kernel, stride) == (3, 1):
                layers.append(WinogradConv(depth, width))
            else:
                layers.append((nn.Conv2d if index else PixelConv)(depth, width, kernel, stride))
            layers.append(nn.ReLU())
            depth, plane = width, [(side - kernel) // stride + 1 for side in plane]
        super().__init__(*layers, nn.Flatten(), nn.Linear(depth * plane[0] * plane[1], features), nn.ReLU())
        self.size = features

    @property
    def takes_bytes(self) -> bool:
        """Whether pixels are now best given as they are, from 0 to 255."""
        first = next(iter(self))
        return isinstance(first, PixelConv) and is_eager_on_cpu(first.weight)

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype != torch.uint8 or (pieces := math.ceil(images.numel() / _PIECE / torch.get_num_threads())) < 2:
            return super().forward(images)
        # The first maps are the large ones.
        early = list(takewhile(lambda layer: type(layer) in (PixelConv, nn.Conv2d, nn.ReLU), self))
        maps = torch.cat([_through(early, piece) for piece in images.chunk(pieces)])
        return _through(list(self)[len(early) :], maps)


def _through(layers: list[nn.Module], values: Tensor) -> Tensor:
    for layer in layers:
        values = layer(values)
    return values


class MapEncoder(nn.Module):
    """What follows a pretrained model, whose maps are too wide to flatten, and of any scale."""

    def __init__(self, map_shape: Sequence[int], features: int = 512) -> None:
        super().__init__()
        depth, *plane = map_shape
        self.cells = nn.Sequential(nn.LayerNorm(depth), nn.Linear(depth, _CELL_FEATURES), nn.Flatten())
        self.whole = nn.Sequential(nn.Linear(_CELL_FEATURES * plane[0] * plane[1], features), nn.LayerNorm(features))
        self.size = features

    def forward(self, maps: Tensor) -> Tensor:
        return self.whole(self.cells(maps.movedim(1, -1))).relu()


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


class ImpalaEncoder(nn.Sequential):
    """The residual network of IMPALA (Espeholt et al., 2018): each width halves the image."""

    def __init__(
        self, observation_shape: Sequence[int], channels: Sequence[int] = (16, 32, 32), features: int = 256
    ) -> None:
        depth, *plane = observation_shape
        layers: list[nn.Module] = []
        for width in channels:
            layers += [nn.Conv2d(depth, width, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
            layers += [_Residual(width), _Residual(width)]
            depth, plane = width, [(side + 1) // 2 for side in plane]
        projection = nn.Linear(depth * plane[0] * plane[1], features)
        super().__init__(*layers, nn.Flatten(), nn.ReLU(), projection, nn.ReLU())
        self.size = features
