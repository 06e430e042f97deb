"""Finds secrets by their names and inside URIs, for whatever leaves the machine."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from rl_lightning.errors import ConfigError

MASK = "<masked>"

_ALWAYS = re.compile(
    r"pass_?(word|wd|phrase|code)|(api|access|secret|private|license|licence|account|signing|encryption)_?key"
    r"|(access|auth|api|bearer|refresh|session)_?token|client_?secret|authorization"
    r"|(^|_)(pass|pwd?|secrets?|token|credentials?|creds|auth|cookies?|bearer|jwt|sig|signature)_?\d*$"
)
_NEVER = re.compile(r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop)_token$|_(file|path|dir)$")
# What tells `openai_key: sk-…` from `obs_key: state`.
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+/=-]{16,}")
# A password may hold a slash, but what follows a port is a path.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:@]*:(?!\d+/)[^\s@'\"]*)@")
_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,80})['"]?(?:=|: )[ \t]*""")
_VALUE = re.compile(r"""(['"])(.*?)\1|()((?:Bearer |Basic )?[^\s&;,'"=()\[\]{}]+)""")
_BEARER = re.compile(r"(?<=\bBearer )[\w.~+/=-]{8,}")


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()


def is_secret(name: str, value: Any) -> bool:
    """A switch or a small number is none, whatever it is called: it may be what sets a task apart."""
    if "." in name:
        return any(is_secret(part, value) for part in name.split("."))
    words = _words(name)
    if _NEVER.search(words):
        return False
    if _ALWAYS.search(words):
        is_plain = isinstance(value, str | int | float | None)
        return not (is_plain and re.fullmatch(r"|None|True|False|-?\d{1,3}|-?\d*\.\d+|-?[\d.]+e[-+]\d+", str(value)))
    return words.rpartition("_")[2] == "key" and isinstance(value, str) and bool(_RANDOM_TEXT.fullmatch(value))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the text gives a secret, as in `token=…` or `'api_key': '…'`."""
    for name in _NAME.finditer(text):
        if value := _VALUE.match(text, name.end()):
            group = 2 if value[1] else 4
            if is_secret(name[1], value[group]):
                yield value.span(group)
    yield from (match.span() for match in _BEARER.finditer(text))


def without_secrets(text: str, login: str = "") -> str:
    """Text with its named secrets masked, and `login` in the place of each URI's."""
    text, parts, done = _LOGIN.sub(login, text), [], 0
    for start, end in sorted(_spans(text)):
        parts += [text[done:start], MASK] if start >= done else []
        done = max(done, end)
    return "".join([*parts, text[done:]])


def masked(value: Any, name: str = "", found: set[str] | None = None, is_inside: bool = False) -> Any:
    """Nested data with a mark for every secret, which `found` gains. What holds none is returned itself."""
    is_inside = (is_inside or is_secret(name, value)) and not name.startswith("__")
    if isinstance(value, Mapping):
        items = {key: masked(item, str(key), found, is_inside) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if isinstance(value, list | tuple):
        # In a command line, a flag names the word after it.
        flags = [each if isinstance(each, str) and re.fullmatch(r"--[\w-]+", each) else "" for each in ("", *value)]
        entries = [masked(item, flag, found, is_inside) for item, flag in zip(value, flags, strict=False)]
        kind = list if isinstance(value, list) else tuple
        return value if all(new is old for new, old in zip(entries, value, strict=True)) else kind(entries)
    if is_inside and isinstance(value, str | bytes | int) and is_secret("password", value):
        secrets, text = [str(value)], MASK
    elif isinstance(value, str) and (text := without_secrets(value, f"{MASK}@")) != value:
        logins = [login[:-1].split(":", 1)[-1] for login in _LOGIN.findall(value)]
        secrets = logins + [value[start:end] for start, end in _spans(value)]
    else:
        return value
    if found is not None:
        found.update(secrets)
    return text


def refuse_masked(value: Any, key: str = "") -> None:
    """An uploaded copy of a config lacks its secrets, and their mark must not pass for them."""
    if isinstance(value, str) and MASK in value:
        raise ConfigError(f"{key} was masked when its file was uploaded. Give its real value again.")
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            refuse_masked(item, f"{key}.{name}".lstrip("."))
