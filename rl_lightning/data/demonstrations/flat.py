"""Logs with a row for each step and their episodes end to end, and where those episodes end."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from rl_lightning.data.demonstrations.naming import LAYOUT_KEYS, Naming, setting
from rl_lightning.data.demonstrations.ragged import Ragged, times
from rl_lightning.data.demonstrations.recording import REWARDS, Recording, reading
from rl_lightning.errors import DemonstrationError, did_you_mean

log = logging.getLogger(__name__)

EPISODE_COLUMNS = ("episode", "episode_id", "episode_index", "episode_idx", "trajectory", "trajectory_id", "traj_id")
_FLAGS = {
    "terminated": ("terminated", "terminations", "terminals", "terminal", "is_terminal"),
    "truncated": ("truncated", "truncations", "timeouts", "timeout"),
    "done": ("done", "dones"),
}
# Last rewards that lie this many times as far from the usual one as the others do are an outcome.
_STANDS_OUT = 4


class FlatRecording(Recording):
    """A subclass lists its columns, and then calls `_divide`. The column `terminated` is made here.

    A column `next_NAME` gives the final observations of the column `NAME`.
    """

    is_log = True
    own_keys = LAYOUT_KEYS
    # Whether its episodes are known to be whole ones of an env, which either terminate or reach one time limit.
    _has_rollouts = False

    def __init__(self, path: Path, naming: Naming) -> None:
        super().__init__(path)
        self._naming = naming
        self._loaded: dict[str, Ragged] = {}

    @abstractmethod
    def _steps(self, column: str) -> np.ndarray:
        """A column's row for each step: [steps, ...]."""

    def _finals(self, column: str) -> tuple[np.ndarray, np.ndarray] | None:
        """The final observations that there are of a column, and whether each episode has one."""
        if f"next_{column}" not in self.columns:
            return None
        return self._steps(f"next_{column}")[self._stops - 1], np.ones(len(self._stops), bool)

    def _flags(self, column: str) -> np.ndarray:
        """Whether it is set, for each step."""
        values = self._steps(column)
        values = values.reshape(len(values), -1)
        for row in np.flatnonzero(~np.isfinite(values).all(1))[:1]:
            raise DemonstrationError(f"Column {column} of {self.path} is nan in row {row}. Correct it.")
        return np.logical_and.reduce(values != 0, 1)

    def _named(self, key: str, usual: Sequence[str]) -> tuple[str, ...]:
        """The columns that serve as `key`: those of `demo_columns`, or else the first that has a usual name."""
        known = [*self.columns, *self.unusable]
        taken = {column for own in self.own_keys for column in self._naming.columns.get(own, ())}
        found = [column for name in usual for column in known if column.lower() == name and column not in taken]
        columns = self._naming.columns.get(key, tuple(found[:1]))
        for column in columns:
            if column not in known:
                hint = did_you_mean(column, known) or f" It has: {', '.join(known)}."
                raise DemonstrationError(f"{self.path} has no column {column}, which demo_columns names.{hint}")
        self.layout.update(columns)
        return columns

    @cached_property
    def _flag_columns(self) -> dict[str, tuple[str, ...]]:
        return {key: columns for key, usual in _FLAGS.items() if (columns := self._named(key, usual))}

    @property
    def _reward_columns(self) -> list[str]:
        return [each for each in self._naming.columns.get("reward", REWARDS) if each in self.shapes]

    def _divide(
        self, steps: int, edges: np.ndarray | None, seen: Sequence[str], cuts: np.ndarray | None = None
    ) -> None:
        """Find the episodes, and how each ends.

        Args:
            edges: Whether an episode ends with each step, if the format says so apart from its flags.
            seen: Observed columns. Where `next_NAME` is not the next row's, an episode ends.
            cuts: Whether the log breaks off after each step.
        """
        if not steps:
            raise DemonstrationError(f"{self.path} has no steps. Record some.")
        named = self._flag_columns
        self.endings.update(*named.values())
        flags = {key: np.logical_and.reduce([self._flags(each) for each in columns]) for key, columns in named.items()}
        jumps = [self._jumps(column) for column in seen if {column, f"next_{column}"} <= self.shapes.keys()]
        # Terminations alone leave out the episodes that ran out of time. A `done` marks those too.
        is_done = any(column.lower() in _FLAGS["done"] for column in named.get("terminated", ()))
        is_told = edges is not None or jumps or is_done or {*flags, *self._naming.columns} & {"truncated", "done"}
        limit = self._naming.time_limit or (None if is_told else self._naming.env_limit)
        if not (is_told or limit or (cuts is not None and cuts.any())):
            raise DemonstrationError(self._no_episodes(named))
        ends = np.logical_or.reduce([np.arange(steps) == steps - 1, *flags.values(), *jumps])
        ends = ends if edges is None else ends | edges
        # Where the log tells its episodes apart, a piece that is cut from one does not end for good.
        may_end = ends.copy() if is_told or flags else np.ones(steps, bool)
        ends = ends if cuts is None else ends | cuts
        if limit:
            ends |= times(np.diff(np.flatnonzero(ends), prepend=-1)) % limit == limit - 1
        self._stops = np.flatnonzero(ends) + 1
        self._counts = np.diff(self._stops, prepend=0)
        self._number(range(len(self._stops)))
        last = {key: flag[self._stops - 1] for key, flag in flags.items()}
        terminated, why = self._endings(last, {key: " and ".join(columns) for key, columns in named.items()})
        terminated = terminated & may_end[self._stops - 1]
        self._loaded["terminated"] = Ragged(terminated.repeat(self._counts) & ends, self._counts)
        self.shapes["terminated"] = ()
        known = f"{terminated.sum():,} of {len(terminated):,} terminate: {why}"
        self.facts["Endings"] = "not known" if self.doubt else known
        if np.mean(self._counts == 1) > 0.5 and self._counts.max() > 1:
            log.warning(
                "%s has %d episodes of one step among %d. Are its rows in order, and is an ending flagged only once?",
                *(self.path, np.sum(self._counts == 1), len(self._counts)),
            )

    def _number(self, numbers: Sequence[int]) -> None:
        self._places = {number: index for index, number in enumerate(numbers)}
        self.lengths = dict(zip(numbers, self._counts.tolist(), strict=True))

    def _jumps(self, column: str) -> np.ndarray:
        with reading(f"column next_{column} of {self.path}"):
            following, values = self._steps(f"next_{column}")[:-1], self._steps(column)[1:]
            differs = np.abs(following.astype(np.float32) - values.astype(np.float32)) > 1e-6 * (1 + np.abs(values))
        return np.append(differs.any(tuple(range(1, differs.ndim))), True)

    def _no_episodes(self, named: dict[str, tuple[str, ...]]) -> str:
        lack, otherwise = "has nothing that tells its episodes apart", "name a column as episode or done"
        if named:
            lack, otherwise = "does not say where episodes ran out of time", "{truncated: []} if none did"
        return (
            f"{self.path} {lack}. Give their limit in steps with {setting('time_limit: 1000')}, or {otherwise}. "
            f"It has: {', '.join([*self.columns, *self.unusable])}."
        )

    def _endings(self, flags: dict[str, np.ndarray], named: dict[str, str]) -> tuple[np.ndarray, str]:
        """Whether each episode terminates, from the flags of its last step, and how that is known."""
        counts, naming = self._counts, self._naming
        if naming.terminates is not None:
            return np.full(len(counts), naming.terminates), "demo_columns says so"
        if "terminated" in flags:
            return flags["terminated"], f"column {named['terminated']} says which"
        if "done" not in flags and not self._has_rollouts:
            self._doubt_final_rewards()
            return np.zeros(len(counts), bool), "no column says that any does"
        done = flags.get("done", np.ones(len(counts), bool))
        if "truncated" in flags:
            return done & ~flags["truncated"], f"those that end without {named['truncated']}"
        # `done` is set when time runs out too. Several episodes of the greatest length look like that.
        longest = int(counts.max()) if np.sum(done & (counts == counts.max())) > 1 else None
        limit = naming.time_limit or (naming.env_limit if naming.env_limit == counts.max() else None)
        if longest and not limit and not self._has_rollouts:
            self.doubt = (
                f"Column {named['done']} of {self.path} may mean that an episode ended for good, or that its time ran "
                f"out. Say which with {setting('terminated: ' + named['done'])}, or with {{time_limit: {longest}}} if "
                "those of that length were cut short."
            )
        if limit := limit or longest:
            return done & (counts < limit), f"those that end before a time limit of {limit:,} steps"
        return done, "no time limit is known"

    def _doubt_final_rewards(self) -> None:
        """An outcome that comes with the last step would be lost if that were taken for a time limit."""
        for column in self._reward_columns:
            rewards = np.nan_to_num(self._steps(column)).astype(float)
            last, others = rewards[self._stops - 1], np.delete(rewards, self._stops - 1, axis=0)
            others = others if len(others) else np.zeros(1)
            usual = np.median(others)
            if np.abs(last - usual).mean() > _STANDS_OUT * np.abs(others - usual).mean():
                which = "rewards that stand out" if others.any() else "rewards only"
                self.doubt = (
                    f"{self.path} has {which} where episodes end, and does not say whether they end for good. "
                    f"Say so with {setting('terminated: true')}, or give false or a column."
                )

    def _column(self, column: str) -> Ragged:
        if column not in self._loaded:
            values, counts = self._steps(column), self._counts
            if finals := self._finals(column):
                values = np.concatenate([values, finals[0]])[
                    np.insert(np.arange(len(values)), self._stops[finals[1]], len(values) + np.arange(len(finals[0])))
                ]
                counts = counts + finals[1]
            self._loaded[column] = Ragged(values, counts)
        return self._loaded[column]

    def read(self, episode: int, column: str) -> np.ndarray:
        return self._column(column)[self._places[episode]]

    def read_many(self, episodes: Sequence[int], column: str) -> Ragged:
        return self._column(column).pick([self._places[episode] for episode in episodes])

    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        return self.read(episode, column)[start:stop].reshape(-1, *self.images[column])

    def has_final_frame(self, episode: int, column: str) -> bool:
        return len(self.read(episode, column)) > self.lengths[episode]
