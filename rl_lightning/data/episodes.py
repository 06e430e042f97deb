"""Figures about episodes: return, length, success, and whatever a user picks from `info`."""

import operator
from collections import deque
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from rl_lightning import ranks
from rl_lightning.data.episode_log import EpisodeLog
from rl_lightning.envs.answers import as_numbers
from rl_lightning.envs.base import Step
from rl_lightning.envs.infos import BatchedInfos
from rl_lightning.envs.wrappers import REPEATED_INFOS
from rl_lightning.errors import ConfigError, EnvError

# Each joins a step's value to those before it.
REDUCTIONS: dict[str, Callable[[float, float], float]] = {
    "sum": operator.add,
    "mean": operator.add,
    # Python's own would pass over a NaN.
    "min": lambda old, new: old if old < new or old != old else new,
    "max": lambda old, new: old if old > new or old != old else new,
    "last": lambda old, new: new,
}
# Gymnasium's name, Meta-World's and SMAC's.
_SUCCESS_KEYS = ("is_success", "success", "battle_won")
_RECENT_EPISODES = 100

# For each key that an episode has reported, its values so far reduced to one, and their count.
Tallies = dict[str, tuple[float, int]]


def _lookup(info: Mapping[str, Any], key: str) -> float | None:
    """A number from `info`. Dots reach into nested dicts."""
    value = info.get(key)
    if value is None:
        outer, _, inner = key.partition(".")
        return _lookup(info[outer], inner) if inner and isinstance(info.get(outer), Mapping) else None
    try:
        return float(value if isinstance(value, float | int) else as_numbers(key, value).item())
    except (EnvError, ValueError):
        raise ConfigError(f"info[{key!r}] is {value!r:.60}, not a number. Report one number per step.") from None


def _success(info: Mapping[str, Any]) -> float | None:
    """Of several criteria, robomimic's overall `task` counts. A form that is not known is passed over."""
    for key in _SUCCESS_KEYS:
        if key in info:
            value = info[key]
            if isinstance(value, float | int | np.floating | np.bool_):
                return float(value)
            try:
                return float(as_numbers(key, value.get("task") if isinstance(value, Mapping) else value).item())
            except (EnvError, ValueError):
                continue
    return None


class InfoFigures:
    """Reduces an episode's infos. Success is what the env reported last, unless `info_metrics` says otherwise.

    Attributes:
        keys: An info that has none of these has nothing to add.
    """

    def __init__(self, info_metrics: Mapping[str, str]) -> None:
        self.reductions = {"success": "last", **info_metrics}
        self.keys = {REPEATED_INFOS, *_SUCCESS_KEYS, *info_metrics, *(key.partition(".")[0] for key in info_metrics)}

    def add(self, tallies: Tallies, info: Mapping[str, Any]) -> None:
        for each in info.get(REPEATED_INFOS, (info,)):
            for key, reduction in self.reductions.items():
                if (value := _success(each) if key == "success" else _lookup(each, key)) is not None:
                    old, count = tallies.get(key, (value, 0))
                    tallies[key] = REDUCTIONS[reduction](old, value) if count else value, count + 1

    def summary(self, tallies: Tallies) -> dict[str, float]:
        """A key that the episode never reported is left out, except that its sum is 0."""
        found = {key: tallies.get(key, (0.0, 0)) for key in self.reductions}
        return {
            key: value / count if self.reductions[key] == "mean" else value
            for key, (value, count) in found.items()
            if count or self.reductions[key] == "sum"
        }


class EpisodeFigures:
    """Follows one evaluation episode."""

    def __init__(self, info_metrics: Mapping[str, str]) -> None:
        self._figures, self._tallies = InfoFigures(info_metrics), Tallies()
        self.total, self.length = 0.0, 0

    @property
    def reported(self) -> set[str]:
        return set(self._tallies)

    def add(self, reward: float, info: Mapping[str, Any]) -> None:
        self.total += reward
        self.length += 1
        self._figures.add(self._tallies, info)

    def summary(self) -> dict[str, float]:
        return {"return": self.total, "length": self.length, **self._figures.summary(self._tallies)}


class TrainingEpisodes:
    """Follows the training envs' episodes, in raw rewards. Their figures mean what those of an evaluation do."""

    # Set for as long as anyone listens for whole episodes.
    log: EpisodeLog | None = None

    def __init__(self, num_envs: int, info_metrics: Mapping[str, str] | None = None) -> None:
        self._figures = InfoFigures(info_metrics or {})
        # By env, for the open episodes that have reported anything.
        self._tallies: dict[int, Tallies] = {}
        self._reported = ["return", "length"]
        self._returns, self._lengths = np.zeros(num_envs), np.zeros(num_envs, np.int64)
        self._recent: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._unlogged = {name: [0.0, 0] for name in (*self._reported, *self._figures.reductions)}

    @property
    def recent(self) -> list[float]:
        return list(self._recent)

    @property
    def recent_return(self) -> float | None:
        return fmean(self._recent) if self._recent else None

    def add(self, step: Step, reward: np.ndarray, valid: np.ndarray, over: np.ndarray) -> None:
        self._returns += reward * valid
        self._lengths += valid
        if self.log:
            self.log.add(step, valid)
        figures = self._figures
        infos = step.infos.only(figures.keys) if type(step.infos) is BatchedInfos else step.infos
        if any(infos):
            for index, info in enumerate(infos):
                if not figures.keys.isdisjoint(info) and valid[index]:
                    figures.add(self._tallies.setdefault(index, {}), info)
        for index in over.nonzero()[0].tolist():
            episode = {"return": float(self._returns[index]), "length": int(self._lengths[index]), "success": 0.0}
            if (tallies := self._tallies.pop(index, {})) or len(figures.reductions) > 1:
                self._reported = list(dict.fromkeys((*self._reported, *tallies)))
                episode |= figures.summary(tallies)
            for name, value in episode.items():
                self._unlogged[name][0] += value
                self._unlogged[name][1] += 1
            self._recent.append(episode["return"])
            if self.log:
                known = {name: value for name, value in episode.items() if name != "success" or name in self._reported}
                self.log.finish(index, known, bool(step.terminated[index]))
            self._returns[index] = self._lengths[index] = 0

    def abandon(self) -> None:
        self._returns[:] = self._lengths[:] = 0
        self._tallies = {}

    def pop_means(self) -> dict[str, float]:
        """Means over every rank's episodes that ended since the last call, of the figures that an env ever gave."""
        rows = [[*tally, name in self._reported] for name, tally in self._unlogged.items()]
        totals = dict(zip(self._unlogged, ranks.total(rows), strict=True))
        self._unlogged = {name: [0.0, 0] for name in totals}
        return {
            name: float(total / count) for name, (total, count, is_reported) in totals.items() if count and is_reported
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "returns": self._returns.copy(),
            "lengths": self._lengths.copy(),
            "recent": self._recent.copy(),
            "unlogged": {name: list(tally) for name, tally in self._unlogged.items()},
            "tallies": {index: dict(own) for index, own in self._tallies.items()},
            "reported": self._reported,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returns = np.resize(state["returns"], len(self._returns))
        self._lengths = np.resize(state["lengths"], len(self._lengths))
        self._recent, self._tallies = state["recent"], state.get("tallies", {})
        self._unlogged = {name: state["unlogged"].get(name, [0.0, 0]) for name in self._unlogged}
        self._reported = state.get("reported") or [
            "return",
            "length",
            *["success"] * bool(self._unlogged["success"][1]),
        ]
