"""What unquoted text means in a config, and writing configs so that they read back the same."""

import re
from typing import Any

import yaml

# The first line of a run's config.yaml says whose folder it is.
RUN_MARK = "# rl-lightning run "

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


class _Writer(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        needs_quotes = not isinstance(read_scalar(text), str)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="'" if needs_quotes else None)


_Writer.add_representer(str, _Writer.represent_text)


def write_yaml(config: dict[str, Any]) -> str:
    """YAML that the command line turns into the same data."""
    return yaml.dump(config, Dumper=_Writer, sort_keys=False)
