"""The recurrent state-space model of DreamerV3 (Hafner et al., 2023, arXiv:2301.04104)."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.networks.distributions import full_precision

BLOCKS = 8
UNIMIX = 0.01


def fan_in(weight: Tensor, inputs: int, scale: float = 1.0) -> Tensor:
    """A normal of deviation scale / √inputs, cut at two deviations."""
    with torch.no_grad():
        return nn.init.trunc_normal_(weight).mul_(1.1368 * scale / math.sqrt(inputs))


def linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    fan_in(layer.weight, inputs, scale)
    nn.init.zeros_(layer.bias)
    return layer


class Activation(nn.Module):
    """RMSNorm over the last axis, then SiLU."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, inputs: Tensor) -> Tensor:
        return F.silu(F.rms_norm(inputs, self.weight.shape, self.weight.to(inputs.dtype), 1e-4))


def normed_mlp(inputs: int, widths: Sequence[int], outputs: int | None = None, scale: float = 1.0) -> nn.Sequential:
    sizes = [inputs, *widths]
    layers = [layer for pair in pairwise(sizes) for layer in (linear(*pair), Activation(pair[1]))]
    return nn.Sequential(*layers, *([] if outputs is None else [linear(sizes[-1], outputs, scale)]))


class BlockLinear(nn.Module):
    """A block-diagonal layer: [batch, inputs] to [batch, blocks, outputs / blocks]."""

    def __init__(self, inputs: int, outputs: int, fan: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(BLOCKS, inputs // BLOCKS, outputs // BLOCKS))
        fan_in(self.weight, fan or inputs)
        self.bias = nn.Parameter(torch.zeros(BLOCKS, 1, outputs // BLOCKS))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs.unflatten(1, (BLOCKS, -1)).transpose(0, 1), self.weight).transpose(0, 1)


class State(NamedTuple):
    """The recurrent `memory` [..., size], and the one-hot `latents` [..., latents, classes]."""

    memory: Tensor
    latents: Tensor

    @property
    def features(self) -> Tensor:
        return torch.cat([self.memory, self.latents.flatten(-2)], -1)


class RSSM(nn.Module):
    """h′ = GRU(h, z, a), with a prior p(z′ | h′) and a posterior q(z′ | h′, embedding)."""

    def __init__(self, action_size: int, embedding: int, memory: int, width: int, latents: int, classes: int) -> None:
        super().__init__()
        self.shape, self.memory_size, self.size = (latents, classes), memory, memory + latents * classes
        self.read_memory, self.read_latents, self.read_action = (
            normed_mlp(size, [width]) for size in (memory, latents * classes, action_size)
        )
        # Each block sees its own part of the memory, and all three readings.
        self.own = BlockLinear(memory, memory, memory + 3 * width * BLOCKS)
        self.shared = nn.Linear(3 * width, memory, bias=False)
        fan_in(self.shared.weight, memory + 3 * width * BLOCKS)
        self.activation, self.gates = Activation(memory), BlockLinear(memory, 3 * memory)
        self.prior_logits = normed_mlp(memory, [width, width], latents * classes)
        # One layer on both, split so that the embeddings' half is computed for all steps at once.
        self.from_memory, self.from_embedding = nn.Linear(memory, width, bias=False), linear(embedding, width)
        for half in (self.from_memory, self.from_embedding):
            fan_in(half.weight, memory + embedding)
        self.posterior_logits = nn.Sequential(Activation(width), linear(width, latents * classes))

    def _advance(self, state: State, action_reading: Tensor) -> Tensor:
        memory = state.memory
        readings = torch.cat([self.read_memory(memory), self.read_latents(state.latents.flatten(1)), action_reading], 1)
        hidden = self.activation(self.own(memory).flatten(1) + self.shared(readings))
        reset, candidate, update = self.gates(hidden).chunk(3, -1)
        candidate, update = torch.tanh(reset.sigmoid() * candidate), torch.sigmoid(update - 1)
        return memory.lerp(candidate.flatten(1).to(memory), update.flatten(1).to(memory))

    def _mixed(self, logits: Tensor) -> Tensor:
        """Probabilities [..., latents, classes], with a little of the uniform, so that no KL can be infinite."""
        logits = full_precision(logits).unflatten(-1, self.shape)
        # A last axis shorter than a vector register is three times slower.
        probabilities = logits.mT.softmax(-2).mT if self.shape[1] < 16 else logits.softmax(-1)
        return (1 - UNIMIX) * probabilities + UNIMIX / self.shape[1]

    def prior(self, memory: Tensor) -> Tensor:
        return self._mixed(self.prior_logits(memory))

    def observe(
        self, state: State, actions: Tensor, embeddings: Tensor, first: Tensor, deterministic: bool = False
    ) -> tuple[State, Tensor]:
        """The states [batch, time, ...] that follow `state`, and their posteriors.

        `actions` led to the observations. Where `first` [batch, time] is true, they and the state count as zero.
        """
        keep = (~first).to(state.memory).unsqueeze(-1)
        steps = self.read_action(actions * keep), self.from_embedding(embeddings), keep
        states, posteriors = [], []
        for action, evidence, kept in zip(*(each.unbind(1) for each in steps), strict=True):
            memory = self._advance(State(state.memory * kept, state.latents * kept.unsqueeze(-1)), action)
            posteriors.append(self._mixed(self.posterior_logits(self.from_memory(memory) + evidence)))
            states.append(state := State(memory, draw(posteriors[-1], deterministic)))
        return State(*(torch.stack(each, 1) for each in zip(*states, strict=True))), torch.stack(posteriors, 1)

    def imagine(self, state: State, action: Tensor, deterministic: bool = False) -> State:
        """One step [batch, ...] with no observation."""
        memory = self._advance(state, self.read_action(action))
        return State(memory, draw(self.prior(memory), deterministic))


def draw(probabilities: Tensor, deterministic: bool = False) -> Tensor:
    """One-hot samples, with the probabilities' gradient."""
    scores = probabilities.detach()
    # The Gumbel-max trick, without its outer logarithm.
    scores = scores if deterministic else scores / torch.rand_like(scores).clamp_min(1e-20).log().neg()
    # `argmax` takes ten times as long on the layout that `_mixed` leaves.
    chosen = torch.zeros_like(scores).scatter(-1, scores.max(-1, keepdim=True).indices, 1)
    return chosen + (probabilities - probabilities.detach()) if probabilities.requires_grad else chosen
