"""A ResNet (He et al., 2016) that ends in spatial softmax keypoints (Finn et al., 2016), for a robot's cameras."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.errors import ConfigError
from rl_lightning.networks.backbones import Backbone, FrozenBatchNorm, offered_backbone
from rl_lightning.networks.pretrained import Source

RESNET18 = (64, 128, 256, 512)
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _group_norm(width: int) -> nn.Module:
    return nn.GroupNorm(math.gcd(width, max(1, width // 16)), width)


class _Block(nn.Module):
    """The attributes have the names that torchvision's and timm's weights go by."""

    def __init__(self, inputs: int, width: int, stride: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), norm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), norm(width)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, width, 1, stride, bias=False), norm(width)])

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(inputs)).relu())) + self.downsample(inputs)).relu()


class ResNet(nn.Sequential):
    """[batch, depth, height, width] to a feature map. It is a quarter as wide, and half again for each further width.

    It normalises by groups, or by frozen batch statistics if it is to take pretrained weights.
    """

    def __init__(self, depth: int, channels: Sequence[int] = RESNET18, for_pretrained: bool = False) -> None:
        super().__init__()
        norm = FrozenBatchNorm if for_pretrained else _group_norm
        self.conv1, self.bn1 = nn.Conv2d(depth, channels[0], 7, 2, 3, bias=False), norm(channels[0])
        self.relu, self.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        for index, (inputs, width) in enumerate(zip([channels[0], *channels], channels, strict=False)):
            blocks = _Block(inputs, width, 2 if index else 1, norm), _Block(width, width, 1, norm)
            self.add_module(f"layer{index + 1}", nn.Sequential(*blocks))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")


class PretrainedResNet(Backbone, ResNet):
    """For ImageNet's ResNet-18 weights as timm and torchvision name them. One with fewer stages takes the first."""

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__(3, channels, for_pretrained=True)
        self.scale_by(_IMAGENET_MEAN, _IMAGENET_STD)

    def encode(self, scaled: Tensor) -> Tensor:
        return ResNet.forward(self, scaled)

    def load(self, source: Source) -> None:
        weights = source.weights()
        for name, own in self.state_dict().items():
            if name not in weights or weights[name].shape != own.shape:
                raise ConfigError(
                    f"The pretrained weights {source.name} have no {name} of {list(own.shape)}. Give a model of the "
                    f"transformers library with its config.json, or a ResNet-18 and channels that begin as "
                    f"{list(RESNET18)} does."
                )
        self.load_state_dict({name: weights[name] for name in self.state_dict()})


def crop(images: Tensor, size: Sequence[int], random: bool) -> Tensor:
    """Cut [batch, ..., height, width] to `size`: in the centre, or at one random place for each of the batch."""
    for axis, side in zip((-2, -1), size, strict=True):
        spare = images.shape[axis] - side
        if random and spare:
            shape = [1] * images.ndim
            starts = torch.randint(spare + 1, (len(images), *shape[1:]), device=images.device)
            shape[axis] = side
            images = images.take_along_dim(starts + torch.arange(side, device=images.device).view(shape), axis)
        else:
            images = images.narrow(axis, spare // 2, side)
    return images


def shifted(images: Tensor, pixels: int) -> Tensor:
    """Each of [batch, depth, height, width] moved at random by up to so many pixels, with its edges repeated."""
    return crop(F.pad(images, [pixels] * 4, "replicate"), images.shape[-2:], random=True) if pixels else images


class Camera(nn.Module):
    """One camera's images [batch, frames, depth, height, width] in [0, 1] to maps [batch, frames, *map_shape].

    Its backbone is the pretrained one, if one is on offer.

    Args:
        crop_fraction: The share of each side to keep: at random in training, and otherwise in the centre.
    """

    def __init__(self, shape: Sequence[int], channels: Sequence[int], crop_fraction: float) -> None:
        super().__init__()
        depth, *plane = shape
        self.crop_size = [max(1, round(side * crop_fraction)) for side in plane]
        mean, std = (_IMAGENET_MEAN, _IMAGENET_STD) if depth == 3 else ((0.45,), (0.225,))
        self.mean, self.std = (nn.Buffer(torch.tensor(each).view(-1, 1, 1)) for each in (mean, std))
        if (backbone := offered_backbone()) is None:
            self.backbone: nn.Module = ResNet(depth, channels)
            self.map_shape = channels[-1], *(math.ceil(side / 2 ** (len(channels) + 1)) for side in self.crop_size)
        else:
            self.backbone, self.map_shape = backbone, backbone.map_shape([depth, *self.crop_size])

    def forward(self, images: Tensor) -> Tensor:
        cropped = crop(images, self.crop_size, random=self.training).flatten(0, 1)
        # A pretrained one has its own scale.
        scaled = cropped if isinstance(self.backbone, Backbone) else (cropped - self.mean) / self.std
        return self.backbone(scaled).unflatten(0, images.shape[:2])


class KeypointEncoder(Camera):
    """A camera that ends in [batch, frames, 2 × keypoints]."""

    def __init__(self, shape: Sequence[int], channels: Sequence[int], keypoints: int, crop_fraction: float) -> None:
        super().__init__(shape, channels, crop_fraction)
        width, *sides = self.map_shape
        self.heatmaps = nn.Conv2d(width, keypoints, 1)
        if min(sides) < 2:
            raise ConfigError(
                f"The camera's network leaves too little of a {shape[1]}×{shape[2]} image to find keypoints in. "
                "Give a larger image_size, or a ResNet fewer channels."
            )
        self.places = nn.Buffer(torch.cartesian_prod(*(torch.linspace(-1, 1, n) for n in sides)), persistent=False)
        self.size = 2 * keypoints
        self.head = nn.Sequential(nn.Linear(self.size, self.size), nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        attention = self.heatmaps(super().forward(images).flatten(0, 1)).flatten(2).softmax(-1)
        return self.head((attention @ self.places).flatten(1)).unflatten(0, images.shape[:2])
