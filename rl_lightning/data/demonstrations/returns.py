"""What the rewards of logs say before anything is learned from them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

# Returns that hardly differ, as an expert's or a single episode's, must not make a unit of their noise.
_LEAST_SHARE_OF_SPREAD = 0.25
# Relative to the rewards, anything less is float32 rounding.
_ROUNDING = 1e-6


@dataclass
class LoggedReturns:
    """Columns [steps] of whole episodes, one after another."""

    reward: np.ndarray
    first: np.ndarray
    terminated: np.ndarray
    gamma: float

    @classmethod
    def of(cls, windows: Iterable[Any], gamma: float) -> Self:
        """From batches [batch, time] that start at each step in turn."""
        parts = [[batch[name][:, 0].cpu() for name in ("reward", "first", "terminated")] for batch in windows]
        reward, first, terminated = (torch.cat(column) for column in zip(*parts, strict=True))
        return cls(reward.double().numpy(), first.numpy(), terminated.numpy(), gamma)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.flatnonzero(self.first)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self._starts, append=len(self.first))

    @cached_property
    def is_cut(self) -> np.ndarray:
        """Whether each episode stops with no termination."""
        return ~self.terminated[self._starts + self.lengths - 1]

    @property
    def discounted(self) -> np.ndarray:
        """Each episode's Σ γᵗ·r_t."""
        time = np.arange(len(self.first)) - np.repeat(self._starts, self.lengths)
        return np.add.reduceat(self.gamma**time * self.reward, self._starts)

    @property
    def typical_horizon(self) -> float:
        """The steps until the discount or a termination ends a return."""
        ending = float(1 - self.gamma * (1 - self.terminated.mean()))
        return 1 / ending if ending else math.inf

    @property
    def typical_value(self) -> float:
        """The constant V whose errors r + γ·(1 − terminated)·V − V average 0. It is 0 if nothing ever ends."""
        return float(self.reward.mean()) * horizon if math.isfinite(horizon := self.typical_horizon) else 0.0

    @property
    def spread(self) -> float:
        """The deviation of those errors, or the rewards' size if that is all rounding."""
        errors, size = self.reward + self.gamma * ~self.terminated * self.typical_value, np.abs(self.reward).max()
        return float(errors.std() if errors.std() > _ROUNDING * size else size or 1)

    @property
    def unit(self) -> float:
        """The gap between the best and the worst return, for each step of the longest episode.

        Where that has 1,000 steps, it is the scale of Kostrikov et al. An episode that was cut short is filled up
        with the mean reward, so that its length does not pass for bad luck.
        """
        longest, returns = self.lengths.max(), np.add.reduceat(self.reward, self._starts)
        returns += self.is_cut * (longest - self.lengths) * self.reward.mean()
        return max(float(np.ptp(returns) / longest), _LEAST_SHARE_OF_SPREAD * self.spread)
