"""Figures about episodes: return, length, success, and whatever a user picks from `info`."""

from collections import deque
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from rl_lightning import ranks
from rl_lightning.envs.base import Step
from rl_lightning.envs.wrappers import REPEATED_INFOS
from rl_lightning.errors import ConfigError

REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "sum": sum,
    "mean": fmean,
    # Python's own would pass over a NaN.
    "min": np.min,
    "max": np.max,
    "last": lambda values: values[-1],
}
_SUCCESS_KEYS = ("is_success", "success")
_RECENT_EPISODES = 100


def _lookup(info: Mapping[str, Any], key: str) -> float | None:
    """A number from `info`. Dots reach into nested dicts."""
    value = info.get(key)
    if value is None:
        outer, _, inner = key.partition(".")
        return _lookup(info[outer], inner) if inner and isinstance(info.get(outer), Mapping) else None
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise ConfigError(f"info[{key!r}] is {value!r:.60}, not a number. Report one number per step.") from None


def _success(info: Mapping[str, Any]) -> float | None:
    return next((value for key in _SUCCESS_KEYS if (value := _lookup(info, key)) is not None), None)


class EpisodeFigures:
    """Follows one evaluation episode. Success is what the env reported last, unless `info_metrics` says otherwise."""

    def __init__(self, info_metrics: Mapping[str, str]) -> None:
        self._reductions = {"success": "last", **info_metrics}
        self._values: dict[str, list[float]] = {key: [] for key in self._reductions}
        self.total, self.length = 0.0, 0

    @property
    def reported(self) -> set[str]:
        return {key for key, values in self._values.items() if values}

    def add(self, reward: float, info: Mapping[str, Any]) -> None:
        self.total += reward
        self.length += 1
        for each in info.get(REPEATED_INFOS, [info]):
            for key, values in self._values.items():
                value = _success(each) if key == "success" else _lookup(each, key)
                if value is not None:
                    values.append(value)

    def summary(self) -> dict[str, float]:
        """A key that the env never reported is left out, except that its sum is 0."""
        figures = {
            key: float(REDUCTIONS[reduction](self._values[key]))
            for key, reduction in self._reductions.items()
            if self._values[key] or reduction == "sum"
        }
        return {"return": self.total, "length": self.length, **figures}


class TrainingEpisodes:
    """Follows the training envs' episodes, in raw rewards."""

    def __init__(self, num_envs: int) -> None:
        self._returns, self._lengths = np.zeros(num_envs), np.zeros(num_envs, np.int64)
        self._recent: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._unlogged = {name: [0.0, 0] for name in ("return", "length", "success")}

    @property
    def recent(self) -> list[float]:
        return list(self._recent)

    @property
    def recent_return(self) -> float | None:
        return fmean(self._recent) if self._recent else None

    def add(self, step: Step, reward: np.ndarray, valid: np.ndarray, over: np.ndarray) -> None:
        self._returns += reward * valid
        self._lengths += valid
        for index in over.nonzero()[0].tolist():
            figures = float(self._returns[index]), int(self._lengths[index]), _success(step.infos[index])
            for tally, value in zip(self._unlogged.values(), figures, strict=True):
                if value is not None:
                    tally[0] += value
                    tally[1] += 1
            self._recent.append(figures[0])
            self._returns[index] = self._lengths[index] = 0

    def abandon(self) -> None:
        self._returns[:] = self._lengths[:] = 0

    def pop_means(self) -> dict[str, float]:
        """Means over every rank's episodes that ended since the last call."""
        tallies = dict(zip(self._unlogged, ranks.total(list(self._unlogged.values())), strict=True))
        self._unlogged = {name: [0.0, 0] for name in tallies}
        return {name: float(total / count) for name, (total, count) in tallies.items() if count}

    def state_dict(self) -> dict[str, Any]:
        return {
            "returns": self._returns.copy(),
            "lengths": self._lengths.copy(),
            "recent": self._recent.copy(),
            "unlogged": {name: list(tally) for name, tally in self._unlogged.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returns = np.resize(state["returns"], len(self._returns))
        self._lengths = np.resize(state["lengths"], len(self._lengths))
        self._recent, self._unlogged = state["recent"], state["unlogged"]
