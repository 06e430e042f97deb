"""Small building blocks."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning import checks

M = TypeVar("M", bound=nn.Module)

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "mish": nn.Mish,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}


def activation_layer(name: str) -> nn.Module:
    return ACTIVATIONS[checks.one_of("activation", name, ACTIVATIONS)]()


class MLP(nn.Sequential):
    """[..., inputs] to [..., size]: activated hidden layers, then a linear one if `outputs` is given."""

    def __init__(self, inputs: int, hidden_sizes: Sequence[int], activation: str, outputs: int | None = None) -> None:
        sizes = [inputs, *hidden_sizes]
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation_layer(activation))]
        if outputs is not None:
            layers.append(nn.Linear(sizes[-1], outputs))
        super().__init__(*layers)
        self.size = sizes[-1] if outputs is None else outputs


class EnsembleLinear(nn.Module):
    """Independent linear layers as one batched product: [members, batch, inputs] to [members, batch, outputs]."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)  # As nn.Linear starts.
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight)


class EnsembleNorm(nn.Module):
    """Layer normalisation of [members, batch, size], with each member's own scale and shift."""

    def __init__(self, members: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, size))
        self.bias = nn.Parameter(torch.zeros(members, 1, size))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.addcmul(self.bias, F.layer_norm(inputs, inputs.shape[-1:]), self.weight)


class EnsembleMLP(nn.Module):
    """Independent MLPs on one input: [batch, inputs] to [members, batch, outputs]."""

    def __init__(self, members: int, inputs: int, hidden_sizes: Sequence[int], activation: str, outputs: int) -> None:
        super().__init__()
        self.members = members
        self.layers = nn.Sequential()
        for pair in pairwise([inputs, *hidden_sizes]):
            self.layers.extend([EnsembleLinear(members, *pair), activation_layer(activation)])
        self.layers.append(EnsembleLinear(members, [inputs, *hidden_sizes][-1], outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs.expand(self.members, -1, -1))


class Recurrence(nn.Module):
    """A GRU whose state is cleared where an episode starts. It unrolls a cell, since `nn.GRU` cannot compile."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(inputs, size)

    def forward(self, inputs: Tensor, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the outputs and the state after them.

        With inputs [batch, time, inputs] and a state [batch, size], this runs through time. With a state for
        every input, it takes one step from each. `first` has the inputs' leading shape.
        """
        if inputs.ndim == state.ndim:
            state = state if first is None else state.masked_fill(first.unsqueeze(-1), 0)
            state = self.cell(inputs.flatten(0, -2), state.flatten(0, -2)).view(state.shape).to(state.dtype)
            return state, state
        if self._can_run_in_one_call(inputs, first):
            return self._run_in_one_call(inputs, state, first)
        outputs = []
        for time, step in enumerate(inputs.unbind(1)):
            state, _ = self.forward(step, state, None if first is None else first[:, time])
            outputs.append(state)
        return torch.stack(outputs, 1), state

    @staticmethod
    def _can_run_in_one_call(inputs: Tensor, first: Tensor | None) -> bool:
        is_plain = inputs.is_cpu and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
        return is_plain and (first is None or not first[:, 1:].any())

    def _run_in_one_call(self, inputs: Tensor, state: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        """The kernel behind `nn.GRU`, on the cell's weights. It takes half the time."""
        state = state if first is None else state.masked_fill(first[:, 0].unsqueeze(-1), 0)
        steps, start = inputs.transpose(0, 1).flatten(1, -2), state.flatten(0, -2).unsqueeze(0)
        outputs, _ = torch.gru(steps, start, list(self.cell.parameters()), True, 1, 0.0, False, False, False)
        outputs = outputs.unflatten(1, state.shape[:-1]).transpose(0, 1)
        return outputs, outputs[:, -1]


def orthogonal(module: M, gain: float = math.sqrt(2)) -> M:
    """Start every linear and convolutional layer orthogonal, with no bias."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module
