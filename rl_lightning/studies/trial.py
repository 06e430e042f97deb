"""One point of a sweep, trained on each of its seeds."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from rl_lightning.studies.seed_run import SeedRun

# Optuna's steps number a seed's validations from this times the seed's place in the list.
_STEPS_PER_SEED = 1_000_000
# Trials that run to their end before any is pruned, and validations that every trial gets.
_TRIALS_BEFORE_PRUNING = 4
_VALIDATIONS_BEFORE_PRUNING = 2


class Trial:
    """Scores its seeds' validations, and compares them with other trials' in an order that no timing changes.

    Args:
        record: Optuna's trial.
        folder: Holds its config, and a run folder for each seed.
        seeds: What to train.
        score: A seed scores its `last` validation, or their `mean`.
    """

    def __init__(self, record: Any, folder: Path, seeds: Sequence[int], score: str) -> None:
        self.record, self.folder, self._averages = record, folder, score == "mean"
        self.runs = {seed: SeedRun(folder / f"seed-{seed}") for seed in seeds}
        self._reported: set[int] = set()

    def waiting(self) -> Iterator[int]:
        return (seed for seed, run in self.runs.items() if run.process is None and not run.is_done)

    @property
    def is_done(self) -> bool:
        return all(run.is_done for run in self.runs.values())

    def failure(self) -> str | None:
        for run in self.runs.values():
            if reason := run.failure():
                return f"{reason} See {run.log}"
        if self.is_done and not math.isfinite(self.score()):
            return f"It has no finite score. See the logs in {self.folder}"
        return None

    def seed_scores(self) -> list[float]:
        return [self._score(list(run.validations().values())) for run in self.runs.values()]

    def score(self) -> float:
        return fmean(self.seed_scores())

    def _score(self, values: list[float]) -> float:
        return (fmean(values) if self._averages else values[-1]) if values else math.nan

    def should_prune(self) -> bool:
        """Each validation counts as the mean of its seed's score so far and the scores of the seeds before it."""
        earlier: list[float] = []
        news = None
        for place, run in enumerate(self.runs.values()):
            is_done, values = run.is_done, list(run.validations().values())
            for index in range(len(values)):
                if (step := place * _STEPS_PER_SEED + index) not in self._reported:
                    news = fmean([*earlier, self._score(values[: index + 1])]), step
                    self.record.report(*news)
                    self._reported.add(step)
            if not is_done:
                break
            earlier.append(self._score(values))
        return news is not None and self._lags(*news)

    def _lags(self, score: float, step: int) -> bool:
        """Optuna's MedianPruner would judge the best score so far, and not the one by which trials are ranked."""
        study = self.record.study
        finished = [each for each in study.get_trials(deepcopy=False) if each.state.name == "COMPLETE"]
        others = [value for each in finished if not math.isnan(value := each.intermediate_values.get(step, math.nan))]
        if len(finished) < _TRIALS_BEFORE_PRUNING or step < _VALIDATIONS_BEFORE_PRUNING or not others:
            return False
        return not (score >= median(others) if study.direction.name == "MAXIMIZE" else score <= median(others))
