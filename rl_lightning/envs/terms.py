"""A simulator's own figures, such as the terms of its reward, on their way to becoming curves."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lightning.envs.answers import as_numbers


class Terms:
    """Weighted sums, which stay arrays or tensors as they came until they are read."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], tuple[Any, Any]] = {}

    def add(self, names: Sequence[str], weighted_values: Any, weight: Any) -> None:
        """`weighted_values` [names] have been multiplied by `weight` already."""
        values, weights = self._sums.get(key := tuple(names), (0, 0))
        self._sums[key] = values + weighted_values, weights + weight

    def pop(self) -> dict[str, np.ndarray]:
        """Each term's weighted sum and its weight, since the last call."""
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for names, (values, weight) in self._sums.items():
            weight = float(weight)
            for name, value in zip(names, as_numbers("A logged term", values).tolist(), strict=True):
                sums[name] += value, weight
        self._sums = {}
        return dict(sums)
