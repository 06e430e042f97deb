"""Action-value networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_lightning.networks.custom import ModuleSpec
from rl_lightning.networks.distributions import full_precision
from rl_lightning.networks.encoders import ObservationEncoder, Tensors
from rl_lightning.networks.layers import MLP, EnsembleMLP
from rl_lightning.tracing import traceable


@traceable
class DuelingStreams(nn.Module):
    """Features [..., inputs] to the state's value and then the advantages, each by its own MLP.

    The output is [..., (1 + actions) × each], for `each` numbers per value.
    """

    def __init__(self, inputs: int, actions: int, each: int = 1) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, (1 + actions) * each
        # As wide as the features, up to the paper's width. A few rectifiers could all die.
        widths = [min(max(inputs, 64), 512)]
        self.value, self.advantages = MLP(inputs, widths, "relu", each), MLP(inputs, widths, "relu", actions * each)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.value(features), self.advantages(features)], -1)


@traceable
class QNetwork(nn.Module):
    """Observations [...] to the value of every discrete action [..., actions].

    With `dueling` (Wang et al., 2016), Q = V + A − mean A.
    """

    def __init__(self, encoder: ObservationEncoder, actions: int, dueling: bool, each: int = 1) -> None:
        super().__init__()
        self.encoder, self.dueling = encoder, dueling
        self.head = DuelingStreams(encoder.size, actions, each) if dueling else nn.Linear(encoder.size, actions * each)

    @property
    def output_layers(self) -> list[nn.Module]:
        return [stream[-1] for stream in self.head.children()] or [self.head]  # type: ignore[index]

    def forward(self, observation: Tensors) -> Tensor:
        outputs = full_precision(self.head(self.encoder(observation)))
        if not self.dueling:
            return outputs
        value, advantages = outputs[..., :1], outputs[..., 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)


@traceable
class QuantileQNetwork(QNetwork):
    """A `QNetwork` whose values are the means of `count` quantiles of the return."""

    def __init__(self, encoder: ObservationEncoder, actions: int, dueling: bool, count: int) -> None:
        super().__init__(encoder, actions, dueling, count)
        self.count = count

    def forward(self, observation: Tensors) -> Tensor:
        return self.quantiles(observation).mean(-1)

    def quantiles(self, observation: Tensors) -> Tensor:
        """[..., actions, count]."""
        outputs = full_precision(self.head(self.encoder(observation))).unflatten(-1, (-1, self.count))
        if not self.dueling:
            return outputs
        value, advantages = outputs[..., :1, :], outputs[..., 1:, :]
        return value + advantages - advantages.mean(-2, keepdim=True)


@traceable
class QEnsemble(nn.Module):
    """Observations [batch] and continuous actions [batch, size] to each critic's value: [critics, batch].

    Given a number of `quantiles`, each gives those in place of a value: [critics, batch, quantiles].
    """

    def __init__(
        self,
        encoder: ObservationEncoder,
        action_size: int,
        critics: int,
        hidden_sizes: Sequence[int],
        activation: ModuleSpec,
        quantiles: int | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.quantiles = encoder, quantiles
        self.critics = EnsembleMLP(critics, encoder.size + action_size, hidden_sizes, activation, quantiles or 1)

    def forward(self, observation: Tensors, action: Tensor) -> Tensor:
        return self._values(self.critics(torch.cat([self.encoder(observation), action], -1)))

    def first(self, observation: Tensors, action: Tensor) -> Tensor:
        """The first critic's part of the output."""
        return self._values(self.critics.first(torch.cat([self.encoder(observation), action], -1)))

    def _values(self, outputs: Tensor) -> Tensor:
        return full_precision(outputs if self.quantiles else outputs.squeeze(-1))


@traceable
class DiscreteQEnsemble(nn.Module):
    """Observations [batch] and choices [batch, 1] to each critic's value: [critics, batch]."""

    def __init__(
        self,
        encoder: ObservationEncoder,
        choices: int,
        critics: int,
        hidden_sizes: Sequence[int],
        activation: ModuleSpec,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.critics = EnsembleMLP(critics, encoder.size, hidden_sizes, activation, choices)

    def forward(self, observation: Tensors, action: Tensor) -> Tensor:
        values = self.of_all(observation)
        return values.gather(-1, action.long().expand(len(values), -1, -1)).squeeze(-1)

    def of_all(self, observation: Tensors) -> Tensor:
        """[critics, batch, choices]."""
        return full_precision(self.critics(self.encoder(observation)))
