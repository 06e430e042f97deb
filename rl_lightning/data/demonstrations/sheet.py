"""A table's cells, by column and by the file's rows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations import cells
from rl_lightning.data.demonstrations.labels import code_of
from rl_lightning.data.demonstrations.naming import Naming, setting
from rl_lightning.data.demonstrations.recording import require
from rl_lightning.errors import DemonstrationError

_USUAL = re.compile(r"(next_)?(obs|observations?|state|actions?|action_mask|rewards?)(?:[._ ]?\[?(\d+)\]?)?", re.I)
_MEND_ROW = "Correct it, or delete the row if it is no step."


class Sheet:
    """Usual names count in any case. Numbered ones, such as `obs_0` and `obs_1`, are one column, `obs`.

    Attributes:
        parts: The file's columns that make each column.
        coded: The columns whose text is read as `code_of` it.
    """

    def __init__(self, path: Path, naming: Naming) -> None:
        self.path, self._decimal, self._table = path, naming.decimal, cells.read_table(path, naming)
        self.coded: set[str] = set()
        usual = {name: found for name in self._table.column_names if (found := _USUAL.fullmatch(name))}
        # What the user names stays as the file has it.
        apart = {usual[name][2].lower() for name in usual.keys() & naming.named}
        parts: dict[str, list[str]] = defaultdict(list)
        for name in self._table.column_names:
            found = usual.get(name)
            parts[f"{found[1] or ''}{found[2]}".lower() if found and found[2].lower() not in apart else name] += [name]
        for names in (each for each in parts.values() if len(each) > 1):
            if not all(usual[name][3] for name in names):
                raise DemonstrationError(f"{path} has both {names[0]} and {names[1]}. Name one in demo_columns.")
            names.sort(key=lambda name: int(usual[name][3]))
        self.parts = dict(parts)

    def cells(self, column: str) -> Any:
        """An Arrow array, of a column that has one part."""
        return self._table[self.parts[column][0]].chunk(0)

    def has_order(self, column: str) -> bool:
        """Whether each cell is one number or one time."""
        types, kind = require("pyarrow").types, self.cells(column).type
        return types.is_integer(kind) or types.is_floating(kind) or types.is_temporal(kind)

    def varies(self, column: str) -> bool:
        return len(self.cells(column).drop_null().unique()) > 1

    def are_blank(self, columns: Iterable[str]) -> np.ndarray:
        """For each row, whether all these are."""
        return np.logical_and.reduce(
            [cells.is_blank(self._table[name]) for each in columns for name in self.parts[each]]
        )

    def numbers(self, column: str, rows: np.ndarray) -> np.ndarray:
        """[rows, ...], with NaN for a cell that is no number."""
        parts = [self._numbers(name, rows, column) for name in self.parts[column]]
        return parts[0] if len(parts) == 1 else np.column_stack(parts)

    def _numbers(self, name: str, rows: np.ndarray, column: str) -> np.ndarray:
        values = self._table[name].chunk(0).take(rows)
        return cells.mapped(values, code_of) if column in self.coded else cells.numbers(values, self._decimal)

    def flags(self, column: str, rows: np.ndarray, may_be_blank: np.ndarray | bool = False) -> np.ndarray:
        """A blank is false in a column that has no other way to say so."""
        values, is_blank = self.numbers(column, rows).ravel(), self.are_blank([column])[rows]
        for row in rows[~np.isin(values, (0, 1)) & ~(is_blank & (may_be_blank | (0 not in values)))][:1]:
            cell = self._shown(self.parts[column][0], row)
            raise DemonstrationError(
                f"Column {column} of {self.path} is {cell} in {self.row(row)}, and not 1 or 0. {_MEND_ROW} If the "
                f"column marks no ending, say that none does, as in {setting('truncated: []')}."
            )
        return values == 1

    def ranks(self, columns: Sequence[str], rows: np.ndarray) -> np.ndarray:
        """Numbers from 0 that sort the rows as these columns do, and are equal where they all are."""
        ranks = np.zeros(len(rows), np.int64)
        for column in columns:
            for row in rows[self.are_blank([column])[rows]][:1]:
                raise DemonstrationError(f"Column {column} of {self.path} is blank in {self.row(row)}. {_MEND_ROW}")
            own = require("pyarrow.compute").rank(self.cells(column).take(rows), tiebreaker="dense").to_numpy()
            ranks = np.unique(ranks * (len(own) + 1) + own.astype(np.int64), return_inverse=True)[1]
        return ranks

    def fault(self, column: str, row: int, moment: str) -> str:
        """What is written in place of a number."""
        wrong = (
            each for each in self.parts[column] if not np.isfinite(self._numbers(each, np.array([row]), column)).all()
        )
        cell = self._shown(name := next(wrong), row)
        hint = "" if cell == "blank" else ", which is no plain number"
        if "," in cell and "." not in cell and self._decimal == ".":
            hint += ". For decimal commas, give " + setting('decimal: ","')
        return f"{name} is {cell} at {moment}{hint}"

    def _shown(self, name: str, row: int) -> str:
        value = self._table[name][int(row)].as_py()
        return "blank" if value is None else f"{value!r:.40}"

    def row(self, row: int) -> str:
        """As a spreadsheet counts them."""
        return f"row {row + 1 + (cells.kind_of(self.path) != 'parquet')}"
