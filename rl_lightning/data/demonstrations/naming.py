"""`demo_columns`, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rl_lightning import checks
from rl_lightning.errors import ConfigError

# For an entry's key or name, its column, or several that are joined.
Sources = Mapping[str, tuple[str, ...]]
DemoColumns = Mapping[str, bool | int | str | Sequence[str]]


@dataclass(frozen=True)
class Naming:
    """What a user says of a recording.

    Attributes:
        time_limit: The steps after which a log's episodes were cut short.
        terminates: Whether every episode of a log ends for good, or none does, where no column says.
        env_limit: The time limit of the env that it is used with.
    """

    columns: Sources = field(default_factory=dict)
    time_limit: int | None = None
    terminates: bool | None = None
    env_limit: int | None = None

    @classmethod
    def of(cls, demo_columns: DemoColumns) -> "Naming":
        rest = dict(demo_columns)
        limit = checks.count("time_limit in demo_columns", rest.pop("time_limit")) if "time_limit" in rest else None
        terminates = bool(rest.pop("terminated")) if isinstance(rest.get("terminated"), bool) else None
        return cls({key: _read_columns(key, columns) for key, columns in rest.items()}, limit, terminates)


def setting(text: str) -> str:
    """How a message spells an entry of `demo_columns`."""
    return f"--data.demo_columns '{{{text}}}'"


def _read_columns(key: str, columns: object) -> tuple[str, ...]:
    names = tuple(columns) if isinstance(columns, list | tuple) else (columns,)
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"demo_columns must give {key} a column's name or a list of them, not {columns!r}.")
    return names
