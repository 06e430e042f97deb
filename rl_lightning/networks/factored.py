"""A team's value, factored into one utility per agent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.envs.spaces import SpaceLike, Spaces, as_spaces
from rl_lightning.networks.distributions import full_precision, masked
from rl_lightning.networks.encoders import ObservationEncoder, Tensors
from rl_lightning.networks.layers import MLP
from rl_lightning.networks.mixers import MixerStar, MonotonicMixer
from rl_lightning.networks.recurrence import Recurrence
from rl_lightning.tracing import traceable


@traceable
class AgentNetwork(nn.Module):
    """The recurrent network that all agents share: an MLP, a GRU of the last width, and a utility per action.

    Args:
        spaces: One agent's.
        hidden_sizes: Widths of the MLP.
        encoder_arguments: For the `ObservationEncoder` before it.
    """

    def __init__(self, spaces: Spaces, hidden_sizes: Sequence[int] = (64,), **encoder_arguments: Any) -> None:
        super().__init__()
        self.num_actions = spaces.action.mask_size
        self.encoder = ObservationEncoder(spaces, hidden_sizes=(), **encoder_arguments)
        self.mlp = MLP(self.encoder.size + self.num_actions, hidden_sizes, encoder_arguments.get("activation", "relu"))
        self.state_size = self.mlp.size
        self.gru = Recurrence(self.state_size, self.state_size)
        self.head = nn.Linear(self.state_size, self.num_actions)

    def forward(self, columns: Tensors, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Utilities [batch, (time,) agents, actions], and the state [batch, agents, state_size] after them.

        Beside the observation, `columns` may hold `first` and a one-hot `previous_action`. No state means zeros.
        """
        features = self.encoder(columns)
        if (previous := columns.get("previous_action")) is None:
            previous = features.new_zeros(*features.shape[:-1], self.num_actions)
        if state is None:
            state = self.head.weight.new_zeros(len(features), features.shape[-2], self.state_size)
        memory, state = self.gru(self.mlp(torch.cat([features, previous], -1)), state, columns.get("first"))
        return full_precision(self.head(memory)), state


class TeamValue(NamedTuple):
    """`total_q` is [batch, (time)], and `utilities` and `action_mask` [batch, (time,) agents, actions]."""

    total_q: Tensor
    utilities: Tensor
    state: Tensor
    action_mask: Tensor | None

    @property
    def greedy_action(self) -> Tensor:
        """Each agent's best legal action: [batch, (time,) agents]."""
        return masked(self.utilities.detach(), self.action_mask).argmax(-1)


class FactoredQ(nn.Module):
    """An agent network and its mixer."""

    def __init__(self, agent: AgentNetwork, mixer: nn.Module) -> None:
        super().__init__()
        self.agent, self.mixer = agent, mixer

    def forward(self, columns: Tensors, state: Tensor | None = None, action: Tensor | None = None) -> TeamValue:
        """The value of `action` [batch, (time,) agents], or of the greedy one, over sequences or single steps.

        `columns` holds the agent network's, `global_state`, and optionally `action_mask` and `alive`.
        """
        utilities, state = self.agent(columns, state)
        mask = columns.get("action_mask")
        if action is None:
            action = masked(utilities, mask).argmax(-1)
        return TeamValue(self.mix(utilities, action, columns), utilities, state, mask)

    def mix(self, utilities: Tensor, action: Tensor, columns: Tensors) -> Tensor:
        """The team's value of a joint action, to which agents that are not playing add nothing."""
        chosen = utilities.gather(-1, action.unsqueeze(-1)).squeeze(-1)
        if "alive" in columns:
            chosen = chosen * columns["alive"]
        return full_precision(self.mixer(chosen, columns["global_state"]))


class WQMIXNetwork(nn.Module):
    """Weighted QMIX's two `FactoredQ` pairs, which share no parameter: `monotonic` acts, and `star` only trains.

    Args:
        num_agents: Slots in the team.
        observation: An agent's: a size, a shape, a Gymnasium space, or its `Spaces`.
        global_state_size: The size of the global state.
        num_actions: An agent's choices, unless `Spaces` were given.
        hidden_sizes: Widths of each agent network's MLP.
        mixer_size: The monotonic mixer's width.
        star_size: The unrestricted mixer's width.
        encoder_arguments: For each agent network's `ObservationEncoder`.
    """

    def __init__(
        self,
        num_agents: int,
        observation: SpaceLike | Spaces,
        global_state_size: int,
        num_actions: int = 0,
        hidden_sizes: Sequence[int] = (64,),
        mixer_size: int = 32,
        star_size: int = 256,
        **encoder_arguments: Any,
    ) -> None:
        super().__init__()
        # An agent has one utility for each action, so it takes no list of counts.
        actions = None if isinstance(observation, Spaces) else checks.count("num_actions", num_actions)
        spaces = as_spaces(observation, actions)
        sizes = checks.count("num_agents", num_agents), checks.count("global_state_size", global_state_size)
        first, second = (AgentNetwork(spaces, hidden_sizes, **encoder_arguments) for _ in range(2))
        self.monotonic = FactoredQ(first, MonotonicMixer(*sizes, mixer_size))
        self.star = FactoredQ(second, MixerStar(*sizes, star_size))

    def forward(
        self, columns: Tensors, state: Tensor | None = None, action: Tensor | None = None, *, q_star: bool = False
    ) -> TeamValue:
        """Runs `star` if `q_star`, and otherwise `monotonic`. Each has a `state` of its own."""
        return (self.star if q_star else self.monotonic)(columns, state, action)
