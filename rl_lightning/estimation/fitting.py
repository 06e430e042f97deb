"""The supervised loop that fits a network to logs."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn
from tqdm import tqdm

from rl_lightning.algorithms.schedules import remaining
from rl_lightning.data.demonstrations.cameras import Augmentation
from rl_lightning.data.demonstrations.loader import DemonstrationLoader
from rl_lightning.data.demonstrations.table import DemonstrationTable
from rl_lightning.estimation.proposals import BATCH
from rl_lightning.networks.encoders import ObservationEncoder, Tensors
from rl_lightning.optim.update import Loss, Update
from rl_lightning.policies.base import Policy


@dataclass
class Fitter:
    """Its batches are transitions [batch, 2], standardised by the logs' own statistics and not by any policy's."""

    table: DemonstrationTable
    hidden_sizes: Sequence[int]
    batch_size: int
    lr: float
    seed: int
    device: str | torch.device

    @cached_property
    def _preparer(self) -> Policy:
        preparer = Policy(replace(self.table.spaces, normalize_observations=True))
        preparer.normalizer.update(self.table.columns)
        return preparer.to(self.device)

    def encoder(self) -> ObservationEncoder:
        return ObservationEncoder(self.table.spaces, hidden_sizes=self.hidden_sizes)

    def steps(self, name: str, network: nn.Module, loss: Loss, updates: int) -> Iterator[int]:
        """Yields the count after each update. The learning rate falls to zero, which averages out the noise."""
        optimizer = torch.optim.Adam(network.to(self.device).parameters(), self.lr, fused=True)
        update = Update(name, loss, optimizer)
        with closing(DemonstrationLoader(self.table, Augmentation(0, 0), 0, self.seed, 0)) as loader:
            for done in tqdm(range(updates), f"Fitting the {name}", leave=False, disable=None):
                optimizer.param_groups[0]["lr"] = self.lr * remaining("cosine", done / updates)
                update(self._preparer.prepare_batch(loader.sample(self.batch_size)))
                yield done + 1
        update.check_finite(updates)

    def every_transition(self) -> Iterator[Tensors]:
        return map(self._preparer.prepare_batch, self.table.batches(BATCH))
