"""A policy against opponents, from each of its seats, on the same seeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.data.evaluation import Episode, Evaluation, summarize
from rl_lightning.data.games.results import RESULTS, points_of
from rl_lightning.envs.games.game_env import Outcome
from rl_lightning.envs.games.settings import Seats
from rl_lightning.policies.base import Policy
from rl_lightning.policies.games.match import Match

_BY_SEAT = ("return", "return_error", *RESULTS.values())


class Pairing(NamedTuple):
    """The evaluated policy is the first of the `players`, and is scored by the returns of `seats`."""

    opponent: str
    seat: str
    seats: Sequence[int]
    players: Sequence[Policy]
    seating: Sequence[int]


@dataclass
class GameEvaluation:
    """Plays `evaluation`'s episodes once for each pairing.

    Attributes:
        camps: Those whose returns are compared, to tell a win. None of that is told where there are fewer than two.
        solve: Gives the policy's exploitability, which then stands in every episode's row.
        others_sample: As for a `Match`.
    """

    evaluation: Evaluation
    pairings: Sequence[Pairing]
    camps: Seats
    solve: Callable[[Policy, bool], float] | None = None
    others_sample: bool = True

    def __len__(self) -> int:
        return len(self.pairings) * len(self.evaluation)

    def __iter__(self) -> Iterator[list[Episode]]:
        own = self.evaluation
        exact = {"exploitability": self.solve(own.policy, own.deterministic)} if self.solve else {}
        for pairing in self.pairings:
            labels = {"opponent": pairing.opponent, "seat": pairing.seat}
            for episodes in self._of(pairing):
                yield [labels | episode | exact for episode in episodes]

    def watch(self, look: Callable[[], None]) -> None:
        self._of(self.pairings[0]).watch(look)

    def _of(self, pairing: Pairing) -> Evaluation:
        match = Match(pairing.players, pairing.seating, self.others_sample)
        return replace(self.evaluation, policy=match, judge=partial(self._judge, pairing.seats))

    def _judge(self, seats: Sequence[int], last_info: Mapping[str, Any]) -> Episode:
        (returns,) = Outcome.of([last_info]).total
        points = points_of(returns, seats, self.camps.values())
        results = {name: float(points == worth) for worth, name in RESULTS.items() if len(self.camps) > 1}
        return {"return": float(returns[list(seats)].mean()), **results}

    def metric_names(self) -> list[str]:
        results = list(RESULTS.values()) * (len(self.camps) > 1)
        own = [f"{each.opponent}/{each.seat}/{name}" for each in self.pairings for name in (*_BY_SEAT[:2], *results)]
        return [*results, *["exploitability"] * bool(self.solve), *own]


def summarize_by_seat(episodes: list[Episode]) -> dict[str, float]:
    """For episodes in the order of opponent and seat: `OPPONENT/SEAT/NAME`. The error is that of the mean."""
    means: dict[str, float] = {}
    for (opponent, seat), group in groupby(episodes, lambda each: (each.get("opponent"), each.get("seat"))):
        if opponent is not None:
            own = summarize(played := list(group))
            own["return_error"] = own["return_std"] / float(np.sqrt(max(1, len(played) - 1)))
            means |= {f"{opponent}/{seat}/{name}": own[name] for name in _BY_SEAT if name in own}
    return means
