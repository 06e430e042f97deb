"""DreamerV3's way into observations and back out of its features."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.distributions import full_precision
from rl_lightning.networks.encoders import EntryInput, Tensors
from rl_lightning.networks.rssm import BLOCKS, Activation, BlockLinear, fan_in, normed_mlp
from rl_lightning.objectives.two_hot import symexp, symlog

_DEPTHS = (2, 3, 4, 4)
_SMALLEST_SIDE = 4


class _Convolution(nn.Conv2d):
    """Keeps the size. It is activated over its channels, unless it is a last layer."""

    def __init__(self, inputs: int, outputs: int, is_last: bool = False) -> None:
        super().__init__(inputs, outputs, 5, padding=2)
        fan_in(self.weight, 25 * inputs)
        nn.init.zeros_(self.bias)  # type: ignore[arg-type]
        self.activation = nn.Identity() if is_last else Activation(outputs)

    def activate(self, values: Tensor) -> Tensor:
        return self.activation(values.movedim(1, -1)).movedim(-1, 1)


class BlockProjection(nn.Module):
    """Features [..., memory + latents] to an image decoder's first plane [..., outputs].

    It is the sum of a block-diagonal layer on the recurrent memory and an MLP on the latents.
    """

    def __init__(self, memory: int, latents: int, width: int, outputs: int) -> None:
        super().__init__()
        self.in_features, self.out_features, self._sizes = memory + latents, outputs, [memory, latents]
        self.from_memory = BlockLinear(memory, BLOCKS * math.ceil(outputs / BLOCKS))
        self.from_latents = normed_mlp(latents, [2 * width], outputs)

    def forward(self, features: Tensor) -> Tensor:
        memory, latents = features.split(self._sizes, -1)
        # The blocks take turns along the channels, so each reaches the whole image.
        blocks = self.from_memory(memory.reshape(-1, memory.shape[-1])).mT.reshape(*features.shape[:-1], -1)
        return blocks[..., : self.out_features] + self.from_latents(latents)


class _Picture(nn.Module):
    """One image entry's encoder and decoder. Each of up to four stages halves the image."""

    def __init__(self, shape: Sequence[int], channels: int, memory: int, latents: int, width: int) -> None:
        super().__init__()
        self.shapes = [tuple(shape)]
        for multiple in _DEPTHS:
            if len(self.shapes) == 1 or min(self.shapes[-1][1:]) > _SMALLEST_SIDE:
                self.shapes.append((multiple * channels, *(math.ceil(side / 2) for side in self.shapes[-1][1:])))
        depths = [each[0] for each in self.shapes]
        self.down = nn.ModuleList(_Convolution(*pair) for pair in pairwise(depths))
        self.up = nn.ModuleList(_Convolution(depths[i], depths[i - 1], i == 1) for i in range(len(depths) - 1, 0, -1))
        self.size = math.prod(self.shapes[-1])
        self.start, self.activation = BlockProjection(memory, latents, width, self.size), Activation(depths[-1])

    def encode(self, images: Tensor) -> Tensor:
        values = images.flatten(0, -4)
        for layer in self.down:
            values = layer.activate(F.max_pool2d(layer(values), 2, ceil_mode=True))  # type: ignore[operator]
        return values.flatten(1).unflatten(0, images.shape[:-3])

    def decode(self, features: Tensor) -> Tensor:
        depth, *plane = self.shapes[-1]
        values = self.activation(self.start(features).view(-1, *plane, depth)).movedim(-1, 1)
        for layer, shape in zip(self.up, self.shapes[-2::-1], strict=True):
            values = layer.activate(layer(F.interpolate(values, shape[1:])))  # type: ignore[operator]
        return values.unflatten(0, features.shape[:-1])


class Autoencoder(nn.Module):
    """Observation columns [..., *entry shape] to an embedding [..., size], and features back to each entry.

    Pixels are reconstructed in [0, 1], other numbers in symlog space, and choices and flags by cross-entropy.
    """

    def __init__(self, spaces: Spaces, memory: int, latents: int, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        readers = [EntryInput(entry, spaces.frame_stack, not entry.is_picture) for entry in spaces.observation.entries]
        self.readers = nn.ModuleList(readers)
        self._images, self._vectors = ([each for each in readers if each.is_image is kind] for kind in (True, False))
        self._pictures = [_Picture(reader.shape, channels, memory, latents, widths[0]) for reader in self._images]
        self.pictures = nn.ModuleList(self._pictures)
        self._sizes = [reader.shape[0] for reader in self._vectors]
        self.size = sum(picture.size for picture in self._pictures)
        if self._vectors:
            self.encoder = normed_mlp(sum(self._sizes), widths)
            self.decoder = normed_mlp(memory + latents, widths, sum(self._sizes))
            self.size += widths[-1]

    def read(self, observation: Tensors) -> Tensors:
        """Each entry as floats: images as [..., channels, height, width], and the rest as [..., size]."""
        return {reader.entry.name: reader(observation[reader.entry.name]) for reader in self._images + self._vectors}

    def forward(self, observation: Tensors) -> Tensor:
        values, parts = self.read(observation), []
        for reader, picture in zip(self._images, self._pictures, strict=True):
            image = values[reader.entry.name]
            parts.append(picture.encode(image - 0.5 if reader.entry.kind == "pixels" else symlog(image)))
        if self._vectors:
            parts.append(self.encoder(symlog(torch.cat([values[each.entry.name] for each in self._vectors], -1))))
        return torch.cat(parts, -1)

    def _decode(self, features: Tensor) -> list[tuple[EntryInput, Tensor]]:
        outputs = [picture.decode(features) for picture in self._pictures]
        outputs += self.decoder(features).split(self._sizes, -1) if self._vectors else ()
        return list(zip(self._images + self._vectors, map(full_precision, outputs), strict=True))

    def loss(self, features: Tensor, observation: Tensors) -> Tensor:
        """The reconstruction error [...], summed over every dimension of every entry."""
        targets, total = self.read(observation), torch.zeros_like(features[..., 0])
        for reader, output in self._decode(features):
            entry, target = reader.entry, targets[reader.entry.name]
            if entry.sizes:
                errors = -target * _log_probabilities(output, entry.sizes)
            elif entry.dtype == bool:
                errors = F.binary_cross_entropy_with_logits(output, target, reduction="none")
            else:
                errors = (output.sigmoid() - target if entry.kind == "pixels" else output - symlog(target)).square()
            total = total + errors.flatten(total.ndim).sum(-1)
        return total

    def reconstruct(self, features: Tensor) -> Tensors:
        """What the features show of each entry, in the form that `read` gives."""

        def value(reader: EntryInput, output: Tensor) -> Tensor:
            if reader.entry.sizes:
                return _log_probabilities(output, reader.entry.sizes).exp()
            return output.sigmoid() if reader.entry.dtype == bool or reader.entry.kind == "pixels" else symexp(output)

        return {reader.entry.name: value(reader, output) for reader, output in self._decode(features)}


def _log_probabilities(logits: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Of categorical variables that lie side by side, once for each stacked frame."""
    parts = logits.split(list(sizes) * (logits.shape[-1] // sum(sizes)), -1)
    return torch.cat([part.log_softmax(-1) for part in parts], -1)
