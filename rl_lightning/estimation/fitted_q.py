"""Fitted Q evaluation (Le et al., 2019, arXiv:1903.08738)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_lightning.algorithms.off_policy import at
from rl_lightning.algorithms.requirements import is_one_choice
from rl_lightning.data.demonstrations.returns import LoggedReturns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.estimation.fitting import Features, Fitter
from rl_lightning.estimation.proposals import PROPOSED
from rl_lightning.networks.action_range import ActionInput, cover_actions
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.layers import MLP
from rl_lightning.networks.targets import follow, target_copy

# Each copy to the target network carries values back by one step.
COPIES_PER_STEP = 5
_LONGEST_PERIOD = 100


class ValueNetwork(nn.Module):
    """Q(s, a) = V(s) + A(s, a). A starts at 0, so an action that the logs lack is worth about its state's mean.

    Beside it, it learns the value of whatever chose the logs' actions.
    """

    def __init__(self, encoder: Features, spaces: Spaces, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.encoder, self.state = encoder, nn.Linear(encoder.size, 2)
        self.action_input = None if is_one_choice(spaces) else ActionInput(spaces.action)
        self.advantage = (
            MLP(encoder.size + self.action_input.size, hidden_sizes, "relu", 1)
            if self.action_input
            else MLP(encoder.size, (), "relu", spaces.action.mask_size)
        )
        for weight in (*self.state.parameters(), *self.advantage[-1].parameters()):
            nn.init.zeros_(weight)

    def forward(self, rows: Tensors, action: Tensor, are_chances: bool = False) -> Tensor:
        """Q of action vectors [batch, size] or its mean under chances [batch, choices], and the logs' V: [batch, 2]."""
        features = self.encoder(rows)
        if self.action_input:
            advantage = self.advantage(torch.cat([features, self.action_input(action)], -1))
        elif are_chances:
            advantage = (self.advantage(features) * action).sum(-1, keepdim=True)
        else:
            advantage = self.advantage(features).gather(-1, action.long())
        return self.state(features) + nn.functional.pad(advantage, (0, 1))


def copying_period(logs: LoggedReturns, updates: int) -> int:
    """The updates between two copies to the target network, so that values are carried back all the way."""
    if logs.gamma == 1 and not logs.terminated.any():
        raise ConfigError("No logged episode terminates, so with a gamma of 1 the value has no limit. Lower gamma.")
    horizon = round(1 / (1 - logs.gamma)) if logs.gamma < 1 else int(logs.lengths.max())
    if updates < COPIES_PER_STEP * horizon:
        raise ConfigError(
            f"Values look {horizon:,} steps ahead, which takes at least {COPIES_PER_STEP * horizon:,} updates. "
            "Raise updates, or lower gamma."
        )
    return min(_LONGEST_PERIOD, updates // (COPIES_PER_STEP * horizon))


def fit_values(fitter: Fitter, logs: LoggedReturns, are_chances: bool, updates: int, period: int) -> list[float]:
    """Regress Q on r + γ·(1 − terminated)·E Q̄(s′, a′). Returns the policy's and the logs' mean first value."""
    network = ValueNetwork(fitter.encoder(), fitter.table.spaces, fitter.hidden_sizes)
    columns = fitter.table.columns
    cover_actions(network, [torch.from_numpy(columns["action"][columns["valid"]])])
    target = target_copy(network).to(fitter.device)
    level, unit = logs.typical_value, logs.spread * math.sqrt(logs.typical_horizon)
    # No value lies beyond these, and holding targets to them keeps a guess at an unseen action from running away.
    rewards = [*logs.reward[[logs.reward.argmin(), logs.reward.argmax()]], *[0] * bool(logs.terminated.any())]
    limits = [pick(rewards) / (1 - logs.gamma) for pick in (min, max)] if logs.gamma < 1 else [-math.inf, math.inf]

    @torch.no_grad()
    def value(critic: nn.Module, rows: Tensors) -> Tensor:
        return (level + unit * critic(rows, rows[PROPOSED], are_chances)).clamp(*limits)

    def loss(batch: Tensors) -> tuple[Tensor, Tensors]:
        now = at(batch, 0)
        ahead = value(target, at(batch, 1)).masked_fill(now["terminated"][:, None], 0)
        wanted = (now["reward"][:, None] + logs.gamma * ahead - level) / unit
        return (network(now, now["action"]) - wanted).square().mean(), {}

    for done in fitter.steps("values", network, loss, updates):
        if done % period == 0:
            follow(target, network)
    firsts = (at(batch, 0) for batch in fitter.every_transition())
    return torch.cat([value(network, rows)[rows["first"]] for rows in firsts]).double().mean(0).tolist()
