"""Standardises observations by running statistics: every value of an entry, or those far from unit scale."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning import ranks
from rl_lightning.envs import trees
from rl_lightning.envs.observations import Columns, Entry, has_channels_last
from rl_lightning.envs.relative import moving_entries
from rl_lightning.envs.spaces import Spaces
from rl_lightning.flags import any_set
from rl_lightning.policies.moments import CLIP, FIRST_LOOK, Digest, RunningMoments, RunningScale
from rl_lightning.policies.relative import Points
from rl_lightning.tracing import look_again, traceable
from rl_lightning.transfers import fetch, fill

# A value is far from unit scale if it is larger than this, or varies by less than that.
_LARGE, _SMALL = 30.0, 0.01
# These suffice beside a value that is far, which is likely to be in the same units.
_LARGISH, _SMALLISH = 10.0, 0.1
# A largish value is far too if it varies by less than this share of its size, as a room's temperature does.
_OFF_CENTRE = 0.2
# Far by any standard, so that it needs no second look.
_HUGE = 100.0
# Until the first look is over, values are cut here, so that the first actions are not wild.
_SWAMPING = 1000.0
# Relative to a value's size, anything less is float32 rounding.
_ROUNDING = 1e-6


@traceable
class _Standardizer(RunningScale):
    """Has statistics for each value of a vector, or each channel of a grid."""

    is_active = True

    def __init__(self, name: str, entry: Entry) -> None:
        shape = entry.shape
        if entry.kind == "grid":
            channel = None if len(shape) == 2 else len(shape) - (1 if has_channels_last(shape) else 3)
            shape = tuple(size if axis == channel else 1 for axis, size in enumerate(shape))
        super().__init__(shape)
        self.name, self._chosen = name, np.ones(shape, bool)
        self._pooled = [axis + 1 for axis, size in enumerate(shape) if size != entry.shape[axis]]

    @property
    def chosen(self) -> np.ndarray:
        """Which of them it standardises."""
        return self._chosen

    @property
    def is_new(self) -> bool:
        """Its scaling is still provisional."""
        return self.moments.count == 0

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).clamp(-CLIP, CLIP)

    def update(self, values: np.ndarray, seen: np.ndarray, look: int, weight: float = 1) -> None:
        """Add those of the values [..., *entry shape] that are `seen` [...], each `weight` times."""
        self.moments.update(self._samples(values[seen]), weight)
        self.refresh()

    def _samples(self, values: np.ndarray) -> np.ndarray:
        if not self._pooled:
            return values
        return np.moveaxis(values, self._pooled, range(len(self._pooled))).reshape(-1, *self._chosen.shape)


@traceable
class _UnclippedStandardizer(_Standardizer):
    """(x − mean) / (std + 0.01). The sum keeps a value that has hardly moved from exploding, as a cut would."""

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / (self.std + _SMALL)


@traceable
class _FarStandardizer(_Standardizer):
    """Chooses the values that its first look finds far from unit scale, and later any that has become huge.

    A choice is never taken back. While it has made none, it only watches for a huge value.
    """

    def __init__(self, name: str, entry: Entry) -> None:
        super().__init__(name, entry)
        self._chosen, self._is_settled, self.is_active = ~self._chosen, False, True
        self._samples_per_row, self._may_be_small = math.prod(entry.shape) / self._chosen.size, entry.dtype.kind == "f"
        self.high = nn.Buffer(torch.full_like(self.std, _SWAMPING), persistent=False)

    @property
    def is_new(self) -> bool:
        return not self._is_settled

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).clamp(-self.high, self.high)

    def update(self, values: np.ndarray, seen: np.ndarray, look: int, weight: float = 1) -> None:
        moments = self.moments
        if not self.is_active:
            rows, huge = ranks.sums(weight * int(np.count_nonzero(seen)), any_set(abs(values) > _HUGE))
            if not huge:
                # The first look stands for these rows too, so that one wild reading chooses nothing.
                moments.count += rows * self._samples_per_row
                return
        moments.update(self._samples(values[seen]), weight)
        size = np.hypot(moments.mean, np.sqrt(moments.variance))
        self._chosen = self._chosen | (size > _HUGE)
        if not self._is_settled and moments.count >= max(1, look) * self._samples_per_row:
            spread = np.where((self._spread() > 0) & self._may_be_small, self._spread(), np.inf)
            is_off_centre = (size > _LARGISH) & (np.sqrt(moments.variance) < _OFF_CENTRE * size)
            if ((size > _LARGE) | (spread < _SMALL) | is_off_centre).any():
                self._chosen = self._chosen | (size > _LARGISH) | (spread < _SMALLISH)
            self._is_settled = True
        self.refresh()

    def _spread(self) -> np.ndarray:
        """The deviation, or the magnitude of a value that has not moved."""
        magnitude, deviation = np.abs(self.moments.mean), np.sqrt(self.moments.variance)
        return np.where(deviation > _ROUNDING * magnitude, deviation, magnitude)

    def refresh(self) -> None:
        chosen = self._chosen
        if (is_active := bool(chosen.any()) or not self._is_settled) != self.is_active:
            self.is_active = is_active
            look_again()
        free = np.finfo(np.float32).max if self._is_settled else _SWAMPING
        fill(self.mean, np.where(chosen, self.moments.mean, 0))
        fill(self.std, np.where(chosen, self._spread(), 1))
        fill(self.high, np.where(chosen, CLIP, free))

    def get_extra_state(self) -> Tensor:
        choices = np.stack([self._chosen, np.full_like(self._chosen, self._is_settled)])
        return torch.cat([super().get_extra_state(), torch.from_numpy(choices).double()])

    def set_extra_state(self, state: Tensor) -> None:
        chosen, settled = state[-2:].cpu().numpy().astype(bool)
        self._chosen, self._is_settled = np.array(chosen), bool(settled.all())
        super().set_extra_state(state[:-2])


@traceable
class _Changes(_Standardizer):
    """Standardises how a vector changes in a step."""

    def replace_past(self, raw: Tensor, shown: Tensor) -> Tensor:
        """For frames [..., frames, *entry shape]: the changes between the `raw` ones, and then the last `shown`."""
        axis = -1 - self.mean.ndim
        return torch.cat([self(raw.diff(dim=axis)), shown.narrow(axis, raw.shape[axis] - 1, 1)], axis)


@traceable
class ObservationNormalizer(nn.Module):
    """Shows entries as `Spaces.relative` and `normalize_observations` ask. Only its updates move the statistics."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        entries, team = spaces.observation.entries, spaces.team
        # The agents share their statistics, as they share their network.
        own = {f"observation.{team.key(entry)}": entry for entry in team.own.entries} if team else {}
        self._standardizers = [
            {True: _Standardizer, "auto": _FarStandardizer, "unclipped": _UnclippedStandardizer}[mode](name, entry)
            for name, entry in ({entry.name: entry for entry in entries} | own).items()
            if (mode := spaces.normalization_of(name, entry))
        ]
        self._by_agent = set(own)
        self.standardizers = nn.ModuleList(self._standardizers)
        self.measure_points = Points(spaces)
        moving = moving_entries(spaces.observation) if spaces.relative.frame_differences else []
        self._changes = [_Changes(entry.name, entry) for entry in moving]
        self.changes = nn.ModuleList(self._changes)

    @property
    def is_new(self) -> bool:
        return any(standardizer.is_new for standardizer in self._standardizers + self._changes)

    @property
    def watched(self) -> list[str]:
        """The columns that `update` reads."""
        return [each.name for each in self._standardizers]

    @property
    def chosen(self) -> dict[str, np.ndarray]:
        """For each column that is scaled, which of its values or channels are."""
        return {each.name: each.chosen for each in self._standardizers if each.chosen.any()}

    def moments_of(self, name: str) -> RunningMoments | None:
        return next((each.moments for each in self._standardizers if each.name == name and each.chosen.any()), None)

    def start_from_bounds(self, spaces: Spaces) -> None:
        """Until there are statistics, map each value that has two bounds to [-1, 1]."""
        leaves = {trees.dotted("observation", path): leaf for path, leaf in trees.leaves(spaces.observation.space)}
        for standardizer in self._standardizers:
            moments, (low, high) = standardizer.moments, trees.bounds(leaves[standardizer.name])
            if low.shape == moments.mean.shape:
                moments.mean, moments.variance = (low + high) / 2, np.square(np.where(high > low, high - low, 2) / 2)
                standardizer.refresh()

    def forward(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        active = [each for each in self._standardizers if each.is_active and each.name in columns]
        shown = self.measure_points(columns)
        if not (active or self._changes):
            return shown
        shown = shown | {each.name: each(shown[each.name]) for each in active}
        for each in self._changes:
            if each.name in columns:
                shown[each.name] = each.replace_past(columns[each.name], shown[each.name])
        return shown

    def update(self, rows: Columns, look: int = FIRST_LOOK, digests: Mapping[str, Digest] | None = None) -> None:
        """Add the `valid` rows of the columns that are there. `auto` decides once it has seen `look` of them.

        A column that has one of the `digests` is not read.
        """
        rows = self.measure_points(rows)
        for standardizer in self._standardizers:
            seen = rows["valid"]
            if standardizer.name in self._by_agent:
                seen = seen[:, None] & rows["observation.alive"]
            if digests and (digest := digests.get(standardizer.name)):
                standardizer.update(digest.stand_ins(), np.ones(2, bool), look, digest.rows / 2)
            elif standardizer.name in rows:
                standardizer.update(rows[standardizer.name], seen, look)

    def update_changes(self, *tables: Columns) -> None:
        """Add the change from each `valid` row to its env's next one, which the tables must have too."""
        names = ["env", "valid", *(each.name for each in self._changes)]
        parts = [fetch({name: table[name] for name in names}) for table in tables]
        rows = {name: np.concatenate([part[name] for part in parts]) for name in names}
        order = np.argsort(rows["env"], kind="stable")
        for each in self._changes:
            each.update(np.diff(rows[each.name][order], axis=0), rows["valid"][order[:-1]], look=0)
