"""Image encoders: [batch, channels, height, width] in [0, 1] to [batch, features]."""

from collections.abc import Sequence

from torch import Tensor, nn

# The kernels and strides of Mnih et al. (2015), which leave nothing of an image under 36 pixels.
_ATARI_LAYERS = ((8, 4), (4, 2), (3, 1))
_SMALLEST_ATARI_SIDE = 36
_CELL_FEATURES = 32


class ConvEncoder(nn.Sequential):
    """Unpadded ReLU convolutions, one per width in `channels`, then a projection. Small grids get 3×3 kernels."""

    def __init__(
        self, observation_shape: Sequence[int], channels: Sequence[int] = (32, 64, 64), features: int = 512
    ) -> None:
        depth, *plane = observation_shape
        presets = _ATARI_LAYERS if min(plane) >= _SMALLEST_ATARI_SIDE else ()
        layers: list[nn.Module] = []
        for index, width in enumerate(channels):
            small = (min(3, *plane), 2 if min(plane) > 16 and not presets else 1)
            kernel, stride = presets[index] if index < len(presets) else small
            layers += [nn.Conv2d(depth, width, kernel, stride), nn.ReLU()]
            depth, plane = width, [(side - kernel) // stride + 1 for side in plane]
        super().__init__(*layers, nn.Flatten(), nn.Linear(depth * plane[0] * plane[1], features), nn.ReLU())
        self.size = features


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
