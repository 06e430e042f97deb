"""Who won a game."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

# By the points that each is worth.
RESULTS = {1.0: "wins", 0.5: "draws", 0.0: "losses"}


def points_of(returns: np.ndarray, own: Sequence[int], camps: Iterable[Sequence[int]]) -> float:
    """1, a half or 0, as the seats' mean return is above, at or below the best of the other camps'."""
    others = [float(returns[list(seats)].mean()) for seats in camps if set(seats).isdisjoint(own)]
    ours, best = float(returns[list(own)].mean()), max(others, default=0.0)
    return 0.5 if math.isclose(ours, best, abs_tol=1e-9) else float(ours > best)


def standard_error(returns: Sequence[float]) -> float:
    """That of their mean. One alone has none to show."""
    return float(np.std(returns)) / math.sqrt(max(1, len(returns) - 1))
