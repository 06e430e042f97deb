"""Action-value networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_lightning.networks.distributions import full_precision
from rl_lightning.networks.encoders import ObservationEncoder, Tensors
from rl_lightning.networks.layers import EnsembleMLP
from rl_lightning.tracing import traceable


@traceable
class QNetwork(nn.Module):
    """Observations [...] to the value of every discrete action [..., actions].

    With `dueling` (Wang et al., 2016), Q = V + A − mean A.
    """

    def __init__(self, encoder: ObservationEncoder, actions: int, dueling: bool) -> None:
        super().__init__()
        self.encoder, self.dueling = encoder, dueling
        self.head = nn.Linear(encoder.size, actions + dueling)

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
        activation: str,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.critics = EnsembleMLP(critics, encoder.size + action_size, hidden_sizes, activation, 1)

    def forward(self, observation: Tensors, action: Tensor) -> Tensor:
        return full_precision(self.critics(torch.cat([self.encoder(observation), action], -1))).squeeze(-1)
