"""The collector of a run, which can be saved after any round, even once an env has failed in the next."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np

from rl_lightning import randomness, ranks
from rl_lightning.data.collector import Collector
from rl_lightning.data.columns import select
from rl_lightning.data.episode_log import EpisodeLog
from rl_lightning.data.overlap import Decision, Overlap
from rl_lightning.envs.base import Envs, Step
from rl_lightning.envs.journal import Journal
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.setup import EnvSetup
from rl_lightning.envs.statistics import Statistics, pooled, read_statistics, write_statistics
from rl_lightning.envs.terms import Terms
from rl_lightning.envs.workers import WorkerPool
from rl_lightning.errors import EnvError, NonFiniteError
from rl_lightning.plain import pack, unpack
from rl_lightning.policies.moments import Digest
from rl_lightning.transfers import fetch

# With no episode finished between them, an env is broken rather than unreliable.
MAX_FAILURES_IN_A_ROW = 10


class TrainingCollector(Collector):
    """A round that fails is taken back, and ends the run.

    An exact resume would meet a simulator's crash again for ever. So once a resumed run has failed in the same step
    again, or in the same round a third time, it starts new episodes after every failure and goes on.

    Args:
        replay: Whether a resume may send old actions to the envs.

    Attributes:
        fire_start: Whether Atari lives begin with FIRE, as they have since the run began.
        digests: The moments of those of the last round's columns that the host cannot read.
        seconds: The time that collecting has taken, acting included.
    """

    def __init__(
        self,
        envs: Envs,
        seed_of: Callable[[int, int], int],
        replay: bool,
        info_metrics: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(envs, seed_of, info_metrics)
        self.journal, self.fire_start = Journal(envs, replay), True
        self._has_statistics = bool(envs.ask(read_statistics)[0])
        self._failed_at: list[int] = []
        self._goes_on, self._failures_in_a_row = False, 0
        self.has_head_starts = False
        self.digests: dict[str, Digest] = {}
        self.seconds = 0.0

    def log_episodes(self) -> None:
        self.episodes.log = EpisodeLog(self.envs.num_envs)
        self.journal.on_replayed = self.episodes.log.add

    def _take_setup(self, setup: EnvSetup) -> None:
        """Fine-tuning goes on from the policy's statistics. `fire_start` is the run's own."""
        if setup.statistics:
            self.envs.ask_all(write_statistics, setup.statistics, False)
            self.reset()

    def statistics(self) -> Statistics:
        """Those of every rank's normalising wrappers together."""
        if not self._has_statistics:
            return []
        own = []
        # A worker may have died.
        with suppress(EnvError):
            own = [each for copies in self.envs.ask_all(read_statistics) for each in copies]
        return pooled([each for share in ranks.gather(own) for each in share]) or self.policy.env_setup.statistics

    def _next_seeds(self, indices: Sequence[int]) -> list[int]:
        seeds = super()._next_seeds(indices)
        self.journal.begin(indices, seeds)
        return seeds

    def give_head_starts(self) -> None:
        """Shorten each env's first episode at random, now and whenever all start anew."""
        self.has_head_starts = True
        self.journal.give_head_starts()
        self.episodes.abandon(are_shortened=True)

    def reset(self) -> None:
        super().reset()
        if self.has_head_starts:
            self.give_head_starts()

    @contextmanager
    def lending(self, step: int) -> Iterator[Columns]:
        """The block may use the envs. It gets the final rows of the episodes that this cuts, and new ones follow it.

        Their seed goes by the run's `step`, so that a validation which a resume repeats changes nothing.
        """
        terms, self.envs.terms = self.envs.terms, Terms()
        try:
            with self.journal.undisturbed():
                yield self._final_rows(self._situation(), self._restarting)
        finally:
            self._started[0], self.envs.terms = step, terms
            self.reset()

    def step(self, *args: Any, **kwargs: Any) -> tuple[Decision, Step]:
        seen = self.observation
        # Before it acts, so that a new text is not taken for another.
        self.policy.texts.note(seen, from_env=True)
        (chosen, sent), step = super().step(*args, **kwargs)
        self.journal.record(seen, sent, step.reward)
        return (chosen, sent), step

    def collect(self, steps: int, random: bool = False, deterministic: bool = False) -> Columns:
        own = {"observation": self.observation, "_first": self._first, "_restarting": self._restarting}
        own, memory, episodes = own | {"_started": list(self._started)}, self.actor.memory, self.episodes.state_dict()
        generators = randomness.torch_state(device := self.policy.like.device)
        self.journal.mark()
        start = perf_counter()
        try:
            with ranks.together():
                rows = super().collect(steps, random, deterministic)
        except BaseException:
            vars(self).update(own)
            self.actor.memory = memory
            self.episodes.load_state_dict(episodes)
            randomness.restore_torch_state(generators, device)
            self.journal.rewind()
            raise
        self._failed_at, self.seconds = [], self.seconds + perf_counter() - start
        return rows

    def _take_steps(self, steps: int, random: bool, deterministic: bool) -> list[Columns]:
        self._overlap = self._overlap_of(steps) if steps > 1 and not (random or deterministic) else None
        try:
            return super()._take_steps(steps, random, deterministic)
        finally:
            self._overlap = None

    def _overlap_of(self, steps: int) -> Overlap | None:
        """Where it pays, and nothing depends on the order in which the envs get through the round."""
        if not (isinstance(self.envs, WorkerPool) and self.envs.is_worth_overlapping):
            return None
        seen, may_recover = {**self.observation, "first": self._first}, self._goes_on or self._failed_at
        # These call the envs between two steps, or act on what the other envs have shown.
        is_tied = self.journal.keeps_state or self.more_columns or self.policy.texts.columns
        if may_recover or is_tied or self._translation or not self.actor.replay_for(seen):
            return None
        seeds = [map(partial(self._seed_of, env), count(started)) for env, started in enumerate(self._started)]
        return Overlap(self.envs, self.actor, self._decide, seen, seeds, steps)

    def _take_step(self, tables: list[Columns], random: bool, deterministic: bool) -> np.ndarray:
        while True:
            try:
                return super()._take_step(tables, random, deterministic)
            except (EnvError, NonFiniteError) as error:
                self._recover(error, tables)

    def _restart(self, over: np.ndarray, tables: list[Columns]) -> None:
        if self._failures_in_a_row and over.any():
            self._failures_in_a_row = 0
        try:
            super()._restart(over, tables)
        except (EnvError, NonFiniteError) as error:
            self._recover(error, tables)

    def _recover(self, error: Exception, tables: list[Columns]) -> None:
        self._goes_on = self._goes_on or self.steps_begun in self._failed_at or len(self._failed_at) > 1
        self._failures_in_a_row += 1
        if not self._goes_on or self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            self._failed_at.append(self.steps_begun)
            raise error
        warnings.warn(f"{error}. It has failed before, so the run goes on with new episodes.", stacklevel=1)
        tables.append(self._final_rows(self._situation(), self._restarting))
        # No episode is open now, should the reset fail too.
        self._first = np.ones_like(self._first)
        try:
            self._start_anew()
        except (EnvError, NonFiniteError) as again:
            self._recover(again, tables)

    def _start_anew(self) -> None:
        self.journal.revive()
        self._set_fire_start(self.fire_start)
        self.reset()

    def _final_rows(self, situation: Columns, restarting: np.ndarray) -> Columns:
        return select(self._without_action(situation), ~situation["first"] & ~restarting)

    def state_dict(self) -> dict[str, Any]:
        own = {
            "situation": fetch(self._situation()),
            "restarting": self._restarting,
            "started": self._started,
            "memory": self.actor.memory,
            "episodes": self.episodes.state_dict(),
            "failures": [self._failed_at, self._goes_on],
            "fire_start": self.fire_start,
        }
        return {"own": pack(own), "envs": self.journal.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> Columns | None:
        """Bring the envs back mid-episode. If that fails, start anew and return the cut episodes' final rows."""
        own, count = unpack(state["own"]), self.envs.num_envs
        situation, (self._failed_at, self._goes_on) = own["situation"], own.get("failures", ([], False))
        self._started = own["started"] if len(own["started"]) == count else [max(own["started"])] * count
        self.episodes.load_state_dict(own["episodes"])
        self.fire_start = own.get("fire_start", False)
        self._set_fire_start(self.fire_start)
        if not (cause := self.journal.restore(state["envs"], situation)):
            if self.envs.terms:
                # Those of the replayed steps are on the curves already.
                self.envs.terms.pop()
            self.observation = {name: situation[name] for name in self.observation}
            self._first, self._restarting, self.actor.memory = situation["first"], own["restarting"], own["memory"]
            return None
        warnings.warn(
            f"The envs cannot be restored mid-episode: {cause}. Their open episodes are closed as truncated, "
            "so the run continues, but not exactly as it would have.",
            stacklevel=1,
        )
        self._start_anew()
        return self._final_rows(situation, own["restarting"])
