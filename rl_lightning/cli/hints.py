"""Reads a type hint as the kinds of value that a config may give for it."""

import inspect
from collections import abc
from datetime import timedelta
from enum import Enum
from os import PathLike
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from rl_lightning.cli.values import Value
from rl_lightning.errors import did_you_mean
from rl_lightning.yaml_text import read_scalar

# Each member of a union, with its own type arguments. Every container counts as `list` or `dict`.
Kinds = dict[Any, tuple[Any, ...]]

_SAME: dict[Any, Any] = dict.fromkeys((abc.Sequence, abc.Iterable, abc.Collection, tuple), list)
_SAME |= {abc.Mapping: dict, object: Any, inspect.Parameter.empty: Any}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_WORDS |= {list: "a list in square brackets", dict: "a mapping, such as {key: value}"}
PLAIN = {*_WORDS, Any, Literal, NoneType}


def kinds_of(hint: Any) -> Kinds:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin not in (Union, UnionType, Annotated):
        return {Any if isinstance(hint, str) else _SAME.get(origin, origin): arguments}
    kinds: Kinds = {}
    for member in arguments[:1] if origin is Annotated else arguments:
        kinds |= {kind: (*kinds.get(kind, ()), *own) for kind, own in kinds_of(member).items()}
    return kinds


def base_classes(kinds: Kinds) -> list[type]:
    """The members that are written as a class and its arguments."""
    classes = [kind for kind in kinds if inspect.isclass(kind) and kind not in (*PLAIN, abc.Callable, set)]
    return [kind for kind in classes if not issubclass(kind, Enum | PathLike | timedelta | type)]


def convert(kinds: Kinds, value: Value) -> Any:
    """What the parser would refuse, as the type that it wants: `1000000.0` for a count, or `123` for text."""
    data, literals = value.data, kinds.get(Literal, ())
    if isinstance(data, str) and data and not kinds.keys() & {str, Any}:
        # Quotes around a number cannot mean text where no text is taken.
        data = read_scalar(data)
    # 1.0 stays a float where both would do: Lightning reads it as a fraction, and 1 as a count.
    if int in kinds and type(data) is float and data.is_integer() and (float not in kinds or data > 1):
        return int(data)
    if Any in kinds or type(data) in kinds or data in literals:
        return data
    if float in kinds and (type(data) is int or value.text in ("inf", "-inf")):
        return float(data)
    if bool in kinds and data in (0, 1):
        return bool(data)
    return value.text if value.text and data is not None and (str in kinds or value.text in literals) else data


def complaint(kinds: Kinds, key: str, value: Value) -> str:
    literals = list(dict.fromkeys(map(str, kinds.get(Literal, ()))))
    *others, last = *literals, *(_WORDS[kind] for kind in _WORDS if kind in kinds), *map(_named, base_classes(kinds))
    wanted = f"{', '.join(others)} or {last}" if others else last
    if value.is_bare_flag:
        return f"--{key} needs a value: {wanted}."
    given = repr(value.text or value.plain())
    nearest = did_you_mean(value.text or "", literals)
    return f"{key} must be {wanted}, not {given if len(given) < 80 else given[:76] + '...'}.{nearest}"


def _named(base: type) -> str:
    return f"a {base.__name__} with its arguments"
