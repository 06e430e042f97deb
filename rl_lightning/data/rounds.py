"""A round: some steps, then the updates that they earn."""

from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from rl_lightning.data.feeds import Feed
from rl_lightning.errors import ConfigError
from rl_lightning.networks.encoders import Tensors


class Round:
    """Iterates over the round's batches. A rollout can be read again, but replay is sampled only as it is read.

    Attributes:
        start: The run's step count before this round's steps.
        end: The count after them.
    """

    def __init__(self, feed: Feed, start: int, progress: float) -> None:
        self._feed, self._is_spent = feed, False
        self._batches = feed.advance(start, progress)
        self.start, self.end = start, start + feed.round_steps(start)

    def __iter__(self) -> Iterator[Tensors]:
        if self._is_spent:
            raise ConfigError(
                "The round was read twice, and replayed batches are used up as they are read. "
                "Change them in `transform_batch`, or make every update in one loop."
            )
        for batch in self._batches:
            self._is_spent = not isinstance(self._batches, list)
            yield batch

    def transform(self, function: Callable[[Tensors], Tensors]) -> None:
        """Pass each batch through `function`, once."""

        def checked(batch: Tensors) -> Tensors:
            if not isinstance(changed := function(batch), Mapping):
                raise ConfigError(f"transform_batch must return the batch, not {changed!r:.40}.")
            return changed

        batches = map(checked, self._batches)
        self._batches = list(batches) if isinstance(self._batches, list) else batches

    def crosses(self, interval: int) -> bool:
        """Whether the step count passed a multiple of `interval` in this round."""
        return self.end // interval > self.start // interval

    def write_back(self, batch: Tensors, priority: Tensor, **columns: Tensor) -> None:
        """Tell the buffer how much each sample [batch] has left to teach, and its last rows' newer recorded columns."""
        self._feed.write_back(batch, priority, columns)
