"""Interquartile means with bootstrap intervals (Agarwal et al., 2021, arXiv:2108.13264)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
_RESAMPLES = 2000
_CURVE_POINTS = 100


class Estimate(NamedTuple):
    """The interval is NaN where one seed gives nothing to resample."""

    iqm: Any
    low: Any
    high: Any


def estimate(*strata: np.ndarray) -> Estimate:
    """The mean of the middle half of all the scores [..., seeds]. Each task's seeds are resampled on their own."""

    def iqm(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis=axis)

    centre = iqm(*strata)
    if min(each.shape[-1] for each in strata) < 2:
        return Estimate(centre, centre * np.nan, centre * np.nan)
    settings = {"n_resamples": _RESAMPLES, "confidence_level": CONFIDENCE, "method": "percentile"}
    result = stats.bootstrap(strata, iqm, axis=-1, rng=np.random.default_rng(0), **settings)
    return Estimate(centre, *result.confidence_interval)


def estimate_curve(curves: Sequence[Mapping[int, float]]) -> tuple[np.ndarray, Estimate]:
    """Over the steps that every seed's curve spans, with straight lines between its points."""
    first, last = max(map(min, curves)), min(map(max, curves))
    steps = np.array(sorted({step for curve in curves for step in curve if first <= step <= last}))
    if len(steps) > _CURVE_POINTS:
        steps = np.linspace(first, last, _CURVE_POINTS).round()
    return steps, estimate(np.stack([np.interp(steps, list(curve), list(curve.values())) for curve in curves], -1))
