"""What the user wrote, with where they wrote it: flags, files and checkpoints all become `Value` trees."""

from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any

from rl_lightning.errors import ConfigError


@dataclass(frozen=True)
class Value:
    """A scalar, a list of values or a dict of values.

    Attributes:
        data: The meaning.
        origin: The place, such as `run.yaml, line 3`. A flag has none, because its key names it.
        text: The spelling, for arguments that take text: `--name 1e3` is not a thousand.
    """

    data: Any
    origin: str = ""
    text: str | None = None

    @classmethod
    def of(cls, data: Any, origin: str = "") -> "Value":
        if isinstance(data, dict):
            return cls({key: cls.of(item, origin) for key, item in data.items()}, origin)
        if isinstance(data, list | tuple):
            return cls([cls.of(item, origin) for item in data], origin)
        return cls(data, origin, str(data) if isinstance(data, str | Real | PathLike) else None)

    @property
    def is_bare_flag(self) -> bool:
        return self.data is True and self.text is None

    def plain(self, text: type[str] = str) -> Any:
        if isinstance(self.data, dict):
            return {key: item.plain(text) for key, item in self.data.items()}
        if isinstance(self.data, list):
            return [item.plain(text) for item in self.data]
        return text(self.data) if isinstance(self.data, str) else self.data

    def under(self, dotted_key: str) -> "Value":
        """This value, nested in one dict for each part of the key."""
        value = self
        for part in reversed(dotted_key.split(".")):
            value = Value({part: value}, self.origin)
        return value

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {message}" if self.origin else message)


class Saved(Value):
    """A value from a run's own config, which may be for a flag of another CLI than this one."""
