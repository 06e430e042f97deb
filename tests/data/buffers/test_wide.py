"""Adding a step of many envs at once, against adding it row by row."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from rl_lightning import PrioritizedReplayBuffer, ReplayBuffer
from rl_lightning.data.buffers import wide
from rl_lightning.data.columns import concatenate
from rl_lightning.data.layout import Window

ENVS = 6


def rounds(rng):
    """Episodes end, are cut short or lose their end, and some envs skip steps."""
    first, number = np.ones(ENVS, bool), 0

    def rows(envs, valid, ended=False):
        nonlocal number
        count, number = len(envs), number + len(envs)
        flags = {
            "first": first[envs] & valid,
            "terminated": np.zeros(count, bool) | ended,
            "valid": np.full(count, valid),
        }
        return flags | {
            "truncated": np.zeros(count, bool),
            "env": envs,
            "observation": np.arange(number - count, number),
        }

    for _ in range(40):
        tables = []
        for _ in range(rng.integers(1, 4)):
            envs = np.flatnonzero(rng.random(ENVS) < 0.8)
            fate = rng.choice(["on", "ends", "cut", "lost"], len(envs), p=[0.7, 0.2, 0.05, 0.05])
            tables += [rows(envs, True, fate == "ends"), rows(envs[(fate == "ends") | (fate == "cut")], False)]
            first[envs] = fate != "on"
        yield concatenate(tables)


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
@pytest.mark.parametrize("capacity", [17, 60])
@pytest.mark.parametrize("window", [Window(1), Window(2), Window(4, "repeat"), Window(3, frame_stack=3)])
def test_it_ends_in_the_same_state(kind, capacity, window, monkeypatch):
    rng, ours, plain = np.random.default_rng(0), kind(capacity, window=window), kind(capacity, window=window)
    went_wide = 0
    for rows in rounds(rng):
        monkeypatch.setattr(wide, "_WIDE", 1 if rng.random() < 0.8 else 10**9)
        ours.add(rows)
        went_wide += ours._store._lanes is not None
        monkeypatch.setattr(wide, "_WIDE", 10**9)
        plain.add(rows)
        assert len(ours) == len(plain)
        if rng.random() < 0.3:
            states = (
                tree_map(lambda each: each.tolist() if torch.is_tensor(each) else each, buffer.state_dict())
                for buffer in (ours, plain)
            )
            assert next(states) == next(states)
    assert went_wide > 20
