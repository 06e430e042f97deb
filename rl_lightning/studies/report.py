"""Groups of runs compared: a table per task and across tasks, and learning curves."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.runtime.folder import BEST, LAST
from rl_lightning.runtime.identity import BASELINE
from rl_lightning.studies.chart import draw_curves
from rl_lightning.studies.groups import Group
from rl_lightning.studies.runs import Run, Scoring
from rl_lightning.studies.statistics import CONFIDENCE, estimate, estimate_curve
from rl_lightning.tables import csv_text, markdown_text

ALL_TASKS = "all tasks"


@dataclass
class Row:
    """`seeds` were scored. `unfinished` ones are running, stopped or pruned, and `unscored` ones lack this score."""

    task: str
    method: str
    iqm: float
    low: float
    high: float
    seeds: int
    failed: int
    unfinished: int
    scored: str
    unscored: int


class Report:
    """Scores every seed of a row in the same way.

    Args:
        groups: What to compare.
        metric: A figure of validation and test, such as `return`.
        stage: `test` for a row for each kind of test, or `val` for each run's final validation. `auto` is `test` if
            every finished run has one of its best or last weights on its own task.
        ranges: By task, the scores that count as 0 and 1 across tasks. By default its lowest and highest seed.
    """

    def __init__(self, groups: list[Group], metric: str, stage: str, ranges: Mapping[str, Sequence[float]]) -> None:
        finished = [run for group in groups for run in group.finished]
        self.groups, self.metric = groups, metric
        is_tested = all(run.is_baseline or run.tests.keys() & {Scoring(BEST), Scoring(LAST)} for run in finished)
        self.uses_test = stage == "test" or (stage == "auto" and is_tested)
        self.tasks = list(dict.fromkeys(group.task for group in groups))
        if finished and not any(map(self._scores, finished)):
            wanted = f"{'test' if self.uses_test else 'val'}/{metric}"
            raise ConfigError(f"None of the {len(finished)} finished runs has {wanted}. Check --metric and --stage.")
        for task, pair in ranges.items():
            if task not in self.tasks:
                raise ConfigError(f"ranges names {task!r}, which no run has.{did_you_mean(task, self.tasks)}")
            if len(pair) != 2 or pair[0] == pair[1]:
                raise ConfigError(f"The range of {task} must be two different scores, such as [0, 500].")
        self.rows: list[Row] = []
        on_task: dict[str, list[float]] = defaultdict(list)
        of_method: dict[tuple[str, Scoring], list[tuple[Group, list[float]]]] = defaultdict(list)
        for group in groups:
            for scoring, scores in self._samples(group).items():
                task = f"{group.task}, tested with {scoring.changes}" if scoring.changes else group.task
                self.rows.append(self._row(task, scoring, [group], [np.array(scores)]))
                if scores and not scoring.changes:
                    on_task[group.task] += scores
                    of_method[group.method, scoring].append((group, scores))
        spans = {task: (min(on_task[task], default=0), max(on_task[task], default=0)) for task in self.tasks}
        self._ranges = {task: ranges.get(task) or span for task, span in spans.items()}
        for (_, scoring), parts in of_method.items():
            if 1 < len(parts) == len(self.tasks):
                strata = [self._normalised(group.task, np.array(scores)) for group, scores in parts]
                self.rows.append(self._row(ALL_TASKS, scoring, [group for group, _ in parts], strata))

    def _scores(self, run: Run) -> dict[Scoring, float]:
        validated = {Scoring(LAST): run.curve[max(run.curve)]} if run.curve else {}
        scores = run.tests if self.uses_test or run.is_baseline else validated
        return {key: score for key, score in scores.items() if math.isfinite(score)}

    def _samples(self, group: Group) -> dict[Scoring, list[float]]:
        """A group with no score on its own task has an empty sample there."""
        samples = defaultdict(list)
        for run in group.finished:
            for scoring, score in self._scores(run).items():
                samples[scoring].append(score)
        empty: dict[Scoring, list[float]] = {Scoring(""): []} if all(each.changes for each in samples) else {}
        return empty | dict(sorted(samples.items(), key=lambda item: item[0][::-1]))

    def _row(self, task: str, scoring: Scoring, groups: list[Group], strata: list[np.ndarray]) -> Row:
        seeds, finished = sum(map(len, strata)), sum(len(group.finished) for group in groups)
        failed, total = sum(group.failed for group in groups), sum(len(group.runs) for group in groups)
        iqm, low, high = map(float, estimate(*strata)) if seeds else [math.nan] * 3
        is_test = self.uses_test or scoring.weights == BASELINE
        scored = f"{'test' if is_test else 'validation'} of {scoring.weights}" if seeds else ""
        return Row(
            task, groups[0].method, iqm, low, high, seeds, failed, total - finished - failed, scored, finished - seeds
        )

    def _normalised(self, task: str, scores: np.ndarray) -> np.ndarray:
        low, high = self._ranges[task]
        return np.ones_like(scores) if low == high else (scores - low) / (high - low)

    def markdown(self) -> str:
        lines = [
            f"| Task | Method | IQM of {markdown_text(self.metric)} | {CONFIDENCE:.0%} interval "
            "| Seeds | Failed | Unfinished | Scored | Unscored |",
            "|---" * 9 + "|",
        ]
        for row in self.rows:
            interval = "" if math.isnan(row.low) else f"{row.low:.4g} to {row.high:.4g}"
            cells = [row.task, row.method, f"{row.iqm:.4g}" if row.seeds else "", interval, *astuple(row)[5:]]
            lines.append("| " + " | ".join(map(markdown_text, cells)) + " |")
        notes = ["IQM is the mean of the middle half of the seeds. Its interval is a percentile bootstrap over seeds."]
        if any(0 < row.seeds < 5 for row in self.rows):
            notes.append("With fewer than five seeds, an interval is likely to be too narrow.")
        if any(row.task == ALL_TASKS for row in self.rows):
            spans = "; ".join(f"{low:.4g} to {high:.4g} on {task}" for task, (low, high) in self._ranges.items())
            notes.append(f"Across tasks, each has its own settings, and 0 to 1 stands for {markdown_text(spans)}.")
        elif len(self.tasks) > 1:
            notes.append("No method has scores on every task, so there is no row across tasks.")
        return "\n".join([*lines, "", *notes]) + "\n"

    def _level(self, run: Run, task: str) -> dict[int, float]:
        """A baseline's test score, as a line across the task's curves."""
        if (score := run.tests.get(Scoring(BASELINE))) is None:
            return {}
        steps = [step for group in self.groups if group.task == task for each in group.finished for step in each.curve]
        return dict.fromkeys([0, max(steps, default=0)], score)

    def write(self, folder: Path) -> None:
        """report.md, scores.csv, curves.csv and curves.png."""
        curves: dict[str, dict[str, Any]] = {task: {} for task in self.tasks}
        for group in self.groups:
            seeds = [line for run in group.finished if (line := run.curve or self._level(run, group.task))]
            if seeds and len((curve := estimate_curve(seeds))[0]):
                curves[group.task][group.method] = curve
        points = [
            (task, method, int(step), *values)
            for task, methods in curves.items()
            for method, (steps, curve) in methods.items()
            for step, *values in zip(steps, *curve, strict=True)
        ]
        folder.mkdir(parents=True, exist_ok=True)
        _write_csv(folder / "scores.csv", [each.name for each in fields(Row)], list(map(astuple, self.rows)))
        _write_csv(folder / "curves.csv", ["task", "method", "step", "iqm", "low", "high"], points)
        draw_curves(curves, self.metric, folder / "curves.png")
        (folder / "report.md").write_text(f"{self.markdown()}\n![Learning curves](curves.png)\n", encoding="utf-8")


def _write_csv(path: Path, header: list[str], rows: Sequence[Sequence[object]]) -> None:
    text = csv_text([header, *([cell if cell == cell else "" for cell in row] for row in rows)])
    path.write_text(text, encoding="utf-8", newline="")
