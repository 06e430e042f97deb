"""Whole training episodes with their infos, for whoever listens."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_lightning.envs.base import Step
from rl_lightning.envs.journal import MAX_JOURNAL_STEPS


@dataclass(frozen=True)
class TrainingEpisode:
    """What `on_episode_end` gets.

    Attributes:
        env: Which of this rank's envs played it.
        figures: Its `return` in raw rewards, its `length`, and any `success` and `info_metrics`.
        terminated: It ended by itself, and not at a time limit.
        infos: A shallow copy of each step's info, up to the last 100,000.
    """

    env: int
    figures: dict[str, float]
    terminated: bool
    infos: list[Mapping[str, Any]]


class EpisodeLog:
    """It needs no state, since a resume replays the open episodes' steps through `add`."""

    def __init__(self, num_envs: int) -> None:
        self._infos: list[deque[Mapping[str, Any]]] = [deque(maxlen=MAX_JOURNAL_STEPS) for _ in range(num_envs)]
        self._finished: list[TrainingEpisode] = []

    def add(self, step: Step, active: np.ndarray) -> None:
        for env in np.flatnonzero(np.broadcast_to(active, len(self._infos))).tolist():
            self._infos[env].append(dict(step.infos[env]))

    def finish(self, env: int, figures: dict[str, float], terminated: bool) -> None:
        # What came before the episode's first step was replayed, or was cut short.
        infos = list(self._infos[env])[-int(figures["length"]) :]
        self._infos[env].clear()
        self._finished.append(TrainingEpisode(env, figures, terminated, infos))

    def pop_finished(self) -> list[TrainingEpisode]:
        finished, self._finished = self._finished, []
        return finished
