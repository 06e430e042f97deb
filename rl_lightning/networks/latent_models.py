"""The world models of TD-MPC and TD-MPC2. They predict rewards and values from a latent, and never an observation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.distributions import Gaussian, full_precision
from rl_lightning.networks.encoders import PretrainedInput, Tensors, image_input
from rl_lightning.networks.layers import EnsembleLinear, EnsembleNorm, Mish, orthogonal
from rl_lightning.networks.resnet import shifted
from rl_lightning.networks.vision import MapEncoder
from rl_lightning.objectives.two_hot import TwoHot

_KERNELS = (7, 5, 3, 3)
_SIMPLEX_SIZE = 8
_LOG_STD_RANGE = (-10.0, 2.0)


class SimNorm(nn.Module):
    """A softmax over each group of 8 features."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.unflatten(-1, (-1, _SIMPLEX_SIZE)).softmax(-1).flatten(-2)


def _normed(inputs: int, widths: Sequence[int]) -> list[nn.Module]:
    pairs = pairwise([inputs, *widths])
    return [layer for pair in pairs for layer in (nn.Linear(*pair), nn.LayerNorm(pair[1]), Mish())]


def _mlp(inputs: int, widths: Sequence[int], outputs: int, *after: nn.Module) -> nn.Sequential:
    return nn.Sequential(*_normed(inputs, widths), nn.Linear(widths[-1], outputs), *after)


class _Camera(nn.Sequential):
    """Stride-2 convolutions, as many of the four as the image has room for, after a random shift in training."""

    def __init__(self, shape: Sequence[int], width: int, shift: int) -> None:
        depth, *plane = shape
        layers: list[nn.Module] = []
        for kernel in _KERNELS:
            if min(plane) >= kernel:
                layers += [nn.Conv2d(depth, width, kernel, 2), nn.ReLU()]
                depth, plane = width, [(side - kernel) // 2 + 1 for side in plane]
        super().__init__(*layers, nn.Flatten())
        self.shift, self.size = shift, depth * plane[0] * plane[1]

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(shifted(images, self.shift * self.training) - 0.5)


class LatentEncoder(nn.Module):
    """Observation columns [..., *entry shape] to a latent [..., size]: the mean of each image's and the vectors'.

    Args:
        hidden: From the vectors' size to the layers that come before their projection, which are `width` wide.
        squash: Ends each projection, after its normalisation.
    """

    def __init__(
        self,
        spaces: Spaces,
        size: int,
        width: int,
        channels: int,
        image_shift: int,
        hidden: Callable[[int], list[nn.Module]],
        squash: nn.Module,
    ) -> None:
        super().__init__()
        shifts = {entry: image_shift * (entry.kind == "pixels") for entry in spaces.observation.entries}
        readers = [image_input(entry, spaces.frame_stack, shift=shift) for entry, shift in shifts.items()]
        self.readers = nn.ModuleList(readers)
        self._images, self._vectors = ([each for each in readers if each.is_image is kind] for kind in (True, False))
        cameras: list[MapEncoder | _Camera] = [
            MapEncoder(each.shape)
            if isinstance(each, PretrainedInput)
            else _Camera(each.shape, channels, shifts[each.entry])
            for each in self._images
        ]
        bodies: list[tuple[list[nn.Module], int]] = [([camera], camera.size) for camera in cameras]
        if self._vectors:
            bodies.append((hidden(sum(reader.shape[0] for reader in self._vectors)), width))
        self.branches = nn.ModuleList(
            nn.Sequential(*layers, nn.Linear(features, size), nn.LayerNorm(size), squash) for layers, features in bodies
        )

    def forward(self, observation: Tensors) -> Tensor:
        latents = []
        for reader, branch in zip(self._images, self.branches, strict=False):
            images = reader(observation[reader.entry.name])
            latents.append(branch(images.flatten(0, -4)).unflatten(0, images.shape[:-3]))
        if self._vectors:
            vectors = [reader(observation[reader.entry.name]) for reader in self._vectors]
            latents.append(self.branches[-1](torch.cat(vectors, -1)))
        return full_precision(sum(latents[1:], latents[0]) / len(latents))


class Ensemble(nn.Sequential):
    """Several Q networks on one input: [..., inputs] to [members, ..., outputs]."""

    def forward(self, inputs: Tensor) -> Tensor:
        members = len(self[0].weight)  # type: ignore[arg-type]
        outputs = super().forward(inputs.flatten(0, -2).expand(members, -1, -1))
        return full_precision(outputs).unflatten(1, inputs.shape[:-1])

    def two(self, inputs: Tensor, lots: Tensor) -> Tensor:
        """As `two_of(self(inputs), lots)`, without running the other members. `lots` is [members] or [members, env]."""
        if len(lots) <= 2:
            return self(inputs)
        members = lots.topk(2, 0).indices.flatten()
        values = torch.stack([inputs, inputs]).view(members.shape[0], -1, inputs.shape[-1])
        for layer in self:
            values = layer(values, members) if isinstance(layer, EnsembleLinear | EnsembleNorm) else layer(values)
        return full_precision(values).view(2, *inputs.shape[:-1], -1)


def two_of(values: Tensor, lots: Tensor) -> Tensor:
    """The two members [2, ...] of `values` [members, ...] with the highest `lots` [members, ...], which broadcast."""
    chosen = lots.topk(min(2, len(values)), 0).indices
    return values.gather(
        0, chosen.view(*chosen.shape, *[1] * (values.ndim - chosen.ndim)).expand(-1, *values.shape[1:])
    )


class LatentModel(nn.Module, ABC):
    """What the planner needs. Latents are [..., latent] and actions [..., size]."""

    encoder: LatentEncoder
    dynamics: nn.Module
    q: Ensemble
    num_critics: int

    def __init__(self, latent: int, widths: Sequence[int], predicts_termination: bool) -> None:
        super().__init__()
        self.termination = _mlp(latent, widths, 1) if predicts_termination else None

    def next(self, latent: Tensor, action: Tensor) -> Tensor:
        return full_precision(self.dynamics(torch.cat([latent, action], -1)))

    def termination_logit(self, latent: Tensor) -> Tensor:
        """Whether the episode ends on arriving at `latent`."""
        assert self.termination is not None
        return full_precision(self.termination(latent)).squeeze(-1)

    @abstractmethod
    def propose(self, latent: Tensor, noise: Tensor) -> Tensor:
        """The learned policy's action, given standard normal noise of its shape."""

    @abstractmethod
    def planning_reward(self, latent: Tensor, action: Tensor) -> Tensor:
        """What a plan earns for a step: [...]."""

    @abstractmethod
    def planning_value(self, latent: Tensor, action: Tensor, lots: Tensor) -> Tensor:
        """What it earns after its last: [...]. `lots` picks two Q networks, as in `two_of`."""


class ScalarModel(LatentModel):
    """The model of Feng et al. (2023, arXiv:2310.16029): scalar heads, a state value and a deterministic policy.

    Args:
        uncertainty_penalty: Plans lose this many deviations of the Q ensemble at every step.
        proposal_std: Noise on the policy's proposals.
    """

    def __init__(
        self,
        spaces: Spaces,
        latent: int,
        widths: Sequence[int],
        encoder_sizes: tuple[int, int, int],
        num_critics: int,
        predicts_termination: bool,
        uncertainty_penalty: float,
        proposal_std: float,
    ) -> None:
        super().__init__(latent, widths, predicts_termination)
        self.num_critics, self.uncertainty_penalty, self.proposal_std = num_critics, uncertainty_penalty, proposal_std
        both, width = latent + spaces.action.size, encoder_sizes[0]
        self.encoder = LatentEncoder(
            spaces, latent, *encoder_sizes, lambda inputs: [nn.Linear(inputs, width), nn.ELU()], nn.Sigmoid()
        )
        self.dynamics = _mlp(both, widths, latent, nn.LayerNorm(latent), nn.Sigmoid())
        self.reward_head = _mlp(both, widths, 1)
        self.actor = _mlp(latent, widths, spaces.action.size, nn.Tanh())
        self.q, self.v = self._critics(num_critics, both, widths), self._critics(1, latent, widths)
        orthogonal(self)
        for layer in self.modules():
            if isinstance(layer, EnsembleLinear):
                nn.init.zeros_(layer.bias)
                for member in layer.weight.data:
                    nn.init.orthogonal_(member, nn.init.calculate_gain("relu"))
        for last in (self.reward_head[-1], self.q[-1]):
            nn.init.zeros_(last.weight)  # type: ignore[arg-type]

    @staticmethod
    def _critics(members: int, inputs: int, widths: Sequence[int]) -> Ensemble:
        layers = [EnsembleLinear(members, inputs, widths[0]), EnsembleNorm(members, widths[0]), nn.Tanh()]
        layers += [layer for pair in pairwise(widths) for layer in (EnsembleLinear(members, *pair), nn.ELU())]
        return Ensemble(*layers, EnsembleLinear(members, widths[-1], 1))

    def reward(self, latent: Tensor, action: Tensor) -> Tensor:
        return full_precision(self.reward_head(torch.cat([latent, action], -1))).squeeze(-1)

    def action_values(self, latent: Tensor, action: Tensor) -> Tensor:
        """[critics, ...]."""
        return self.q(torch.cat([latent, action], -1)).squeeze(-1)

    def state_value(self, latent: Tensor) -> Tensor:
        return self.v(latent)[0, ..., 0]

    def propose(self, latent: Tensor, noise: Tensor) -> Tensor:
        return (self.actor(latent) + self.proposal_std * noise).clamp(-1, 1)

    def planning_reward(self, latent: Tensor, action: Tensor) -> Tensor:
        if not self.uncertainty_penalty:
            return self.reward(latent, action)
        return self.reward(latent, action) - self.uncertainty_penalty * self.action_values(latent, action).std(0)

    def planning_value(self, latent: Tensor, action: Tensor, lots: Tensor) -> Tensor:
        values = self.action_values(latent, action)
        return two_of(values, lots).amin(0) - self.uncertainty_penalty * values.std(0)


class CategoricalModel(LatentModel):
    """The model of Hansen et al. (2024, arXiv:2310.16828): SimNorm latents, two-hot heads and a Gaussian policy."""

    def __init__(
        self,
        spaces: Spaces,
        latent: int,
        widths: Sequence[int],
        encoder_sizes: tuple[int, int, int],
        num_critics: int,
        predicts_termination: bool,
        bins: int,
        dropout: float,
    ) -> None:
        super().__init__(latent, widths, predicts_termination)
        self.num_critics, self.bins = num_critics, TwoHot(bins, limit=10, averages_symlog=True)
        both, width = latent + spaces.action.size, encoder_sizes[0]
        self.encoder = LatentEncoder(spaces, latent, *encoder_sizes, lambda inputs: _normed(inputs, [width]), SimNorm())
        self.dynamics = _mlp(both, widths, latent, nn.LayerNorm(latent), SimNorm())
        self.reward_head = _mlp(both, widths, bins)
        self.actor = _mlp(latent, widths, 2 * spaces.action.size)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([both, *widths]):
            thinning = [] if layers else [nn.Dropout(dropout)]
            layers += [
                EnsembleLinear(num_critics, inputs, outputs),
                *thinning,
                EnsembleNorm(num_critics, outputs),
                Mish(),
            ]
        self.q = Ensemble(*layers, EnsembleLinear(num_critics, widths[-1], bins))
        for layer in self.modules():
            if isinstance(layer, nn.Linear | EnsembleLinear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        for last in (self.reward_head[-1], self.q[-1]):
            nn.init.zeros_(last.weight)  # type: ignore[arg-type]

    def reward_logits(self, latent: Tensor, action: Tensor) -> Tensor:
        return full_precision(self.reward_head(torch.cat([latent, action], -1)))

    def gaussian(self, latent: Tensor) -> Gaussian:
        """The policy, before tanh."""
        mean, spread = full_precision(self.actor(latent)).chunk(2, -1)
        low, high = _LOG_STD_RANGE
        return Gaussian(mean, low + (high - low) * (spread.tanh() + 1) / 2)

    def two_values(self, q: Ensemble, latent: Tensor, action: Tensor, lots: Tensor) -> Tensor:
        """The values [2, ...] of two members of `q`, which is this model's or a target's."""
        return self.bins.mean(q.two(torch.cat([latent, action], -1), lots))

    def propose(self, latent: Tensor, noise: Tensor) -> Tensor:
        gaussian = self.gaussian(latent)
        return torch.tanh(gaussian.mean + gaussian.std * noise)

    def planning_reward(self, latent: Tensor, action: Tensor) -> Tensor:
        return self.bins.mean(self.reward_logits(latent, action))

    def planning_value(self, latent: Tensor, action: Tensor, lots: Tensor) -> Tensor:
        return self.two_values(self.q, latent, action, lots).mean(0)
