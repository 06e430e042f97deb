"""Plot the validation curves of runs made by run_preset.py: each seed, and their median.

python scripts/plot_presets.py docs/predator-prey.png WQMIX=wqmix-predator-prey QMIX=qmix-predator-prey
"""

import argparse
import os
import re

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from mlflow import MlflowClient


def curves(client: MlflowClient, group: str, metric: str) -> list[dict[int, float]]:
    """Each finished seed's values by step."""
    experiment = client.get_experiment_by_name("rl-lightning")
    runs = client.search_runs([experiment.experiment_id], "attributes.status = 'FINISHED'")
    return [
        {point.step: point.value for point in client.get_metric_history(run.info.run_id, metric)}
        for run in runs
        if re.fullmatch(rf"{re.escape(group)}-seed\d+", run.info.run_name)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output")
    parser.add_argument("groups", nargs="+", help="LABEL=NAME, where NAME is a folder under runs/presets")
    parser.add_argument("--metric", default="val/return")
    options = parser.parse_args()
    client = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db"))
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, group in enumerate(options.groups):
        label, _, name = group.rpartition("=")
        if not (seeds := curves(client, name, options.metric)):
            parser.error(f"no finished run is named {name}-seedN")
        steps = sorted(set.intersection(*map(set, seeds)))
        values = np.array([[seed[step] for step in steps] for seed in seeds])
        axes.plot(steps, values.T, color=f"C{index}", alpha=0.3, linewidth=1)
        # Dashes keep a curve visible where another lies on top of it.
        style = {"color": f"C{index}", "linewidth": 2, "linestyle": ["-", "-", "--", ":"][index % 4]}
        axes.plot(steps, np.median(values, 0), label=f"{label or name} ({len(seeds)} seeds)", **style)
    axes.set(xlabel="steps", ylabel=options.metric)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(options.output, dpi=120)


if __name__ == "__main__":
    main()
