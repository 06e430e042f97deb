"""Sampling in proportion to weights that keep changing."""

import numpy as np

# Wide and shallow, because NumPy charges by the call: a million leaves take two steps below the top level.
FAN_OUT = 16
MAX_TOP_NODES = 4096


class SumTree:
    """Every node is summed afresh from its children, never adjusted, so the leaves alone decide the tree."""

    def __init__(self, size: int) -> None:
        depth = 0
        while size > MAX_TOP_NODES:
            size, depth = -(-size // FAN_OUT), depth + 1
        self._levels = [np.zeros(size * FAN_OUT**level) for level in range(depth, -1, -1)]

    @property
    def leaves(self) -> np.ndarray:
        return self._levels[0]

    def set(self, leaves: np.ndarray, weights: np.ndarray) -> None:
        self.leaves[leaves] = weights
        nodes = leaves
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            nodes = nodes // FAN_OUT
            parents[nodes] = children.reshape(-1, FAN_OUT).take(nodes, 0).sum(1)

    def load(self, weights: np.ndarray) -> None:
        self.leaves[: len(weights)] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            parents[:] = children.reshape(-1, FAN_OUT).sum(1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The leaves that lie at these fractions of the total weight. None has a weight of zero."""
        edges = np.zeros(len(self._levels[-1]) + 1)
        self._levels[-1].cumsum(out=edges[1:])
        targets = _below(fractions * edges[-1], edges[-1])
        nodes = edges.searchsorted(targets, side="right") - 1
        targets -= edges[nodes]
        edges = np.zeros((len(nodes), FAN_OUT + 1))
        draws = np.arange(len(nodes))
        for level in self._levels[-2::-1]:
            level.reshape(-1, FAN_OUT).take(nodes, 0).cumsum(1, out=edges[:, 1:])
            targets = _below(targets, edges[:, -1])
            children = (edges > targets[:, None]).argmax(1) - 1
            targets -= edges[draws, children]
            nodes = nodes * FAN_OUT + children
        return nodes


def _below(targets: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Rounding can carry a target to its node's total, beyond the last child that has any weight."""
    return np.minimum(targets, np.nextafter(totals, 0))
