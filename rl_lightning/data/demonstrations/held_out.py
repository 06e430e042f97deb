"""Validation and test on demonstrations that training never sees."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rl_lightning import randomness, ranks
from rl_lightning.data.demonstrations.table import DemonstrationTable
from rl_lightning.data.evaluation import Episode
from rl_lightning.envs.observations import Columns
from rl_lightning.networks.encoders import Tensors


class HeldOutEpisode(NamedTuple):
    """One batch of the loader. A rank that has run out of episodes gets one with no number."""

    number: int | None
    batches: Iterator[Tensors]

    def score(self, loss: Callable[[Tensors], torch.Tensor], device: torch.device) -> list[Episode]:
        """The mean loss over the episode's windows. Its random draws are the same every time."""
        if self.number is None:
            return []
        with randomness.forked(device):
            randomness.seed_globals(self.number)
            sums = [(len(batch["valid"]), float(loss(batch))) for batch in self.batches]
        return [{"episode": self.number, "loss": sum(n * mean for n, mean in sums) / sum(n for n, _ in sums)}]


@dataclass
class HeldOut:
    """The ranks share out the episodes."""

    table: DemonstrationTable
    batch_size: int
    prepare: Callable[[Columns], Tensors]
    rank: int

    def __len__(self) -> int:
        return math.ceil(len(self.table.episodes) / ranks.world_size())

    def __iter__(self) -> Iterator[HeldOutEpisode]:
        own = self.table.episodes[self.rank :: ranks.world_size()]
        for number in own:
            yield HeldOutEpisode(number, map(self.prepare, self.table.batches(self.batch_size, number)))
        if len(own) < len(self):
            yield HeldOutEpisode(None, iter(()))
