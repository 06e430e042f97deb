"""A round: some steps, then the updates that they earn."""

from collections.abc import Iterator

from torch import Tensor

from rl_lightning.data.feeds import Feed
from rl_lightning.networks.encoders import Tensors


class Round:
    """Iterates over the round's batches, each sampled only when it is asked for.

    Attributes:
        start: The run's step count before this round's steps.
        end: The count after them.
    """

    def __init__(self, feed: Feed, start: int, progress: float) -> None:
        self._feed = feed
        self._batches = feed.advance(start, progress)
        self.start, self.end = start, start + feed.round_steps(start)

    def __iter__(self) -> Iterator[Tensors]:
        return self._batches

    def crosses(self, interval: int) -> bool:
        """Whether the step count passed a multiple of `interval` in this round."""
        return self.end // interval > self.start // interval

    def write_back(self, batch: Tensors, priority: Tensor, **columns: Tensor) -> None:
        """Tell the buffer how much each sample [batch] has left to teach, and its last rows' newer recorded columns."""
        self._feed.write_back(batch, priority, columns)
