"""XQC's networks, with batch normalisation and weights of unit length (Palenicek et al., ICLR 2026)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_lightning import ranks
from rl_lightning.networks.custom import ModuleSpec
from rl_lightning.networks.distributions import Gaussian, full_precision
from rl_lightning.networks.encoders import ObservationEncoder, Tensors
from rl_lightning.networks.layers import EnsembleLinear, activation_layer
from rl_lightning.tracing import traceable

EPSILON, MOMENTUM = 1e-3, 0.01
_ALL = slice(None)


@traceable
class NormalizedMLP(nn.Module):
    """Independent MLPs that normalise their input and each hidden layer: [batch, inputs] to [members, batch, outputs].

    One update needs both kinds of statistics, so a call says which, and the module's mode does not. A pass only notes
    its batch's, and `finish_update` takes them in. So a pass that is repeated, as for compiling, changes nothing.

    Attributes:
        layers: A hidden layer has no bias of its own. Its `bias` is the shift that follows the normalisation. The
            input has no shift, which the next normalisation would cancel.
        running: The means and the variances [2, members, 1, units] of the input and every hidden layer, side by side.
    """

    def __init__(
        self, members: int, inputs: int, hidden_sizes: Sequence[int], activation: ModuleSpec, outputs: int
    ) -> None:
        super().__init__()
        self.members, self._widths = members, [inputs, *hidden_sizes]
        self.layers = nn.ModuleList(EnsembleLinear(members, *pair) for pair in pairwise([*self._widths, outputs]))
        self.activations = nn.ModuleList(activation_layer(activation) for _ in hidden_sizes)
        self.scales = nn.Parameter(torch.ones(members, 1, sum(self._widths)))
        self.running = nn.Buffer(torch.stack([torch.zeros_like(self.scales), torch.ones_like(self.scales)]))
        self._latest = nn.Buffer(self.running.clone(), persistent=False)
        for layer in self.layers:
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, inputs: Tensor, by_batch: bool = False, rows: slice = _ALL) -> Tensor:
        """`by_batch` normalises by the statistics of all the inputs. Only those that `rows` picks get an output."""
        values, seen, start = full_precision(inputs).expand(self.members, -1, -1), [], 0
        for index, width in enumerate(self._widths):
            units, start = slice(start, start + width), start + width
            if index:
                weight, shift = self.layers[index - 1].of(None)  # type: ignore[operator]
                values = full_precision(values.bmm(weight))
            if by_batch:
                values = values - (mean := _batch_mean(values))
                seen.append(torch.stack([mean, variance := _batch_mean(values * values)]))
            else:
                values, variance = values - self.running[0, ..., units], self.running[1, ..., units]
            values = values * (self.scales[..., units] / (variance + EPSILON).sqrt())
            values = self.activations[index - 1](values + shift) if index else values
        if by_batch:
            self._latest.copy_(torch.cat(seen, -1).detach())
        return full_precision(self.layers[-1](values[:, rows]))

    @torch.no_grad()
    def project(self) -> None:
        """Scale each unit's incoming weights to length 1."""
        for layer in self.layers:
            weight = layer.get_parameter("weight")
            weight.mul_(weight.square().sum(1, keepdim=True).clamp_min(1e-24).rsqrt())

    def finish_update(self) -> None:
        """`project`, and move the running statistics towards the latest batch's, as averaged over the ranks."""
        self.project()
        if (count := ranks.world_size()) > 1:
            dist.all_reduce(self._latest.div_(count))
        self.running.lerp_(self._latest, MOMENTUM)


def _batch_mean(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True) / values.shape[1]


@traceable
class NormalizedActor(nn.Module):
    """Observations [batch] to a Gaussian over [batch, size]."""

    def __init__(
        self, encoder: ObservationEncoder, size: int, hidden_sizes: Sequence[int], activation: ModuleSpec
    ) -> None:
        super().__init__()
        self.encoder, self.mlp = encoder, NormalizedMLP(1, encoder.size, hidden_sizes, activation, 2 * size)

    def forward(self, observation: Tensors, by_batch: bool = False) -> Gaussian:
        mean, log_std = self.mlp(self.encoder(observation), by_batch).squeeze(0).chunk(2, -1)
        return Gaussian(mean, log_std.clamp(-10, 2))


@traceable
class CategoricalEnsemble(nn.Module):
    """Critics that each give the return's distribution over `atoms`, which lie evenly from −limit to limit."""

    def __init__(
        self,
        encoder: ObservationEncoder,
        action_size: int,
        critics: int,
        hidden_sizes: Sequence[int],
        activation: ModuleSpec,
        atoms: int,
        limit: float,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.critics = NormalizedMLP(critics, encoder.size + action_size, hidden_sizes, activation, atoms)
        self.atoms = nn.Buffer(torch.linspace(-limit, limit, atoms), persistent=False)

    def forward(self, observation: Tensors, action: Tensor) -> Tensor:
        """Each critic's mean [critics, batch], by the running statistics."""
        return (self.log_chances(observation, action, by_batch=False).exp() * self.atoms).sum(-1)

    def log_chances(self, observation: Tensors, action: Tensor, by_batch: bool = True, rows: slice = _ALL) -> Tensor:
        """[critics, rows, atoms]. `NormalizedMLP` explains the arguments."""
        return self.critics(torch.cat([self.encoder(observation), action], -1), by_batch, rows).log_softmax(-1)
