"""A plain table with a row for each step, as CSV, TSV or parquet."""

from pathlib import Path

import numpy as np

from rl_lightning.data.demonstrations import cells, headers
from rl_lightning.data.demonstrations.flat import EPISODE_COLUMNS, FlatRecording
from rl_lightning.data.demonstrations.matching import action_columns
from rl_lightning.data.demonstrations.naming import Naming, setting
from rl_lightning.data.demonstrations.recording import ACTIONS, NOT_NUMBERS, WHOLE_OBSERVATIONS
from rl_lightning.data.demonstrations.row_order import RowOrder
from rl_lightning.data.demonstrations.sheet import Sheet
from rl_lightning.errors import DemonstrationError

_ENVS = ("env", "env_id", "env_index", "env_idx")
_COUNTERS = ("step", "timestep", "time_step", "step_index", "step_idx", "frame_index")
_CLOCKS = ("timestamp", "datetime", "time")
_SUMS = ("total", "totals", "grand total", "sum", "average", "mean")
# With fewer rows or episodes, a measurement may count up or match the returns by chance.
_ENOUGH = 20


class TableRecording(FlatRecording):
    """Rows may come in any order, if columns say whose they are and when."""

    keeps_types = False

    def __init__(self, path: Path, naming: Naming) -> None:
        super().__init__(path, naming)
        self.format, self._sheet = f"a table, as {cells.kind_of(path)}", Sheet(path, naming)
        self._order = RowOrder(self._sheet)
        self._faults: dict[str, dict[int, int]] = {}
        self._ids: list[str] = []
        for column in self._sheet.parts:
            self._list(column)
        ids = self._named("episode", EPISODE_COLUMNS)
        if "episode" not in naming.columns:
            ids = tuple(filter(self._tells_envs_apart, self._named("episode", _ENVS))) + ids
        counters = self._arrange(ids)
        gaps = self._order.gaps(counters[-1]) if counters and naming.gaps != "join" else None
        cuts = gaps if naming.gaps == "cut" else None
        self._divide(len(self._order.rows), self._order.edges, [] if ids else list(self.shapes), cuts)
        self._doubt_late_rewards()
        if gaps is not None:
            self._doubt_gaps(counters[-1], gaps)
        if ids:
            self._name_episodes(ids)
        if "episode" not in naming.columns and not (ids and counters):
            self._refuse_mixed_ids(ids)
        if "step" not in naming.columns and not counters:
            self._order.refuse_falling_dates(self._stops, skipped=naming.named)
        if self._reward_columns and len(self._stops) >= _ENOUGH:
            self._find_outcomes(self._reward_columns[0])

    def _list(self, column: str) -> None:
        named = [each for key, own in self._naming.columns.items() if key.partition(".")[0] == "action" for each in own]
        values, count = self._sheet.cells(column).drop_null(), len(self._sheet.parts[column])
        is_action = column in (named or ACTIONS)
        if count > 1:
            self.shapes[column] = (count,)
        elif len(values) and cells.holds_numbers(values, may_be_words=is_action):
            row = cells.numbers(values[:1], self._naming.decimal)
            self._add_array(column, row.shape[1:], row.dtype)
        elif not (len(values) and cells.is_text(values)):
            self.unusable[column] = NOT_NUMBERS if len(values) else "it is blank"
        elif is_action:
            self.shapes[column], self.words[column] = (), values.unique().to_pylist()
            self._sheet.coded.add(column)
        else:
            self._add_text(column)
        if headers.is_no_measurement(column, self._naming.columns.get("reward", ())) or self._counts_rows(column):
            self.layout.add(column)

    def _counts_rows(self, column: str) -> bool:
        """Whether it numbers the file's rows, as the `X` of R and the `Obs` of SAS do."""
        rows = self._order.rows
        if self.shapes.get(column) != () or len(rows) < _ENOUGH:
            return False
        first = self._sheet.numbers(column, rows[:2]).tolist()
        return first in ([0, 1], [1, 2]) and bool((np.diff(self._sheet.numbers(column, rows)) == 1).all())

    def _tells_envs_apart(self, column: str) -> bool:
        """Fractions are a measurement of the surroundings."""
        if column in self.shapes and (np.nan_to_num(self._steps(column)) % 1).any():
            self.layout.remove(column)
            return False
        return self._sheet.varies(column)

    def _arrange(self, ids: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the columns that order each episode's rows."""
        # `T` is a temperature more often than a time.
        clocks = [each for each in (*_CLOCKS, *self.shapes.keys() & {"t"}) if each not in self._naming.named]
        counters = self._named("step", [*_COUNTERS, *clocks])
        # A `timestep` that never changes is a step's length.
        counters = counters if "step" in self._naming.columns else tuple(filter(self._sheet.varies, counters))
        # A clock that nobody named might be any measured time, or be written in any way.
        is_clock = "step" not in self._naming.columns and any(each.lower() in clocks for each in counters)
        counters = () if is_clock and cells.is_text(self._sheet.cells(counters[0])) else counters
        if is_clock and counters and cells.is_time_of_day(self._sheet.cells(counters[0])):
            # Or midnight would start an episode.
            counters = (*(day for day in self._named("step", ["date"]) if self._sheet.has_order(day)), *counters)
        self._order.sort(ids, counters, may_sort=not is_clock)
        self.facts["Order"] = f"by column {', '.join(counters)}" if counters else "the file's"
        self.facts["Order"] += f", within each {', '.join(ids)}" if ids else ""
        acted = [each for own in action_columns(self, self._naming.columns).values() for each in own]
        flags = [each for own in self._flag_columns.values() for each in own]
        self._order.set_finals_aside([each for each in acted if each in self._sheet.parts], flags)
        return counters

    def _doubt_gaps(self, counter: str, gaps: np.ndarray) -> None:
        """The row after a gap is not what the action before it led to."""
        places = np.setdiff1d(np.flatnonzero(gaps), self._stops - 1)
        for place in places[:1]:
            before, after = map(self._sheet.row, self._order.rows[place : place + 2])
            self.doubt = (
                f"Column {counter} of {self.path} skips steps from {before} to {after} ({len(places):,} gaps in all). "
                f"If rows are missing there, end an episode at each gap with {setting('gaps: cut')}. If each row "
                "follows from the last all the same, give {gaps: join}."
            )

    def _find_outcomes(self, reward: str) -> None:
        """A result that is repeated on every row of its episode would tell the policy how that ends."""
        starts = self._stops - self._counts
        rewards = np.nan_to_num(self._steps(reward)).reshape(self._stops[-1], -1).sum(1, float)
        if np.ptp(rewards) and self._counts.max() > 1 and _is_steady(rewards, self._stops):
            self.doubt = (
                f"Column {reward} of {self.path} never changes within an episode, so it would be paid at every step. "
                "Keep an episode's outcome in its last row, and write 0 in the others."
            )
        returns = np.add.reduceat(rewards, starts)
        for column in self._sheet.parts.keys() - {*self.layout, reward, *WHOLE_OBSERVATIONS}:
            if self.shapes.get(column) == () and _is_steady(values := self._steps(column), self._stops):
                with np.errstate(all="ignore"):
                    if abs(np.corrcoef(values[starts], returns)[0, 1]) > 0.9999:
                        self.outcomes.add(column)

    def _doubt_late_rewards(self) -> None:
        rows = self._order.finals[self._order.finals >= 0]
        for column in self._reward_columns if len(rows) else ():
            for row in rows[np.nan_to_num(self._sheet.numbers(column, rows)).reshape(len(rows), -1).any(1)][:1]:
                self.doubt = (
                    f"Column {column} of {self.path} has a reward in {self._sheet.row(row)}, which has no action. "
                    "Put each reward in the row of the action that earned it."
                )

    def _name_episodes(self, columns: tuple[str, ...]) -> None:
        """Ids that can serve as the episodes' numbers do."""
        first = self._order.rows[self._stops - self._counts]
        ids = [self._sheet.cells(column).take(first).to_pylist() for column in columns]
        are_counts = all(isinstance(each, int | float) and 0 <= each < 2**32 and each % 1 == 0 for each in ids[0])
        if len(ids) == 1 and are_counts and len(set(ids[0])) == len(first):
            self._number(list(map(int, ids[0])))
            return
        self._ids = [" ".join(map(str, parts)) for parts in zip(*ids, strict=True)]
        for number, name in enumerate(self._ids):
            if name.lower() in _SUMS and self._counts[number] == 1:
                raise DemonstrationError(f"{self.path} has a {name} in {self._sheet.row(first[number])}. Delete it.")
            self.groups.setdefault(name, []).append(number)

    def _refuse_mixed_ids(self, ids: tuple[str, ...]) -> None:
        """Flags alone, or numbers that each machine counts for itself, would join the rows of two machines."""
        rows = self._order.rows
        for column in filter(headers.is_id, self._sheet.parts):
            if column in self._naming.named or self.shapes.get(column) or self._sheet.are_blank([column])[rows].any():
                continue
            ranks = self._sheet.ranks([column], rows)
            changes = np.setdiff1d(np.flatnonzero(np.diff(ranks)) + 1, self._stops)
            if len(changes) and ranks.max() + 1 < len(rows):
                apart = f"[{', '.join([column, *ids])}]" if ids else column
                raise DemonstrationError(
                    f"Column {column} of {self.path} changes mid-episode in {self._sheet.row(rows[changes[0]])}. "
                    f"If it tells episodes apart, give {setting(f'episode: {apart}')}, and otherwise "
                    f"{{episode: [{', '.join(ids)}]}}."
                )

    def _cells(self, column: str, rows: np.ndarray) -> np.ndarray:
        if column in self.texts:
            return self._sheet.cells(column).take(rows).to_numpy(zero_copy_only=False)
        return self._sheet.numbers(column, rows)

    def _steps(self, column: str) -> np.ndarray:
        return self._cells(column, self._order.rows)

    def _finals(self, column: str) -> tuple[np.ndarray, np.ndarray] | None:
        rows = self._order.finals[self._stops - 1]
        has_final = (rows >= 0) & ~self._sheet.are_blank([column])[rows]
        return (self._cells(column, rows[has_final]), has_final) if has_final.any() else super()._finals(column)

    def _flags(self, column: str) -> np.ndarray:
        """An ending may be flagged in the last step's row, in the final observation's, or in all its episode's."""
        flags, has_final = self._sheet.flags(column, self._order.rows), self._order.finals >= 0
        edges = self._order.edges
        if edges is not None and not flags.all() and _is_steady(flags, np.flatnonzero(edges) + 1):
            flags &= edges
        if has_final.any():
            flags[has_final] |= self._sheet.flags(column, self._order.finals[has_final], may_be_blank=True)
        return flags

    def check(self, episode: int, column: str, is_action: bool) -> None:
        """Name a cell that is no number as it is written."""
        if column not in self._faults:
            values = self._column(column)
            # In reverse, so that each episode keeps its first.
            wrong = np.flatnonzero(~np.isfinite(values.values).reshape(len(values.values), -1).all(1))[::-1]
            owners = np.searchsorted(values.starts, wrong, "right") - 1
            self._faults[column] = dict(zip(owners.tolist(), (wrong - values.starts[owners]).tolist(), strict=True))
        if (step := self._faults[column].get(self._places[episode])) is not None:
            row = self._row_of(episode, step)
            is_next = step == self.lengths[episode] and row == self._row_of(episode, step - 1)
            raise ValueError(
                self._sheet.fault(f"next_{column}" if is_next else column, row, self.moment(episode, step))
            )

    def _row_of(self, episode: int, step: int) -> int:
        last, length = self._stops[self._places[episode]] - 1, self.lengths[episode]
        if step == length and self._order.finals[last] >= 0:
            return int(self._order.finals[last])
        return int(self._order.rows[min(last, last + 1 - length + step)])

    def title(self, episode: int) -> str:
        return f"{episode} ({self._ids[episode]})" if self._ids else str(episode)

    def moment(self, episode: int, step: int) -> str:
        return f"step {step} ({self._sheet.row(self._row_of(episode, step))})"


def _is_steady(values: np.ndarray, stops: np.ndarray) -> bool:
    """Whether they change only from one episode to the next."""
    return np.array_equal(values, values[stops - 1].repeat(np.diff(stops, prepend=0)))
