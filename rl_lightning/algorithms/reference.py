"""A moving reference policy, which keeps self-play from cycling (Yu et al., 2026: NashPG)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_lightning.networks.actor_critic import ActorCritic
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.targets import follow, target_copy
from rl_lightning.tracing import traceable


@traceable
class Reference(nn.Module):
    """A copy of each side's network, as it was at the last refresh."""

    def __init__(self, networks: Sequence[ActorCritic]) -> None:
        super().__init__()
        self.copies = nn.ModuleList(map(target_copy, networks))

    def refresh(self, networks: Sequence[ActorCritic]) -> None:
        for copy, network in zip(self.copies, networks, strict=True):
            follow(copy, network)

    @torch.no_grad()
    def forward(self, side: int, decisions: Tensors) -> Tensor:
        """Its distribution at each row, as `flat()` gives it: [batch, time, size]. It borrows the policy's memory."""
        network = self.copies[side]
        assert isinstance(network, ActorCritic)
        return network.compute_actor(decisions, decisions.get("state")).distribution.flat()
