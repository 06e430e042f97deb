"""A ring of windows that can find any row of a window's episode at once."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

from rl_lightning.data.buffers.linked import MISSING, WindowRing
from rl_lightning.data.buffers.table import Table
from rl_lightning.data.layout import Window

Strategy = Literal["future", "final", "episode"]


class GoalRing(WindowRing):
    """An episode's windows become items when it ends. Its slots are then listed side by side in `order`."""

    def __init__(self, table: Table, window: Window) -> None:
        super().__init__(table, window)
        # While any row of an episode is held, only rows within a capacity of its last can be listed after it.
        self.order = np.zeros(2 * self.capacity, np.int32 if self.capacity < 2**30 else np.int64)
        self.listed = 0
        # For each slot: its place in `order`, and the rows of its episode before and after it.
        self.places = np.zeros((self.capacity, 3), self.order.dtype)

    def _cut(self, waiting: deque[int], serial: int, first: bool, valid: bool, last: bool) -> Iterator[tuple[int, int]]:
        waiting.append(serial)
        if not last:
            return
        held = [each for each in waiting if self._slot(each) != MISSING]
        waiting.clear()
        slots, before = np.array(held) % self.capacity, np.arange(len(held))
        places = (self.listed + before) % len(self.order)
        self.order[places], self.places[slots] = slots, np.stack([places, before, before[::-1]], 1)
        self.listed += len(held)
        for start, steps in zip(held[:-1], range(len(held) - 1, 0, -1), strict=True):
            yield start, min(steps, self.window.length or steps)

    def goal_slots(self, rng: np.random.Generator, starts: np.ndarray, strategy: Strategy) -> np.ndarray:
        """For each start, a row that a step of its episode arrived at."""
        place, before, after = self.places[starts].astype(np.int64).T
        nearest = {"future": 1, "final": after, "episode": 1 - before}[strategy]
        slots, final = (
            self.order[(place + far) % len(self.order)] for far in (rng.integers(nearest, after + 1), after)
        )
        # The oldest episodes have lost their first rows to newer ones.
        return np.where(self.serials(slots) <= self.serials(final), slots, final)

    def state_dict(self) -> dict[str, Any]:
        lists = {"order": self.order[: self.listed], "places": self.places[: self.rows]}
        return super().state_dict() | {"listed": self.listed} | {n: torch.from_numpy(v) for n, v in lists.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.listed = int(state["listed"])
        self.order[: self.listed] = state["order"].numpy(force=True)
        self.places[: self.rows] = state["places"].numpy(force=True)
