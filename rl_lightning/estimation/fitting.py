"""The supervised loop that fits a network to logs."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from tqdm import tqdm

from rl_lightning.algorithms.schedules import remaining
from rl_lightning.data.demonstrations.cameras import Augmentation
from rl_lightning.data.demonstrations.feeds import start_statistics
from rl_lightning.data.demonstrations.loader import DemonstrationLoader
from rl_lightning.data.demonstrations.table import DemonstrationTable
from rl_lightning.envs.spaces import Spaces
from rl_lightning.estimation.proposals import BATCH
from rl_lightning.networks.encoders import ObservationEncoder, Tensors
from rl_lightning.networks.layers import MLP
from rl_lightning.optim.update import Loss, Update
from rl_lightning.policies.base import Policy
from rl_lightning.policies.cloned import standardized


class Features(nn.Module):
    """Observations [batch] to an MLP's outputs beside its inputs: [batch, size].

    On a one-hot state, a layer that reads these holds a table. The MLP alone blurs small gaps between actions.
    """

    def __init__(self, spaces: Spaces, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.inputs = ObservationEncoder(spaces, hidden_sizes=())
        self.mlp = MLP(self.inputs.size, hidden_sizes, "relu")
        self.size = self.inputs.size + self.mlp.size

    def forward(self, rows: Tensors) -> Tensor:
        inputs = self.inputs(rows)
        return torch.cat([inputs, self.mlp(inputs)], -1)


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
        preparer = Policy(standardized(self.table.spaces))
        start_statistics(preparer.normalizer, self.table)
        return preparer.to(self.device)

    def encoder(self) -> Features:
        return Features(self.table.spaces, self.hidden_sizes)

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
