"""`report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rl_lightning.cli.arguments import read_arguments
from rl_lightning.cli.parsing import print_text, read_options
from rl_lightning.errors import ConfigError
from rl_lightning.runtime.tracking.store import Store
from rl_lightning.runtime.trainer import local_path
from rl_lightning.studies.groups import group_runs
from rl_lightning.studies.report import Report
from rl_lightning.studies.runs import read_runs


@dataclass
class Comparison:
    """Which runs to compare, and by what. They come from `mlflow.db` here, or from MLFLOW_TRACKING_URI.

    Args:
        experiment: One or several MLflow experiments. By default, all.
        sweep: Only the runs of the sweeps with these names.
        filter: Only the runs that match this MLflow search, such as "tags.group = 'critic'".
        metric: A figure of validation and test, such as return, success, loss or exploitability.
        stage: Score each run's tests, or its last validation. `auto` takes the test if all runs have one.
        ranges: By task, the scores that count as 0 and 1 across tasks. By default its lowest and highest seed.
        output: The folder for report.md, scores.csv, curves.csv and curves.png, which replace earlier ones.
    """

    experiment: list[str] | None = None
    sweep: list[str] | None = None
    filter: str = ""
    metric: str = "return"
    stage: Literal["auto", "test", "val"] = "auto"
    ranges: dict[str, list[float]] | None = None
    output: str = "report"


def run(argv: Sequence[str]) -> None:
    options = read_options("report", Comparison, read_arguments(argv))
    folder = local_path("--output", options.output)
    store, metric = Store(), options.metric.removeprefix("val/").removeprefix("test/")
    if not (runs := read_runs(store, options.experiment or (), options.filter, options.sweep or (), metric)):
        raise ConfigError(f"No training run in {store} matches. Check --experiment, --sweep and --filter.")
    report = Report(group_runs(runs), metric, options.stage, options.ranges or {})
    try:
        report.write(folder)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another --output.") from None
    print_text(f"{report.markdown()}\nThis, the curves and CSV files are in {folder / 'report.md'} and beside it.\n")
