"""Validation and test on demonstrations that training never sees."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_lightning import randomness, ranks
from rl_lightning.data.demonstrations.joining import origin
from rl_lightning.data.demonstrations.table import DemonstrationTable
from rl_lightning.data.evaluation import Episode
from rl_lightning.envs.observations import Columns
from rl_lightning.networks.encoders import Tensors

Loss = Callable[[Tensors], torch.Tensor]


class HeldOutEpisodes(NamedTuple):
    """One batch of the loader: an episode, or as many short ones as fit a batch. A rank that has run out gets none."""

    numbers: list[int]
    source: "HeldOut"

    def score(self, loss: Loss, device: torch.device) -> list[Episode]:
        """The mean loss over each episode's windows. Its random draws are the same every time."""
        with randomness.forked(device):
            means = self._together(loss) or [self._alone(loss, number) for number in self.numbers]
        return [self.source.label(number) | {"loss": mean} for number, mean in zip(self.numbers, means, strict=True)]

    def _together(self, loss: Loss) -> list[float]:
        """In one pass, if the loss has a value for each sample."""
        if len(self.numbers) < 2:
            return []
        randomness.seed_globals(origin(self.numbers[0])[1])
        anchors = list(map(self.source.table.anchors_of, self.numbers))
        losses = loss(self.source.prepare(self.source.table.gather(np.concatenate(anchors))))
        return [float(each.mean()) for each in losses.cpu().split(list(map(len, anchors)))] if losses.ndim else []

    def _alone(self, loss: Loss, number: int) -> float:
        randomness.seed_globals(origin(number)[1])
        batches = map(self.source.prepare, self.source.table.batches(self.source.batch_size, number))
        sums = [(len(batch["valid"]), float(loss(batch).mean())) for batch in batches]
        return sum(count * mean for count, mean in sums) / sum(count for count, _ in sums)


@dataclass
class HeldOut:
    """The ranks share out the episodes. `names` are the datasets', if there are several."""

    table: DemonstrationTable
    batch_size: int
    prepare: Callable[[Columns], Tensors]
    rank: int
    names: Sequence[str] = ()

    def label(self, number: int) -> dict[str, Any]:
        dataset, episode = origin(number)
        return ({"dataset": self.names[dataset]} if self.names else {}) | {"episode": episode}

    @cached_property
    def _groups(self) -> list[list[int]]:
        groups: list[list[int]] = []
        room = 0
        for number in self.table.episodes:
            if (size := len(self.table.anchors_of(number))) > room:
                groups.append([])
                room = self.batch_size
            groups[-1].append(number)
            room -= size
        return groups

    def __len__(self) -> int:
        return math.ceil(len(self._groups) / ranks.world_size())

    def __iter__(self) -> Iterator[HeldOutEpisodes]:
        own = self._groups[self.rank :: ranks.world_size()]
        return (HeldOutEpisodes(numbers, self) for numbers in own + [[]] * (len(self) - len(own)))
