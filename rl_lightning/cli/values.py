"""What the user wrote, with where they wrote it: flags, files and checkpoints all become `Value` trees."""

import re
from dataclasses import dataclass
from typing import Any

from rl_lightning.errors import ConfigError

_WORDS = {
    spelling: meaning
    for meaning, words in [(True, "true yes on"), (False, "false no off"), (None, "null ~")]
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"None": None, "": None}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_DECIMAL = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?P<exponent>[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_LONGEST_NUMBER = 100


def read_scalar(text: str) -> Any:
    """The meaning of unquoted text.

    PyYAML's own rules would make `1e-3` text, `010` eight and `1:30` ninety. Here numbers are decimal, and a
    whole one in exponent form is an int, so that `1e3` also counts things where no type says so.
    """
    if text in _WORDS:
        return _WORDS[text]
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if match := _DECIMAL.fullmatch(text):
        number = float(text)
        return int(number) if match["exponent"] and number.is_integer() and abs(number) < 2**53 else number
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else text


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
        return cls(data, origin, None if data is None else str(data))

    def plain(self) -> Any:
        if isinstance(self.data, dict):
            return {key: item.plain() for key, item in self.data.items()}
        if isinstance(self.data, list):
            return [item.plain() for item in self.data]
        return self.data

    def under(self, dotted_key: str) -> "Value":
        """This value, nested in one dict for each part of the key."""
        value = self
        for part in reversed(dotted_key.split(".")):
            value = Value({part: value}, self.origin)
        return value

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {message}" if self.origin else message)
