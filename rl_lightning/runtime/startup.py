"""Importing Lightning in about half the time."""

import logging
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.metadata import version
from typing import Any

from rl_lightning.memory import paused_collector
from rl_lightning.runtime.postponing import postponed

# What follows holds for these releases of torchmetrics. Any other is imported whole.
_KNOWN = ("1.8.", "1.9.")
_HOMES = {"Metric": "metric", "MetricCollection": "collections", "__version__": "__about__"}
_PLOTS = "torchmetrics.utilities.plot"


def import_lightning() -> None:
    """Lightning needs two classes of torchmetrics, which would import SciPy, Matplotlib and any transformers too."""
    if "lightning" in sys.modules:
        return
    with paused_collector(), ExitStack() as stack:
        if version("torchmetrics").startswith(_KNOWN):
            for postponement in (
                postponed("torchmetrics", _HOMES, _logger=logging.getLogger("torchmetrics")),
                postponed("torchmetrics.utilities", {"rank_zero_warn": "prints"}),
                # The two types only annotate.
                postponed(_PLOTS, _AX_TYPE=object, _PLOT_OUT_TYPE=object, plot_single_or_multi_val=_plot),
            ):
                stack.enter_context(postponement)
        import_module("lightning")
        import_module("torchmetrics.aggregation")  # For an evaluation's means.


def _plot(*args: Any, **kwargs: Any) -> Any:
    return import_module(_PLOTS).plot_single_or_multi_val(*args, **kwargs)
