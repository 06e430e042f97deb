"""Groups of runs compared: a table per task and across tasks, and learning curves."""

import csv
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.studies.runs import Group, Run
from rl_lightning.studies.statistics import CONFIDENCE, estimate, estimate_curve

ALL_TASKS = "all tasks"
_PLOTS_PER_ROW = 3


@dataclass
class Row:
    """`seeds` were scored. `unfinished` ones are running, were stopped or pruned, or lack the score."""

    task: str
    method: str
    iqm: float
    low: float
    high: float
    seeds: int
    failed: int
    unfinished: int
    scored: str


class Report:
    """Scores every finished seed in the same way.

    Args:
        groups: What to compare.
        metric: A figure of validation and test, such as `return`.
        stage: `test` for each run's latest test, or `val` for its final validation. `auto` is `test` if every
            finished run has one.
        ranges: By task, the scores that count as 0 and 1 across tasks. By default its lowest and highest seed.
    """

    def __init__(self, groups: list[Group], metric: str, stage: str, ranges: Mapping[str, Sequence[float]]) -> None:
        finished = [run for group in groups for run in group.finished]
        self.groups, self.metric = groups, metric
        self.uses_test = stage == "test" or (stage == "auto" and all(run.test is not None for run in finished))
        self.tasks = list(dict.fromkeys(group.task for group in groups))
        if finished and not any(map(self._scored, groups)):
            wanted = f"{'test' if self.uses_test else 'val'}/{metric}"
            raise ConfigError(f"None of the {len(finished)} finished runs has {wanted}. Check --metric and --stage.")
        for task, pair in ranges.items():
            if task not in self.tasks:
                raise ConfigError(f"ranges names {task!r}, which no run has.{did_you_mean(task, self.tasks)}")
            if len(pair) != 2 or pair[0] == pair[1]:
                raise ConfigError(f"The range of {task} must be two different scores, such as [0, 500].")
        self._ranges = {task: ranges.get(task) or self._span(task) for task in self.tasks}
        self.rows = [self._row(group.task, [group], [self._scores(group)]) for group in groups]
        self.rows += self._across_tasks()

    def _score(self, run: Run) -> float:
        if self.uses_test:
            return math.nan if run.test is None else run.test
        return run.curve[max(run.curve)] if run.curve else math.nan

    def _scored(self, group: Group) -> list[Run]:
        return [run for run in group.finished if math.isfinite(self._score(run))]

    def _scores(self, group: Group) -> np.ndarray:
        return np.array([self._score(run) for run in self._scored(group)])

    def _span(self, task: str) -> tuple[float, float]:
        scores = [score for group in self.groups if group.task == task for score in self._scores(group)] or [0]
        return min(scores), max(scores)

    def _row(self, task: str, groups: list[Group], strata: list[np.ndarray]) -> Row:
        runs = [run for group in groups for run in self._scored(group)]
        failed, total = sum(group.failed for group in groups), sum(len(group.runs) for group in groups)
        iqm, low, high = map(float, estimate(*strata)) if runs else [math.nan] * 3
        tested = ", ".join(sorted({run.tested for run in runs}))
        scored = f"test of {tested}" if self.uses_test else "validation of last.ckpt"
        counts = len(runs), failed, total - len(runs) - failed
        return Row(task, groups[0].method, iqm, low, high, *counts, scored if runs else "")

    def _across_tasks(self) -> list[Row]:
        """For the methods that have scores on every task."""
        scored, rows = [group for group in self.groups if self._scored(group)], []
        for method, count in Counter(group.method for group in scored).items():
            if 1 < count == len(self.tasks):
                groups = [group for group in scored if group.method == method]
                rows.append(self._row(ALL_TASKS, groups, list(map(self._normalised, groups))))
        return rows

    def _normalised(self, group: Group) -> np.ndarray:
        (low, high), scores = self._ranges[group.task], self._scores(group)
        return np.ones_like(scores) if low == high else (scores - low) / (high - low)

    def markdown(self) -> str:
        lines = [
            f"| Task | Method | IQM of {self.metric} | {CONFIDENCE:.0%} interval "
            "| Seeds | Failed | Unfinished | Scored |",
            "|---" * 8 + "|",
        ]
        for row in self.rows:
            interval = "" if math.isnan(row.low) else f"{row.low:.4g} to {row.high:.4g}"
            cells = [row.task, row.method, f"{row.iqm:.4g}" if row.seeds else "", interval, *astuple(row)[5:]]
            lines.append("| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |")
        notes = ["IQM is the mean of the middle half of the seeds. Its interval is a percentile bootstrap over seeds."]
        if any(0 < row.seeds < 5 for row in self.rows):
            notes.append("With fewer than five seeds, an interval is likely to be too narrow.")
        if any(row.task == ALL_TASKS for row in self.rows):
            spans = "; ".join(f"{low:.4g} to {high:.4g} on {task}" for task, (low, high) in self._ranges.items())
            notes.append(f"Across tasks, 0 to 1 stands for {spans}.")
        elif len(self.tasks) > 1:
            notes.append("No method has scores on every task, so there is no row across tasks.")
        return "\n".join([*lines, "", *notes]) + "\n"

    def write(self, folder: Path) -> None:
        """report.md, scores.csv, curves.csv and curves.png."""
        curves = {}
        for group in self.groups:
            if seeds := [run.curve for run in group.finished if run.curve]:
                curves[group.task, group.method] = estimate_curve(seeds)
        points = [
            (*names, int(step), *values)
            for names, (steps, curve) in curves.items()
            for step, *values in zip(steps, *curve, strict=True)
        ]
        folder.mkdir(parents=True, exist_ok=True)
        _write_csv(folder / "scores.csv", [each.name for each in fields(Row)], list(map(astuple, self.rows)))
        _write_csv(folder / "curves.csv", ["task", "method", "step", "iqm", "low", "high"], points)
        self._draw(curves).savefig(folder / "curves.png", dpi=120)
        (folder / "report.md").write_text(f"{self.markdown()}\n![Learning curves](curves.png)\n", encoding="utf-8")

    def _draw(self, curves: Mapping[tuple[str, str], tuple[np.ndarray, Sequence[np.ndarray]]]) -> Figure:
        columns = min(len(self.tasks), _PLOTS_PER_ROW)
        rows, methods = math.ceil(len(self.tasks) / columns), list(dict.fromkeys(method for _, method in curves))
        figure = Figure(figsize=(max(7, 5 * columns), 3.6 * rows), layout="constrained")
        for place, task in enumerate(self.tasks, 1):
            axes = figure.add_subplot(rows, columns, place, xlabel="steps", ylabel=f"val/{self.metric}")
            axes.set_title(task, parse_math=False)
            for index, method in enumerate(methods):
                if (task, method) in curves:
                    (steps, (iqm, low, high)), colour = curves[task, method], f"C{index % 10}"
                    # Dashes keep a curve visible where another lies on top of it.
                    style = ["-", "--", "-."][index % 3]
                    axes.plot(steps, iqm, style, color=colour, marker=".", label=method.replace("$", r"\$"))
                    axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.spines[["top", "right"]].set_visible(False)
            if axes.lines:
                axes.legend(frameon=False, fontsize="small").set_in_layout(False)
        return figure


def _write_csv(path: Path, header: list[str], rows: Sequence[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *([cell if cell == cell else "" for cell in row] for row in rows)])
