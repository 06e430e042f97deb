"""A plain table with a row for each step, as CSV, TSV or parquet."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations import cells
from rl_lightning.data.demonstrations.flat import EPISODE_COLUMNS, FlatRecording
from rl_lightning.data.demonstrations.labels import code_of
from rl_lightning.data.demonstrations.matching import action_columns
from rl_lightning.data.demonstrations.naming import Naming, setting
from rl_lightning.data.demonstrations.recording import ACTIONS, NOT_NUMBERS, require
from rl_lightning.errors import DemonstrationError

_COUNTERS = ("step", "timestep", "time_step", "step_index", "step_idx", "frame_index")
_CLOCKS = ("timestamp", "datetime", "time", "t")
_SUMS = ("total", "totals", "grand total", "sum", "average", "mean")
_USUAL = re.compile(r"(next_)?(obs|observations?|state|actions?|action_mask|rewards?)(?:[._ ]?\[?(\d+)\]?)?", re.I)
_BOOKKEEPING = re.compile(
    r"|unnamed: \d+|__index_level_\d+__|.*[_ ]id|date|seed|returns?|(?:episode|total|cum[a-z]*)_(?:reward|return)", re.I
)

_MEND_ROW = "Correct it, or delete the row if it is no step."
_DECIMAL_COMMA = ". For decimal commas, give " + setting('decimal: ","')


class TableRecording(FlatRecording):
    """Rows may come in any order, if columns say whose they are and when.

    A row with no action, at an episode's end, is its final observation. Numbered columns with a usual name, such as
    `obs_0` and `obs_1`, are one column, `obs`.
    """

    keeps_types = False

    def __init__(self, path: Path, naming: Naming) -> None:
        super().__init__(path, naming)
        self.format = f"a table, as {cells.kind_of(path)}"
        self._table = cells.read_table(path, naming)
        self._faults: dict[str, dict[int, int]] = {}
        # The table's row for each step, and for the final observation that follows it, or -1.
        self._rows = np.flatnonzero(~self._are_blank(self._table.column_names))
        if not len(self._rows):
            raise DemonstrationError(f"{path} has no rows. Record some.")
        self._list_columns()
        ids = self._named("episode", EPISODE_COLUMNS)
        edges = self._set_finals_aside(self._sort(ids))
        self._divide(len(self._rows), edges, [] if ids else list(self.shapes))
        self._check_final_rewards()
        self._ids: list[str] = []
        if ids:
            self._name_episodes(ids)

    def _cells(self, name: str) -> Any:
        return self._table[name].chunk(0)

    def _are_blank(self, names: list[str]) -> np.ndarray:
        """For each of the table's rows, whether all these are."""
        return np.logical_and.reduce([cells.is_blank(self._table[name]) for name in names])

    def _list_columns(self) -> None:
        named = {column for columns in self._naming.columns.values() for column in columns}
        usual = {name: found for name in self._table.column_names if (found := _USUAL.fullmatch(name))}
        apart = {usual[name][2].lower() for name in usual.keys() & named}
        self._parts: dict[str, list[str]] = defaultdict(list)
        for name in self._table.column_names:
            found = usual.get(name)
            is_joined = found and found[2].lower() not in apart
            self._parts[f"{found[1] or ''}{found[2]}".lower() if found and is_joined else name].append(name)
        given = [each for key, own in self._naming.columns.items() if key.partition(".")[0] == "action" for each in own]
        acted = given or ACTIONS
        for column, names in self._parts.items():
            if len(names) > 1:
                if not all(usual[name][3] for name in names):
                    raise DemonstrationError(
                        f"{self.path} has both {names[0]} and {names[1]}. Name one in demo_columns."
                    )
                names.sort(key=lambda name: int(usual[name][3]))
            first = self._cells(names[0]).drop_null()
            if len(names) > 1:
                self.shapes[column] = (len(names),)
            elif len(first) and cells.is_text(first) and not cells.holds_numbers(first):
                if column in acted:
                    self.shapes[column], self.words[column] = (), first.unique().to_pylist()
                else:
                    self._add_text(column)
            elif not len(first) or not cells.holds_numbers(first):
                self.unusable[column] = NOT_NUMBERS if len(first) else "it is blank"
            else:
                row = cells.numbers(first[:1], self._naming.decimal)
                self._add_array(column, row.shape[1:], row.dtype)
        self.layout.update(filter(_BOOKKEEPING.fullmatch, self._parts))

    def _ranks(self, columns: tuple[str, ...]) -> np.ndarray:
        """Numbers that sort `_rows` as these columns do, and are equal where they all are."""
        ranks = np.zeros(len(self._rows), np.int64)
        for column in columns:
            values = self._cells(self._parts[column][0]).take(self._rows)
            for row in self._rows[cells.is_blank(values)][:1]:
                raise DemonstrationError(f"Column {column} of {self.path} is blank in {self._row(row)}. {_MEND_ROW}")
            own = require("pyarrow.compute").rank(values, tiebreaker="dense").to_numpy().astype(np.int64)
            ranks = np.unique(ranks * (len(own) + 1) + own, return_inverse=True)[1]
        return ranks

    def _sort(self, ids: tuple[str, ...]) -> np.ndarray | None:
        """Put `_rows` in order. Returns whether each is the last of its id or count, unless nothing says."""
        owners, columns = self._ranks(ids), self._step_columns()
        order = np.argsort(owners, kind="stable")
        edges = np.diff(owners[order]) > 0
        if columns:
            steps, name = self._ranks(columns), ", ".join(columns)
            by_step = np.lexsort([steps, owners])
            # A clock that nobody named might be any measured time.
            may_sort = "step" in self._naming.columns or name.lower() in _COUNTERS
            if may_sort and (edges | (np.diff(steps[by_step]) > 0)).all():
                order = by_step
            goes_back = ~edges & (np.diff(steps[order]) <= 0)
            for place in np.flatnonzero(goes_back & (steps[order][1:] > 0))[:1]:
                raise DemonstrationError(self._out_of_order(name, *self._rows[order[place : place + 2]]))
            edges |= goes_back
        self._rows = self._rows[order]
        self.facts["Order"] = f"by column {', '.join(columns)}" if columns else "the file's"
        self.facts["Order"] += f", within each {', '.join(ids)}" if ids else ""
        return np.append(edges, True) if ids or edges.any() else None

    def _step_columns(self) -> tuple[str, ...]:
        named = {column for columns in self._naming.columns.values() for column in columns}
        # `T` is a temperature more often than a time.
        clocks = [each for each in _CLOCKS if each not in named and (each != "t" or each in self.shapes)]
        columns = self._named("step", [*_COUNTERS, *clocks])
        for column in columns:
            if cells.is_text(self._cells(self._parts[column][0])):
                if column.lower() in _CLOCKS and "step" not in self._naming.columns:
                    return ()
                raise DemonstrationError(
                    f"Column {column} of {self.path} cannot order its rows, since it holds text. Write numbers, or "
                    f"times such as 2026-01-31 08:30:00. If the rows are in order, give {setting('step: []')}."
                )
        return columns

    def _out_of_order(self, step: str, earlier: int, later: int) -> str:
        return (
            f"Column {step} of {self.path} does not rise from {self._row(earlier)} to {self._row(later)}, which seem "
            "to be of one episode. Delete a row that is there twice. Or say in demo_columns what tells episodes apart, "
            f"as in {{episode: [machine, batch]}}, what sorts their rows, as in {{step: {step}}}, or with "
            "{step: []} that they are in order."
        )

    def _set_finals_aside(self, edges: np.ndarray | None) -> np.ndarray | None:
        """Leave just the steps in `_rows`. Returns `edges` for those."""
        self._finals_after = np.full(len(self._rows), -1)
        acted = [column for columns in action_columns(self, self._naming.columns).values() for column in columns]
        names = [name for column in acted for name in self._parts.get(column, ())]
        if not names or not (is_idle := self._are_blank(names)[self._rows]).any():
            return edges
        is_last = np.arange(len(is_idle)) == len(is_idle) - 1 if edges is None else edges
        flagged = [
            self._is_set(each, self._rows, is_idle) for columns in self._flag_columns.values() for each in columns
        ]
        is_flagged = np.logical_or.reduce([np.zeros_like(is_idle), *flagged])
        is_final = is_idle & (is_last | is_flagged | np.roll(is_flagged, 1)) & ~np.roll(is_idle | is_last, 1)
        precedes = np.roll(is_final, -1)
        self._finals_after = np.where(precedes, np.roll(self._rows, -1), -1)[~is_final]
        self._rows = self._rows[~is_final]
        return None if edges is None else (edges | precedes)[~is_final]

    def _check_final_rewards(self) -> None:
        rows = self._finals_after[self._finals_after >= 0]
        for column in self._reward_columns if len(rows) else ():
            for row in rows[np.nan_to_num(self._numbers(column, rows)).reshape(len(rows), -1).any(1)][:1]:
                self.doubt = (
                    f"Column {column} of {self.path} has a reward in {self._row(row)}, which has no action. Put each "
                    "reward in the row of the action that earned it."
                )

    def _name_episodes(self, columns: tuple[str, ...]) -> None:
        """Ids that can serve as the episodes' numbers do."""
        first = self._rows[self._stops - self._counts]
        ids = [self._cells(self._parts[column][0]).take(first).to_pylist() for column in columns]
        are_counts = all(isinstance(each, int | float) and 0 <= each < 2**32 and each % 1 == 0 for each in ids[0])
        if len(ids) == 1 and are_counts and len(set(ids[0])) == len(first):
            self._number(list(map(int, ids[0])))
            return
        self._ids = [" ".join(map(str, parts)) for parts in zip(*ids, strict=True)]
        for number, name in enumerate(self._ids):
            if name.lower() in _SUMS and self._counts[number] == 1:
                raise DemonstrationError(f"{self.path} has a {name} in {self._row(first[number])}. Delete that row.")
            self.groups.setdefault(name, []).append(number)

    def _numbers(self, column: str, rows: np.ndarray) -> np.ndarray:
        if column in self.texts:
            return self._cells(self._parts[column][0]).take(rows).to_numpy(zero_copy_only=False)
        parts = [self._cell_numbers(name, rows, column in self.words) for name in self._parts[column]]
        return parts[0] if len(parts) == 1 else np.column_stack(parts)

    def _cell_numbers(self, name: str, rows: np.ndarray, are_words: bool) -> np.ndarray:
        values = self._cells(name).take(rows)
        return cells.mapped(values, code_of) if are_words else cells.numbers(values, self._naming.decimal)

    def _steps(self, column: str) -> np.ndarray:
        return self._numbers(column, self._rows)

    def _finals(self, column: str) -> tuple[np.ndarray, np.ndarray] | None:
        rows = self._finals_after[self._stops - 1]
        has_final = (rows >= 0) & ~self._are_blank(self._parts[column])[rows]
        return (self._numbers(column, rows[has_final]), has_final) if has_final.any() else super()._finals(column)

    def _flags(self, column: str) -> np.ndarray:
        """An ending may be flagged in the last step's row, or in the final observation's."""
        flags, has_final = self._is_set(column, self._rows, False), self._finals_after >= 0
        if has_final.any():
            flags[has_final] |= self._is_set(column, self._finals_after[has_final], True)
        return flags

    def _is_set(self, column: str, rows: np.ndarray, may_be_blank: Any) -> np.ndarray:
        """A blank is false in a column that has no other way to say so."""
        values, is_blank = self._numbers(column, rows).ravel(), self._are_blank(self._parts[column])[rows]
        for row in rows[~np.isin(values, (0, 1)) & ~(is_blank & (may_be_blank | (0 not in values)))][:1]:
            cell = self._cell(self._parts[column][0], row)
            raise DemonstrationError(
                f"Column {column} of {self.path} is {cell} in {self._row(row)}, and not 1 or 0. {_MEND_ROW}"
            )
        return values == 1

    def check(self, episode: int, column: str, is_action: bool) -> None:
        """Name a cell that is no number as it is written."""
        if column not in self._faults:
            values = self._column(column)
            wrong = np.flatnonzero(~np.isfinite(values.values).reshape(len(values.values), -1).all(1))[::-1]
            owners = np.searchsorted(values.starts, wrong, "right") - 1
            self._faults[column] = dict(zip(owners.tolist(), (wrong - values.starts[owners]).tolist(), strict=True))
        if (step := self._faults[column].get(self._places[episode])) is None:
            return
        row = self._row_of(episode, step)
        is_next = step == self.lengths[episode] and row in self._rows
        for name in self._parts[f"next_{column}" if is_next else column]:
            if not np.isfinite(self._cell_numbers(name, np.array([row]), column in self.words)).all():
                cell = self._cell(name, row)
                hint = "" if cell == "blank" else ", which is no plain number"
                hint += _DECIMAL_COMMA if "," in cell and "." not in cell and self._naming.decimal == "." else ""
                raise ValueError(f"{name} is {cell} at {self.moment(episode, step)}{hint}")

    def _cell(self, name: str, row: int) -> str:
        value = self._cells(name)[int(row)].as_py()
        return "blank" if value is None else f"{value!r:.40}"

    def _row_of(self, episode: int, step: int) -> int:
        index, length = self._places[episode], self.lengths[episode]
        last = self._stops[index] - 1
        if step == length and self._finals_after[last] >= 0:
            return int(self._finals_after[last])
        return int(self._rows[min(last, last + 1 - length + step)])

    def _row(self, row: int) -> str:
        """As a spreadsheet counts them."""
        return f"row {row + 1 + (cells.kind_of(self.path) != 'parquet')}"

    def title(self, episode: int) -> str:
        return f"{episode} ({self._ids[episode]})" if self._ids else str(episode)

    def moment(self, episode: int, step: int) -> str:
        return f"step {step} ({self._row(self._row_of(episode, step))})"
