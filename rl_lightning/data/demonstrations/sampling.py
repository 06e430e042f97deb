"""The endless order in which windows are sampled. What lies at a place depends on nothing that was drawn before."""

from collections.abc import Sequence

import numpy as np

from rl_lightning import randomness
from rl_lightning.data.demonstrations.ragged import times

# In one cycle of a mixture, so shares are rounded to a hundredth of a percent.
_TURNS = 10_000


class Passes:
    """Every one of some windows once in a random order, again and again."""

    def __init__(self, anchors: np.ndarray, seed: int) -> None:
        self._anchors, self._seed = anchors, seed
        self._orders: dict[int, np.ndarray] = {}

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        """`places` rise."""
        passes, places = np.divmod(places, len(self._anchors))
        self._orders = {each: self._order(each) for each in np.unique(passes).tolist()}
        return np.concatenate([order[places[passes == each]] for each, order in self._orders.items()])

    def _order(self, number: int) -> np.ndarray:
        if number in self._orders:
            return self._orders[number]
        return np.random.default_rng(randomness.derive_seed(self._seed, number)).permutation(self._anchors)


class Mixture:
    """Datasets take evenly spread turns, so every batch has their shares. Each makes passes of its own."""

    def __init__(self, parts: list[np.ndarray], weights: Sequence[float], seed: int) -> None:
        self._parts = [Passes(each, randomness.derive_seed(seed, "dataset", i)) for i, each in enumerate(parts)]
        self._counts = np.maximum(1, np.rint(_TURNS * np.divide(weights, sum(weights)))).astype(int)
        owners, turns = np.repeat(np.arange(len(parts)), self._counts), times(self._counts)
        order = np.argsort((turns + 0.5) / self._counts[owners], kind="stable")
        # Whose each turn of a cycle is, and how many that dataset has had before in the cycle.
        self._owners, self._turns = owners[order], turns[order]

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        cycles, places = np.divmod(places, len(self._owners))
        owners, anchors = self._owners[places], np.empty_like(places)
        own = cycles * self._counts[owners] + self._turns[places]
        for owner in np.unique(owners).tolist():
            anchors[owners == owner] = self._parts[owner][own[owners == owner]]
        return anchors
