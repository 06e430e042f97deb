"""Small logs whose right answers are known, in D4RL's keys."""

import numpy as np


def write_log(episodes, path="log.npz", **columns):
    """Each episode is `(steps, final observation or None)`, and a step is `(observation, action, reward)`.

    One with a final observation was cut short, and the others terminate.
    """
    rows = []
    for steps, final in episodes:
        seen = [observation for observation, *_ in steps]
        following = [*seen[1:], seen[-1] if final is None else final]
        for index, ((observation, action, reward), after) in enumerate(zip(steps, following, strict=True)):
            is_last = index == len(steps) - 1
            rows.append((observation, action, reward, after, is_last and final is None, is_last and final is not None))
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    np.savez(path, **dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True)) | columns)
    return path


def one_step(actions, rewards=None, path="log.npz", **columns):
    """One state, from which every action terminates."""
    pairs = zip(actions, [0.0] * len(actions) if rewards is None else rewards, strict=True)
    return write_log([([([0.0], action, float(reward))], None) for action, reward in pairs], path, **columns)


def self_loop(is_cut):
    """An episode of one state and one action that pays 1, for 5 steps."""
    return [([0.0], 0, 1.0)] * 5, [0.0] if is_cut else None
