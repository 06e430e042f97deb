"""Rows in the training layout, whose values say where they came from."""

import io

import numpy as np
import torch

from rl_lightning import PrioritizedReplayBuffer, ReplayBuffer, ReservoirReplayBuffer

BUFFERS = [ReplayBuffer, ReservoirReplayBuffer, PrioritizedReplayBuffer]


def play(events):
    """Rows for (env, event) pairs. A row's observation is its position, and its action that plus 1000.

    An event is a step that goes on, is terminated or is truncated. `cut` closes an episode with a final
    observation and no flag, and `abandon` leaves it without one.
    """
    rows, running = [], set()

    def emit(env, valid, event=None):
        rows.append(
            {
                "env": env,
                "observation": len(rows),
                "action": len(rows) + 1000 if valid else 0,
                "first": env not in running,
                "terminated": event == "terminated",
                "truncated": event == "truncated",
                "valid": valid,
            }
        )

    for env, event in events:
        if event in ("step", "terminated", "truncated"):
            emit(env, True, event)
            running.add(env)
        if event in ("terminated", "truncated", "cut") and env in running:
            emit(env, False)
        if event != "step":
            running.discard(env)
    return rows


def episodes(*steps, env=0):
    """The events of terminated episodes with these numbers of steps."""
    return [(env, event) for count in steps for event in ["step"] * (count - 1) + ["terminated"]]


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def distinct(buffer, name="observation"):
    """Every window that a small buffer can return."""
    return sorted(np.unique(np.asarray(buffer.sample(2000)[name]), axis=0).tolist())


def saved(buffer):
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def restored(buffer):
    twin = type(buffer)(**buffer.arguments() | {"seed": 999}, window=buffer.window)
    twin.load_state_dict(saved(buffer))
    return twin


def plain(value):
    """Nested tensors and arrays as lists with their dtype, for comparing with ==."""
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, torch.Tensor):
        value = value.cpu().numpy()
    return (value.dtype.name, value.tolist()) if isinstance(value, np.ndarray) else value
