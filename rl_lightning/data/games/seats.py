"""A game's joint rows, as each seat's own trajectory in the usual layout."""

from typing import NamedTuple

import numpy as np

from rl_lightning.envs.observations import Columns

# The joint columns [row, agents] that say what a step did to each agent, and whether the learner had its seat.
OWN_REWARD, OWN_FIRST, OWN_TERMINATED, OWN_TRUNCATED = "own_reward", "own_first", "own_terminated", "own_truncated"
LEARNS = "learns"


class SeatRows(NamedTuple):
    """Rows in the order of env, seat and time.

    Attributes:
        joint: The index of the joint row whose slot holds each one's observation and action.
        columns: `env`, `seat`, `first`, `reward`, `terminated`, `truncated` and `valid`.
        dropped: The decisions that are not valid, since what followed them is not known yet.
    """

    joint: np.ndarray
    columns: Columns
    dropped: np.ndarray


def by_seat(table: Columns) -> SeatRows:
    """From joint rows in time order, which end with the one that each env has now reached.

    A seat has a row for each of its decisions and one for its end. A decision's reward is all that the seat was paid
    until its next row. Where that is yet to come, the decision only lends its value to the one before it: no other
    seat's observation could stand in.
    """
    order = np.argsort(table["env"], kind="stable")
    env, acted, alive = (table[name][order] for name in ("env", "valid", "observation.alive"))
    terminated, truncated, learns = (table[name][order] for name in (OWN_TERMINATED, OWN_TRUNCATED, LEARNS))
    episode = np.cumsum(table["first"][order] | np.r_[True, env[1:] != env[:-1]])
    # A row with an action is never an env's last, so nothing rolls over into another env.
    ends = np.roll((terminated | truncated) & learns, 1, 0)
    seat, row, kind = np.nonzero(np.stack([ends, alive & learns], -1).transpose(1, 0, 2))
    by_env = np.argsort(env[row], kind="stable")
    seat, row, decides = seat[by_env], row[by_env], kind[by_env] > 0

    goes_on = np.r_[(seat[1:] == seat[:-1]) & (episode[row[1:]] == episode[row[:-1]]), False][: len(row)]
    was_taken = decides & acted[row]
    valid, following = was_taken & goes_on, np.roll(row, -1)
    # What each seat had been paid before each row.
    paid = np.cumsum(np.roll(table[OWN_REWARD][order], 1, 0), 0, np.float64)
    is_last = valid & ~np.roll(decides, -1)
    columns = {
        "env": env[row],
        "seat": seat,
        "first": decides & table[OWN_FIRST][order[row], seat],
        "reward": np.where(valid, paid[following, seat] - paid[row, seat], 0).astype(np.float32),
        "terminated": is_last & terminated[following - 1, seat],
        "truncated": is_last & truncated[following - 1, seat],
        "valid": valid,
    }
    return SeatRows(order[row], columns, was_taken & ~valid)


def arrange(streams: np.ndarray, count: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """For rows that are sorted by their stream, indices [count, time] and whether each is a row and not padding.

    There is always padding at the end, and at least `steps` before it.
    """
    lengths = np.bincount(streams, minlength=count)
    times = np.arange(max(lengths.max(), steps) + 1)
    is_row = times < lengths[:, None]
    return np.where(is_row, (np.cumsum(lengths) - lengths)[:, None] + times, len(streams)), is_row
