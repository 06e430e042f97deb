"""Running statistics, and the scaling of observations and rewards by them."""

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning import ranks
from rl_lightning.envs import trees
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.tracing import traceable

CLIP = 10.0
_EPSILON = 1e-8


class RunningMoments:
    """Mean and variance of everything that every rank has seen (Chan et al., 1979).

    They are kept in float64 and on the host: float32 stops moving after a few thousand batches.
    """

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count, self.mean, self.variance = 0.0, np.zeros(shape), np.ones(shape)

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.variance + _EPSILON)

    def update(self, values: np.ndarray) -> None:
        """Add values [batch, *shape]."""
        offsets = values - self.mean
        local = np.full(self.mean.shape, len(values)), offsets.sum(0), np.square(offsets).sum(0)
        counts, total, squares = ranks.total(local)
        count = self.count + counts.flat[0]
        if count > self.count:
            shift = total / count
            self.variance = np.maximum((self.variance * self.count + squares) / count - np.square(shift), 0)
            self.count, self.mean = count, self.mean + shift

    def state_dict(self) -> Tensor:
        return torch.from_numpy(np.stack([np.full(self.mean.shape, self.count), self.mean, self.variance]))

    def load_state_dict(self, state: Tensor) -> None:
        counts, self.mean, self.variance = state.cpu().numpy().copy()
        self.count = float(counts.flat[0])


@traceable
class _Standardizer(nn.Module):
    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.name = name
        self.moments = RunningMoments(shape)
        self.mean = nn.Buffer(torch.zeros(shape), persistent=False)
        self.std = nn.Buffer(torch.ones(shape), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).clamp(-CLIP, CLIP)

    def refresh(self) -> None:
        self.mean.copy_(torch.from_numpy(np.array(self.moments.mean)))
        self.std.copy_(torch.from_numpy(np.array(self.moments.std)))

    def get_extra_state(self) -> Tensor:
        return self.moments.state_dict()

    def set_extra_state(self, state: Tensor) -> None:
        self.moments.load_state_dict(state)
        self.refresh()


@traceable
class ObservationNormalizer(nn.Module):
    """Standardises vector entries, if the spaces ask for it. Only `update` moves the statistics."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        entries, team = spaces.observation.entries, spaces.team
        # The agents share their statistics, as they share their network.
        own = {f"observation.{team.key(entry)}": entry for entry in team.own.entries} if team else {}
        self._standardizers = [
            _Standardizer(name, entry.shape)
            for name, entry in ({entry.name: entry for entry in entries} | own).items()
            if spaces.normalize_observations and entry.kind == "vector" and entry.dtype != bool
        ]
        self._by_agent = set(own)
        self.standardizers = nn.ModuleList(self._standardizers)

    @property
    def is_new(self) -> bool:
        return any(standardizer.moments.count == 0 for standardizer in self._standardizers)

    def moments_of(self, name: str) -> RunningMoments | None:
        return next((each.moments for each in self._standardizers if each.name == name), None)

    def start_from_bounds(self, spaces: Spaces) -> None:
        """Until there are statistics, map each value that has two bounds to [-1, 1]."""
        leaves = {trees.dotted("observation", path): leaf for path, leaf in trees.leaves(spaces.observation.space)}
        for standardizer in self._standardizers:
            moments, (low, high) = standardizer.moments, trees.bounds(leaves[standardizer.name])
            if low.shape == moments.mean.shape:
                moments.mean, moments.variance = (low + high) / 2, np.square(np.where(high > low, high - low, 2) / 2)
                standardizer.refresh()

    def forward(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        return columns | {each.name: each(columns[each.name]) for each in self._standardizers}

    def update(self, rows: Columns) -> None:
        for standardizer in self._standardizers:
            seen = rows["valid"]
            if standardizer.name in self._by_agent:
                seen = seen[:, None] & rows["observation.alive"]
            standardizer.moments.update(rows[standardizer.name][seen])
            standardizer.refresh()


class RewardNormalizer:
    """Divides rewards by the deviation of the discounted return so far (Engstrom et al., 2020)."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        self.moments = RunningMoments()
        self._gamma = gamma
        self._returns = np.zeros(num_envs)

    def update(self, rows: Columns) -> None:
        returns, seen = self._returns.tolist(), []
        steps = (rows[name][rows["valid"]].tolist() for name in ("env", "first", "reward"))
        for env, first, reward in zip(*steps, strict=True):
            returns[env] = reward if first else returns[env] * self._gamma + reward
            seen.append(returns[env])
        self._returns = np.array(returns)
        self.moments.update(np.array(seen))

    def __call__(self, reward: Tensor) -> Tensor:
        return (reward / float(self.moments.std)).clamp(-CLIP, CLIP)

    def state_dict(self) -> dict[str, Tensor]:
        return {"moments": self.moments.state_dict(), "returns": torch.tensor(self._returns)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.moments.load_state_dict(state["moments"])
        self._returns = np.resize(state["returns"].numpy(), len(self._returns))
