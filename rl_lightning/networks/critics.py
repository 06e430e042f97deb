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
    """Features [..., inputs] to the state's value and then the advantages [..., 1 + actions], each by its own MLP."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, 1 + actions
        # As wide as the features, up to the paper's width. A few rectifiers could all die.
        widths = [min(max(inputs, 64), 512)]
        self.value, self.advantages = MLP(inputs, widths, "relu", 1), MLP(inputs, widths, "relu", actions)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.value(features), self.advantages(features)], -1)


@traceable
class QNetwork(nn.Module):
    """Observations [...] to the value of every discrete action [..., actions].

    With `dueling` (Wang et al., 2016), Q = V + A − mean A.
    """

    def __init__(self, encoder: ObservationEncoder, actions: int, dueling: bool) -> None:
        super().__init__()
        self.encoder, self.dueling = encoder, dueling
        self.head = (DuelingStreams if dueling else nn.Linear)(encoder.size, actions)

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
class QEnsemble(nn.Module):
    """Observations [batch] and continuous actions [batch, size] to each critic's value: [critics, batch]."""

    def __init__(
        self,
        encoder: ObservationEncoder,
        action_size: int,
        critics: int,
        hidden_sizes: Sequence[int],
        activation: ModuleSpec,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.critics = EnsembleMLP(critics, encoder.size + action_size, hidden_sizes, activation, 1)

    def forward(self, observation: Tensors, action: Tensor) -> Tensor:
        return full_precision(self.critics(torch.cat([self.encoder(observation), action], -1))).squeeze(-1)
