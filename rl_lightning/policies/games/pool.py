"""Opponents from the past (Berner et al., 2019, arXiv:1912.06680; Vinyals et al., 2019)."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.games.settings import Game
from rl_lightning.networks.backbones import backbones_in
from rl_lightning.plain import pack, unpack
from rl_lightning.policies.base import Policy
from rl_lightning.policies.games.match import Match

# The learner improves, so a result counts this much less for each later game against the same snapshot.
_FADING = 0.99


def shares(win_rates: np.ndarray, rule: str) -> np.ndarray:
    """How often to meet each opponent, given the learner's chance of beating it."""
    weights = {"uniform": 0 * win_rates, "hardest": (1 - win_rates) ** 2, "even": win_rates * (1 - win_rates)}[rule]
    return weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))


class Pool(Match):
    """In some episodes the learner takes one camp's seats, and a snapshot the others that it would have had.

    A snapshot is never overwritten while it is at a table, so there is a spare place beside the `pool_size` in use.

    Args:
        players, seating: As for a `Match`.
        camps: The seats that the learner takes together.
        game: The settings.
    """

    def __init__(
        self, players: Sequence[Policy], seating: Sequence[int], camps: Sequence[Sequence[int]], game: Game
    ) -> None:
        learner, self._game = players[0], game
        shared = [learner.texts, *(backbone for backbone in backbones_in(learner) if backbone.is_frozen)]
        copies = [copy.deepcopy(learner, {id(each): each for each in shared}) for _ in range(game.pool_size + 1)]
        super().__init__([*players, *(each.requires_grad_(False) for each in copies)], seating)
        self.first_snapshot = len(players)
        self.yielded = torch.nn.Buffer(self.seating.new_zeros(len(camps), len(seating), dtype=torch.bool))
        for row, seats in zip(self.yielded, camps, strict=True):
            row.copy_(self.seating == 0)[list(seats)] = False
        # The indices of the players that may be drawn, oldest first, and for each player the points and games.
        self.kept: list[int] = []
        self._results = np.zeros((len(self.players), 2))

    def add_snapshot(self, seated: Sequence[int]) -> bool:
        """Returns false if no place is free, given the players that are `seated` now."""
        places = range(self.first_snapshot, len(self.players))
        if (place := next((each for each in places if each not in self.kept and each not in seated), None)) is None:
            return False
        self.players[place].load_state_dict(self.players[0].state_dict())
        # One drawn game, so that a new snapshot is as likely to win as to lose.
        self._results[place], self.kept = (0.5, 1), [*self.kept, place][-self._game.pool_size :]
        return True

    def record(self, player: int, points: float) -> None:
        """The learner's result against a snapshot: 1, a half or 0."""
        self._results[player] = _FADING * self._results[player] + (points, 1)

    def seat(self, first: Tensor, seating: Tensor) -> Tensor:
        if not self.kept or not (count := int(first.sum())):
            return seating
        points, games = self._results[self.kept].T
        chances = torch.from_numpy(shares(points / games, self._game.pool_rule))
        drawn = torch.tensor(self.kept)[torch.multinomial(chances, count, replacement=True)].to(seating.device)
        meets = (torch.rand(count, 1, device="cpu") < self._game.pool_share).to(seating.device)
        yielded = self.yielded[torch.randint(len(self.yielded), (count,), device="cpu")] & meets
        return seating.index_put((first,), torch.where(yielded, drawn[:, None], self.seating))

    def snapshots(self) -> dict[str, Any]:
        weights = [player.state_dict() for player in self.players[self.first_snapshot :]]
        return {"weights": weights, "kept": list(self.kept), "results": pack(self._results.copy())}

    def restore(self, saved: dict[str, Any]) -> None:
        for player, weights in zip(self.players[self.first_snapshot :], saved["weights"], strict=True):
            player.load_state_dict(weights)
        self.kept, self._results = list(saved["kept"]), np.array(unpack(saved["results"]))
