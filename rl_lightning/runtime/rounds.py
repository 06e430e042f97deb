"""The training loader, which hands out rounds."""

from collections.abc import Callable, Iterator
from time import perf_counter

from rl_lightning import ranks
from rl_lightning.data.feeds import CollectingFeed, Feed
from rl_lightning.data.rounds import Round
from rl_lightning.errors import EnvError, NonFiniteError
from rl_lightning.runtime.clock import StepClock

# A batch costs the Trainer as much as a small round takes.
_SHARED_SECONDS = 0.1


class Rounds:
    """Collects a round whenever the Trainer asks for a batch, until the clock says stop.

    Attributes:
        latest: The round that was collected last.
        is_torn: A round failed in a way that could not be taken back.
        seconds: The time that making the rounds has taken.
    """

    def __init__(
        self, feed: Feed, clock: StepClock, before_first: Callable[[], None], check_losses: Callable[[], None]
    ) -> None:
        self._feed, self.clock, self.before_first = feed, clock, before_first
        self._check_losses = check_losses
        self.latest: Round | None = None
        self.is_torn, self.seconds = False, 0.0
        self._length = feed.count_rounds(clock.steps, clock.steps + clock.steps_left)

    def __len__(self) -> int:
        # A loader with no length is prefetched, which would make every rollout one update stale. One more than
        # is needed, because Lightning treats an epoch's last batch specially.
        return self._length + 1

    def __iter__(self) -> Iterator[Round]:
        self.before_first()
        while self.clock.steps_left:
            yield self._collect()
        self.clock.stop()

    def starting_with(self, round: Round) -> Iterator[Round]:
        """That round, and as many more as fit in a moment, for as long as the Trainer has nothing to do between."""
        clock, deadline = self.clock, perf_counter() + _SHARED_SECONDS
        yield round
        while clock.steps_left and not clock.needs_trainer and perf_counter() < deadline:
            yield self._collect()

    def _collect(self) -> Round:
        clock, collector = self.clock, self._feed.collector if isinstance(self._feed, CollectingFeed) else None
        start = perf_counter()
        try:
            round = self.latest = Round(self._feed, clock.steps, clock.progress)
        except BaseException as error:
            self.is_torn = not (collector and collector.journal.is_rewound)
            if collector and isinstance(error, EnvError | NonFiniteError):
                # Weights that are no longer numbers would have been the cause.
                self._check_losses()
                step = clock.steps + collector.steps_begun * collector.envs.num_envs * ranks.world_size()
                error.args = (f"{error} (at step {step:,}).",)
            raise
        self.seconds += perf_counter() - start
        clock.advance(round.end)
        return round
