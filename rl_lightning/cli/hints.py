"""Reads a type hint as the kinds of value that a config may give for it."""

import inspect
from collections import abc
from dataclasses import is_dataclass
from datetime import timedelta
from enum import Enum
from os import PathLike
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from rl_lightning.cli.values import Value
from rl_lightning.errors import did_you_mean
from rl_lightning.yaml_text import read_scalar

MISMATCH: Any = object()

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}
_SEQUENCES = (list, tuple, abc.Sequence, abc.Iterable, abc.Collection)
_MAPPINGS = (dict, abc.Mapping)
_WRITTEN_AS_TEXT = (Enum, PathLike, timedelta, type)


class Hint:
    """The members of a union, sorted by how each is written.

    Attributes:
        scalars: Those of bool, int, float, str and None that it admits.
        literals: The values of its `Literal` members.
        sequence: The container type of its list-like member, whose entries have the type `item`.
        entry: The type of its mapping member's values.
        group: A dataclass, written as its fields.
        classes: Base classes, written as the name and the arguments of a subclass.
        others: The rest, such as paths, enums and callables, which jsonargparse converts.
    """

    def __init__(self, annotation: Any) -> None:
        self.anything = False
        self.scalars: list[type] = []
        self.literals: list[Any] = []
        self.sequence: type | None = None
        self.item: Any = Any
        self.entry: Any = None
        self.group: type | None = None
        self.classes: list[type] = []
        self.others: list[Any] = []
        self._add(annotation)

    def _add(self, member: Any) -> None:
        origin, arguments = get_origin(member) or member, get_args(member)
        if origin in (Union, UnionType):
            for argument in arguments:
                self._add(argument)
        elif origin is Annotated:
            self._add(arguments[0])
        elif origin in (Any, object, inspect.Parameter.empty) or isinstance(member, str):
            self.anything = True
        elif origin is Literal:
            self.literals += arguments
        elif origin in _SCALARS:
            self.scalars.append(origin)
        elif origin in _SEQUENCES:
            self.sequence = origin
            items = set(arguments) - {...}
            self.item = items.pop() if len(items) == 1 else Any
        elif origin in _MAPPINGS:
            self.entry = arguments[1] if arguments else Any
        elif not inspect.isclass(origin) or origin is abc.Callable or issubclass(origin, _WRITTEN_AS_TEXT):
            self.others.append(member)
        elif is_dataclass(origin):
            self.group = origin
        else:
            self.classes.append(origin)

    @property
    def takes_spec(self) -> bool:
        """Whether the receiver builds `{class_path, init_args}` itself, as it does wrappers and encoders."""
        return self.anything or (str in self.scalars and self.entry is Any)

    def scalar(self, value: Value) -> Any:
        """The value as one of the scalar types or literals, or MISMATCH."""
        data = value.data
        if isinstance(data, str) and data and str not in self.scalars:
            # Quotes around a number cannot mean text where no text is taken.
            data = read_scalar(data)
        for literal in self.literals:
            if (type(literal), literal) == (type(data), data) or (value.text and literal == value.text):
                return literal
        # 1.0 stays a float where both would do: Lightning reads it as a fraction, and 1 as a count.
        is_count = type(data) is float and data.is_integer() and (float not in self.scalars or data > 1)
        if is_count and int in self.scalars:
            return int(data)
        if type(data) in self.scalars:
            return data
        if float in self.scalars and (type(data) is int or value.text in ("inf", "-inf")):
            return float(data)
        if bool in self.scalars and type(data) is int and data in (0, 1):
            return bool(data)
        if str in self.scalars and value.text and not (self.sequence and isinstance(data, list)):
            return MISMATCH if self.entry and isinstance(data, dict) else value.text
        return MISMATCH

    def complaint(self, key: str, value: Value) -> str:
        kinds = list(dict.fromkeys(map(str, self.literals)))
        kinds += [words for scalar, words in _SCALARS.items() if scalar in self.scalars and words != "null"]
        kinds += ["a list in square brackets"] * bool(self.sequence)
        kinds += ["a mapping, such as {key: value}"] * bool(self.entry or self.group)
        kinds += [f"the name of a {base.__name__} class" for base in self.classes]
        wanted = " or ".join(filter(None, [", ".join(kinds[:-1]), *kinds[-1:]]))
        if is_bare_flag(value):
            return f"--{key} needs a value: {wanted}."
        given = repr(value.text or value.plain())
        nearest = did_you_mean(value.text or "", map(str, self.literals))
        return f"{key} must be {wanted}, not {given if len(given) < 80 else given[:76] + '...'}.{nearest}"


def is_bare_flag(value: Value) -> bool:
    return value == Value(True)
