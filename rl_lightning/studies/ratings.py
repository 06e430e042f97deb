"""Bradley-Terry ratings on Elo's scale, fitted to a whole table of results at once."""

import math

import numpy as np
from scipy import optimize, special

# Points for each unit of log-odds: 400 of them are odds of ten to one.
_POINTS = 400 / math.log(10)


def fit_ratings(points: np.ndarray, added_draws: float = 1) -> np.ndarray:
    """The likeliest ratings [players], with the first at 0.

    Args:
        points: [players, players]: what each won from each other, with a draw as half a win.
        added_draws: Drawn games that every pair is given, so that a clean sweep stays finite.
    """
    points = points + added_draws / 2 * (1 - np.eye(len(points)))
    shares = points / points.sum()

    def surprise(others: np.ndarray) -> tuple[float, np.ndarray]:
        leads = np.subtract.outer(*[np.append(0, others)] * 2)
        upsets = shares * special.expit(-leads)
        return -(shares * special.log_expit(leads)).sum(), (upsets.sum(0) - upsets.sum(1))[1:]

    fitted = optimize.minimize(surprise, np.zeros(len(points) - 1), jac=True, method="BFGS", tol=1e-10)
    return _POINTS * np.append(0, fitted.x)
