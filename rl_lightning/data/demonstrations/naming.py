"""`demo_columns`, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_lightning import checks
from rl_lightning.errors import ConfigError

# For an entry's key or name, its column, or several that are joined.
Sources = Mapping[str, tuple[str, ...]]
DemoColumns = Mapping[str, bool | int | str | Sequence[str]]
# These say how a log is laid out, and name no entry. An empty list says that no column does, whatever its name.
LAYOUT_KEYS = ("episode", "step", "terminated", "truncated", "done")


@dataclass(frozen=True)
class Naming:
    """What a user says of a recording.

    Attributes:
        time_limit: The steps after which a log's episodes were cut short.
        terminates: Whether every episode of a log ends for good, or none does, where no column says.
        separator, decimal: What a table's text has between columns, if not its usual, and within numbers.
        gaps: Whether to `cut` a table's episodes where its steps skip, or to `join` the rows.
        env_limit: The time limit of the env that it is used with.
    """

    columns: Sources = field(default_factory=dict)
    time_limit: int | None = None
    terminates: bool | None = None
    separator: str | None = None
    decimal: str = "."
    gaps: str | None = None
    env_limit: int | None = None

    @property
    def named(self) -> set[str]:
        return {column for columns in self.columns.values() for column in columns}

    @classmethod
    def of(cls, demo_columns: DemoColumns) -> "Naming":
        rest = dict(demo_columns)
        limit = checks.count("time_limit in demo_columns", rest.pop("time_limit")) if "time_limit" in rest else None
        terminates = bool(rest.pop("terminated")) if isinstance(rest.get("terminated"), bool) else None
        marks: dict[str, Any] = {key: _read_mark(key, rest.pop(key)) for key in ("separator", "decimal") if key in rest}
        if "gaps" in rest:
            if rest["gaps"] not in ("cut", "join"):
                raise ConfigError(f"The gaps in demo_columns must be cut or join, not {rest['gaps']!r}.")
            marks["gaps"] = rest.pop("gaps")
        columns = {key: _read_columns(key, columns) for key, columns in rest.items()}
        return cls(columns, limit, terminates, **marks)


def setting(text: str) -> str:
    """How a message spells an entry of `demo_columns`."""
    return f"--data.demo_columns '{{{text}}}'"


def _read_mark(key: str, mark: object) -> str:
    if not (isinstance(mark, str) and len(mark) == 1 and mark.isascii()):
        raise ConfigError(f"The {key} in demo_columns must be one character, in quotes, not {mark!r}.")
    return mark


def _read_columns(key: str, columns: object) -> tuple[str, ...]:
    names = tuple(columns) if isinstance(columns, list | tuple) else (columns,)
    if not (names or key in LAYOUT_KEYS) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"demo_columns must give {key} a column's name or a list of them, not {columns!r}.")
    return names
