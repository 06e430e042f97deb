"""Shuffled batches of demonstrations, prefetched by background processes."""

import itertools
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from rl_lightning import ranks
from rl_lightning.data.demonstrations.cameras import Augmentation
from rl_lightning.data.demonstrations.sampling import Mixture, Passes
from rl_lightning.data.demonstrations.table import DemonstrationTable
from rl_lightning.envs.observations import Columns
from rl_lightning.errors import RLLightningError

# Elsewhere a worker is spawned: it runs the user's script again, and shares no memory.
FORKS = sys.platform == "linux"


class _Stream(Dataset):
    """A batch depends only on its place in the stream."""

    def __init__(
        self, table: DemonstrationTable, augmentation: Augmentation, seed: int, weights: Sequence[float]
    ) -> None:
        self._table, self._augmentation, self._seed = table, augmentation, seed
        self._anchors = Mixture(table.anchors_by_dataset(), weights, seed) if weights else Passes(table.anchors, seed)

    def __getitem__(self, span: tuple[int, int]) -> Columns | RLLightningError:
        table, anchors = self._table, self._anchors[np.arange(*span)]
        try:
            batch = table.gather(anchors)
        except RLLightningError as error:
            # The DataLoader would bury the message in a worker's traceback.
            return error
        rng = np.random.default_rng([self._seed, span[0]])
        for name in table.cameras:
            self._augmentation(batch[name], table.shapes[name], rng)
        return batch


class DemonstrationLoader:
    """The ranks take turns at one stream, so no two see the same window in a pass.

    What a batch holds does not depend on `num_workers`, and its state is a place in the stream.

    Args:
        weights: Each dataset's share of the samples. Without them, every window is as likely.
    """

    def __init__(
        self,
        table: DemonstrationTable,
        augmentation: Augmentation,
        num_workers: int,
        seed: int,
        rank: int,
        weights: Sequence[float] = (),
    ) -> None:
        self.table, self._augmentation, self._num_workers = table, augmentation, num_workers
        self._rank, self._world_size, self._weights = rank, ranks.world_size(), weights
        self._batches: Iterator[Any] | None = None
        self._seed, self._drawn, self._size = seed, 0, 0

    def state_dict(self) -> dict[str, int]:
        return {"seed": self._seed, "drawn": self._drawn, "windows": len(self.table)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.close()
        self._seed, self._drawn = state["seed"], state["drawn"]
        if state["windows"] != len(self.table):
            warnings.warn(
                f"The demonstrations gave {state['windows']:,} samples, and now give {len(self.table):,}. "
                "The run continues on the new ones, so not exactly as it would have.",
                stacklevel=1,
            )

    def own_episodes(self) -> list[int]:
        return self.table.episodes[self._rank :: self._world_size]

    def sample(self, size: int) -> Columns:
        if self._batches is None or size != self._size:
            self.close()
            self._batches, self._size = self._open(size), size
        if isinstance(batch := next(self._batches), RLLightningError):
            raise batch
        self._drawn += size * self._world_size
        return batch

    def _open(self, size: int) -> Iterator[Any]:
        starts = itertools.count(self._drawn + self._rank * size, size * self._world_size)
        loader = DataLoader(
            _Stream(self.table, self._augmentation, self._seed, self._weights),
            batch_size=None,
            sampler=((start, start + size) for start in starts),
            num_workers=self._num_workers,
            multiprocessing_context="fork" if FORKS and self._num_workers else None,
            # Arrays come through a pipe. Tensors would need more /dev/shm than containers have.
            collate_fn=_unchanged,
            worker_init_fn=_ignore_stop_signals,
            # Or starting the workers would draw from the generator that training uses.
            generator=torch.Generator(),
        )
        return iter(loader)

    def close(self) -> None:
        if shut_down := getattr(self._batches, "_shutdown_workers", None):
            workers = self._batches._workers  # type: ignore[union-attr]
            shut_down()
            for worker in workers:
                worker.kill()
        self._batches = None


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_stop_signals(worker: int) -> None:
    """They are meant for the main process, which finishes its round and saves. A worker ends when that one does."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
