"""Recorded actions as the offsets that a learner chooses."""

import numpy as np

from rl_lightning.envs.observations import Columns
from rl_lightning.envs.relative import ActionOffsets
from rl_lightning.errors import DemonstrationError

# A clipped action is not the one that led to the next row, so only a few can be borne.
MAX_CLIPPED_SHARE = 0.1


def to_offsets(rows: Columns, actions: ActionOffsets, path: object) -> np.ndarray:
    """The learner's action vectors for rows that hold the env's."""
    sizes = np.abs(actions.measure(rows))[rows["valid"]][:, actions.is_relative]
    # A policy with the same limit records offsets on it, give or take rounding.
    is_clipped = (sizes > 1.01 * actions.offsets.radius[actions.is_relative]).any(1)
    if is_clipped.sum() > MAX_CLIPPED_SHARE * len(sizes):
        raise DemonstrationError(
            f"relative.action_limit would clip {is_clipped.mean():.0%} of the actions in {path}. A limit of "
            f"{np.quantile(sizes.max(1), 0.99):.3g} covers 99%. Raise it, if {actions.origin} is what they command."
        )
    return actions.offsets.clip(actions.encode(rows)) * rows["valid"][:, None]
