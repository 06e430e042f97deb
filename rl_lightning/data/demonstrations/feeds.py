"""Demonstrations as an algorithm's batches: alone, before collected steps, and among them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from rl_lightning import ranks
from rl_lightning.data.demonstrations.loader import DemonstrationLoader
from rl_lightning.data.demonstrations.source import Demonstrations
from rl_lightning.data.demonstrations.table import DemonstrationTable
from rl_lightning.data.feeds import Feed, ReplayFeed
from rl_lightning.envs.observations import Columns
from rl_lightning.errors import ConfigError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.moments import FIRST_LOOK
from rl_lightning.policies.normalizers import ObservationNormalizer

_STATISTICS_BATCH = 4096


def _as_one_env(table: DemonstrationTable) -> Columns:
    return table.columns | {"env": np.zeros(len(table.columns["valid"]), np.int64)}


def start_statistics(normalizer: ObservationNormalizer, table: DemonstrationTable) -> None:
    """From all of its small columns, and a sample of its frames."""
    normalizer.update(rows := _as_one_env(table), look=0)
    normalizer.update_changes(rows)
    for name in filter(table.cameras.__contains__, normalizer.watched):
        some = np.unique(np.linspace(0, len(rows["valid"]) - 1, FIRST_LOOK).astype(int))
        flags = {key: rows[key][some] for key in ("valid", "observation.alive") if key in rows}
        normalizer.update(flags | {name: table.cameras[name].take(some)}, look=0)


class _WithDemonstrations(Feed):
    """Running statistics start from those of the demonstrations."""

    def __init__(self, loader: DemonstrationLoader, *args: Any) -> None:
        super().__init__(*args)
        self._loader = loader
        rows = _as_one_env(loader.table)
        self.policy.texts.note(rows)
        if self.policy.normalizer.is_new:
            start_statistics(self.policy.normalizer, loader.table)
        if "reward" in rows:
            self.policy.reward_unit.update(rows, look=0)
        if self._rewards:
            self._rewards.update(rows)

    def demonstrations(self) -> Iterator[Tensors]:
        return map(self.policy.as_tensors, self._loader.table.batches(_STATISTICS_BATCH, images=False))

    def close(self) -> None:
        self._loader.close()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"demonstrations": self._loader.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "demonstrations" in state:
            self._loader.load_state_dict(state["demonstrations"])


class OfflineFeed(_WithDemonstrations):
    """A round is one update, and counts as one step however many ranks make it together."""

    def __init__(self, loader: DemonstrationLoader, batch_size: int, *args: Any) -> None:
        super().__init__(loader, *args)
        self._batch_size = batch_size

    def round_steps(self, steps: int) -> int:
        return 1

    def count_batches(self, steps: int) -> int:
        return steps

    def advance(self, steps: int, progress: float) -> Iterable[Tensors]:
        return [self.prepare(self._loader.sample(self._batch_size))]


class MixedFeed(_WithDemonstrations, ReplayFeed):
    """Rounds as in `OfflineFeed`, and then replay with a fixed share of demonstrations at the end of each batch."""

    def __init__(self, loader: DemonstrationLoader, settings: Demonstrations, *args: Any) -> None:
        super().__init__(loader, *args)
        self._offline_steps, self._prefills = settings.offline_steps, settings.prefill
        ratio = (0 if settings.prefill else 0.5) if settings.ratio is None else settings.ratio
        size = self._replay.batch_size
        self._share = min(size - 1, max(1, round(ratio * size))) if ratio else 0
        if self._prefills and (rows := len(loader.table.columns["valid"]) / ranks.world_size()) > self.buffer.capacity:
            raise ConfigError(f"The buffer cannot be prefilled with {rows:,.0f} rows. Raise its capacity.")

    def round_steps(self, steps: int) -> int:
        return 1 if steps < self._offline_steps else super().round_steps(steps)

    def count_rounds(self, start: int, end: int) -> int:
        online = max(start, min(end, self._offline_steps))
        return online - start + super().count_rounds(online, end)

    def count_batches(self, steps: int) -> int:
        return min(steps, self._offline_steps) + self._earned(steps, since=self._offline_steps)

    def why_no_update(self, steps: int) -> str:
        return "" if self._offline_steps else super().why_no_update(steps)

    def advance(self, steps: int, progress: float) -> Iterable[Tensors]:
        if steps == 0 and self._prefills and not self.buffer.num_timesteps:
            for episode in self._loader.own_episodes():
                self.buffer.add(rows := self._loader.table.rows_of(episode))
                self._text_keys |= self.policy.texts.keys_in(rows)
        if steps < self._offline_steps:
            return [self.prepare(self._loader.sample(self._replay.batch_size))]
        return super().advance(steps, progress)

    def _sample(self, size: int, progress: float) -> dict[str, Any]:
        if not self._share:
            return super()._sample(size, progress)
        own = self.policy.as_tensors(super()._sample(size - self._share, progress))
        shown = self.policy.as_tensors(self._loader.sample(self._share))
        # Whole episodes are each padded to their batch's longest, with their final row.
        time = torch.arange(max(own["valid"].shape[1], shown["valid"].shape[1]), device=own["valid"].device)
        for name, column in shown.items():
            parts = [
                p if p.shape[1] == len(time) else p[:, time.clamp(max=p.shape[1] - 1)] for p in (own[name], column)
            ]
            own[name] = torch.cat(parts)
        if "weight" in own:
            own["weight"] = F.pad(own["weight"], (0, self._share), value=1.0)
        return own

    def write_back(self, batch: Tensors, priority: torch.Tensor, columns: Tensors) -> None:
        if "index" in batch:
            own = len(batch["index"])
            super().write_back(batch, priority[:own], {name: column[:own] for name, column in columns.items()})
