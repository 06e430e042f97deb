"""Reservoir sampling (Vitter, 1985, algorithm R): a uniform sample of everything ever offered."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl_lightning import checks
from rl_lightning.data.buffers.batch import Arrays, Batch
from rl_lightning.data.buffers.linked import EpisodeRing, LinkedRing, WindowRing, check_episodes
from rl_lightning.data.buffers.replay import STANDALONE_CAPACITY, ReplayBuffer, StorageUnit
from rl_lightning.data.buffers.ring import spans
from rl_lightning.data.buffers.table import Table
from rl_lightning.data.layout import Window, is_observation
from rl_lightning.errors import ConfigError


class Reservoir:
    """Equal slots of `slot_rows` rows, each holding one self-contained item.

    Windows and episodes arrive in pieces, so each env has a *stage*: a ring just large enough for one item.
    """

    def __init__(self, table: Table, slot_rows: int, schema: Arrays, storage_unit: str, window: Window | None) -> None:
        self.table = table
        self.slot_rows = slot_rows
        self.schema = schema
        self.keeps_episodes = storage_unit == "episodes"
        self.window = window
        self.sizes = np.zeros(table.capacity // slot_rows, np.int64)
        self.offered = 0
        self.stages: dict[int, LinkedRing] = {}

    @property
    def items(self) -> int:
        return min(self.offered, len(self.sizes))

    @property
    def rows(self) -> int:
        return int(self.sizes.sum())

    @property
    def filled_rows(self) -> int:
        return self.items * self.slot_rows

    @property
    def met_a_partial_episode(self) -> bool:
        return any(stage.met_a_partial_episode for stage in self.stages.values())

    def filled_tables(self) -> list[tuple[Table, int]]:
        return [
            (self.table, self.filled_rows),
            *((stage.table, stage.rows) for stage in self.stages.values()),
        ]

    def check(self, batch: Batch) -> None:
        if self.keeps_episodes:
            lengths = {env: len(stage.streams[env].waiting) for env, stage in self.stages.items()}
            limit_name = "the window's length" if self.window else "the max_item_length"
            check_episodes(batch, lengths, self.slot_rows, limit_name)
        elif batch.lengths is not None and (longest := batch.lengths.max()) > self.slot_rows:
            raise ConfigError(
                f"An item of {longest:,} timesteps is larger than the reservoir's slots of "
                f"{self.slot_rows:,}. Set max_item_length to the longest, within the capacity."
            )

    def add(self, batch: Batch, rng: np.random.Generator) -> None:
        if self.window or self.keeps_episodes:
            for at, env in enumerate(batch.envs.tolist()):
                self._stage_row(self._stage(env), batch.row(at), rng)
            return
        lengths = batch.item_lengths()
        if kept := self._offer(len(lengths), rng):
            slots, items = np.array(list(kept)), np.array(list(kept.values()))
            self.sizes[slots] = sizes = lengths[items]
            sources = spans((lengths.cumsum() - lengths)[items], sizes)
            rows = {name: values[sources] for name, values in batch.columns.items()}
            self.table.write(spans(slots * self.slot_rows, sizes), rows)

    def draw(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return rng.integers(self.items, size=n)

    def gather(self, slots: np.ndarray) -> dict[str, Any]:
        starts = slots * self.slot_rows
        if self.window:
            return self.table.take(starts[:, None] + np.arange(self.slot_rows))
        return self.table.take(spans(starts, self.sizes[slots]))

    def state_dict(self) -> dict[str, Any]:
        return {
            "slot_rows": self.slot_rows,
            "offered": self.offered,
            "sizes": torch.from_numpy(self.sizes[: self.items]),
            "stages": {
                env: {"store": stage.state_dict(), "columns": stage.table.view(stage.rows)}
                for env, stage in self.stages.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a new reservoir's bookkeeping and stages. The table is the caller's to fill."""
        self.slot_rows, self.offered = int(state["slot_rows"]), int(state["offered"])
        self.sizes = np.zeros(self.table.capacity // self.slot_rows, np.int64)
        self.sizes[: self.items] = state["sizes"].numpy(force=True)
        for env, saved in state["stages"].items():
            stage = self._stage(env)
            stage.load_state_dict(saved["store"])
            stage.table.check(saved["columns"], stage.rows)
            stage.table.load(saved["columns"])

    def _offer(self, count: int, rng: np.random.Generator) -> dict[int, int]:
        """Run the lottery for the next items, and map each slot that changes hands to its last winner."""
        kept = {}
        for item in range(count):
            self.offered += 1
            slot = self.offered - 1 if self.offered <= len(self.sizes) else int(rng.integers(self.offered))
            if slot < len(self.sizes):
                kept[slot] = item
        return kept

    def _stage(self, env: int) -> LinkedRing:
        if env not in self.stages:
            history = self.window.frame_stack - 1 if self.window else 0
            ring = EpisodeRing if self.keeps_episodes else WindowRing
            self.stages[env] = ring(Table(self.schema, self.slot_rows + history), self.window)
        return self.stages[env]

    def _stage_row(self, stage: LinkedRing, row: Batch, rng: np.random.Generator) -> None:
        complete = stage.add(row).gained
        for slot, item in self._offer(len(complete), rng).items():
            rows = stage.gather(np.array([complete[item]]))
            if self.window:
                rows = {name: values[0] for name, values in rows.items()}
            self.sizes[slot] = size = len(rows["first"])
            self.table.write(slice(slot * self.slot_rows, slot * self.slot_rows + size), rows)


class ReservoirReplayBuffer(ReplayBuffer):
    """Holds every item ever offered with equal probability, and samples uniformly with replacement.

    Args:
        capacity: The most rows (timesteps) held at once. Each item reserves the rows of the longest, so it
            holds `capacity // window.length` windows, or `capacity // max_item_length` other items. By default the
            algorithm's, or 10,000 outside training.
        storage_unit: What an item is: a row, a slice given by `seq_lens`, a whole episode, or all that one
            `add` brings. By default the algorithm's, or `timesteps` outside training.
        seed: Seeds retention and sampling. In training it is mixed with the run's seed.
        max_item_length: Rows reserved for a sequence, fragment or episode. The default is the longest item
            of the first `add`. Episodes have no default, and a window's length takes its place.
        window: Makes items windows of one env's rows. In training the algorithm sets it.
        directory: Keeps the columns in memory-mapped scratch files there.
        device: Keeps the columns on this torch device, and makes samples tensors.
    """

    _kind = "ReservoirReplayBuffer"
    can_rewrite = False

    def __init__(
        self,
        capacity: int | float | None = None,
        storage_unit: StorageUnit | None = None,
        seed: int = 0,
        *,
        max_item_length: int | None = None,
        window: Window | None = None,
        directory: str | Path | None = None,
        device: str | None = None,
    ) -> None:
        if max_item_length is not None:
            most = checks.count("A buffer's capacity", STANDALONE_CAPACITY if capacity is None else capacity)
            max_item_length = checks.count("max_item_length", max_item_length, maximum=most)
        self.max_item_length = max_item_length
        super().__init__(capacity, storage_unit, seed, window=window, directory=directory, device=device)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"max_item_length": self.max_item_length}

    def _new_store(self, schema: Arrays, longest_item: int = 1) -> Reservoir:
        held = schema
        if self.window is None:
            slot_rows = self.max_item_length or min(longest_item, self.capacity)
        else:
            slot_rows = self._rows_needed(self.window, 1)
            if (frames := self.window.frame_stack) > 1:
                held = {
                    name: like[:, None].repeat(frames, axis=1) if is_observation(name) else like
                    for name, like in schema.items()
                }
        return Reservoir(self._table(held, self.capacity), slot_rows, schema, self.storage_unit, self.window)

    def _insert(self, batch: Batch) -> None:
        self._store.add(batch, self._rng)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"max_item_length": self.max_item_length}

    def _rows_needed(self, window: Window, copies: int) -> int:
        if window.length is None:
            raise ConfigError(
                "A reservoir reserves the same room for every episode. Set the model's max_episode_steps."
            )
        return window.length

    def _check_window(self, window: Window | None, copies: int = 1) -> None:
        super()._check_window(window, copies)
        fixed = window.length if window else 1 if self.storage_unit == "timesteps" else None
        if fixed is not None and self.max_item_length not in (None, fixed):
            raise ConfigError(f"These items have a fixed length of {fixed}. Leave max_item_length unset.")

    def _check_schema(self, schema: Arrays, window: Window | None) -> None:
        super()._check_schema(schema, window)
        if self.storage_unit == "episodes" and window is None and self.max_item_length is None:
            raise ConfigError("A reservoir of episodes needs max_item_length: the rows of the longest one.")
