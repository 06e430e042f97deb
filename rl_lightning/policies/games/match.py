"""Several policies at one table."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy

# In the memory: [env, agents], the index of the player in each seat for this episode.
SEATING = "seating"


class Match(Policy):
    """Each player is a policy for the whole game. It is told only of its own seats, and runs where it has any.

    The first is the one that learns or is evaluated, and its memory keeps its names.

    Args:
        players: The policies. The same one may come twice.
        seating: The index of each agent's player.
        others_sample: The others draw their actions even where the first takes its best. Otherwise a game with no
            chance in it would be the same every time.
    """

    may_replay = False

    def __init__(self, players: Sequence[Policy], seating: Sequence[int], others_sample: bool = True) -> None:
        super().__init__(players[0].spaces.raw)
        assert self.spaces.team is not None
        self._team, self._others_sample = self.spaces.team, others_sample
        for index, player in enumerate(players[1:], 1):
            player.require_learned([seat for seat, own in enumerate(seating) if own == index])
        self.players = nn.ModuleList(players)
        self.seating = nn.Buffer(torch.tensor(list(seating)), persistent=False)
        self.env_setup = players[0].env_setup
        # Each player reads text in its own way.
        self.texts.columns = []
        self._names = [list(player.initial_memory(1)) for player in players]
        self.to(players[0].like)

    def initial_memory(self, count: int) -> Tensors:
        memory = {SEATING: self.seating.expand(count, -1).clone()}
        for index, player in enumerate(self.players):
            memory |= {_named(index, name): value for name, value in player.initial_memory(count).items()}  # type: ignore[operator]
        return memory

    def seat(self, first: Tensor, seating: Tensor) -> Tensor:
        """`seating` [env, agents], with any change for the envs whose episode starts."""
        return seating

    def forward(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        team, seating = self._team, self.seat(observation["first"], memory[SEATING])
        memory, actions = memory | {SEATING: seating}, self.like.new_zeros(len(seating), self.spaces.action.size)
        for index in seating.unique().tolist():
            player, seats = self.players[index], seating == index
            assert isinstance(player, Policy)
            envs = seats.any(1).nonzero().squeeze(1)
            seen = observation | {"observation.alive": observation["observation.alive"] & seats}
            chosen, moved = player.forward(
                player.as_tensors({name: column[envs] for name, column in seen.items()}),
                {name: memory[_named(index, name)][envs] for name in self._names[index]},
                deterministic and not (index and self._others_sample),
            )
            for name, value in moved.items():
                memory[_named(index, name)] = memory[_named(index, name)].index_copy(0, envs, value)
            own = torch.cat([seats[envs].repeat_interleave(n, 1) for n in (len(team.sizes), team.num_continuous)], 1)
            actions[envs] = torch.where(own, chosen.to(actions), actions[envs])
        return actions, memory


def _named(index: int, name: str) -> str:
    return f"player{index}.{name}" if index else name
