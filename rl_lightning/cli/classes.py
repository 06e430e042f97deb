"""Finds the classes that a config names, and what their constructors take."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

# Unlike `inspect`, it follows **kwargs into base classes. jsonargparse has no public name for it.
from jsonargparse._parameter_resolvers import ParamData, get_signature_parameters

from rl_lightning import ALGORITHMS
from rl_lightning.algorithms.base import Algorithm
from rl_lightning.cli.values import Value
from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.naming import import_named
from rl_lightning.runtime.config import class_path


@cache
def parameters(function: Callable[..., Any]) -> dict[str, ParamData]:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    found = get_signature_parameters(function, logger=False)
    return {each.name: each for each in found if each.kind not in variadic and not each.name.startswith("_")}


def is_ours(function: Callable[..., Any]) -> bool:
    return _package(function) == "rl_lightning"


def _package(function: Callable[..., Any]) -> str:
    return function.__module__.partition(".")[0]


def _family(base: type[Any]) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _family(subclass)


def short_names(bases: Sequence[type]) -> dict[str, str]:
    """Import paths of the classes that go by a bare name: our public ones, then Lightning's own."""
    if Algorithm in bases:
        return dict(ALGORITHMS)
    family = [member for base in bases for member in _family(base) if not member.__name__.startswith("_")]
    ours = [member for member in family if class_path(member) == f"rl_lightning.{member.__name__}"]
    stock = [member for member in family if _package(member) == _package(bases[0]) and not is_ours(member)]
    return {member.__name__: class_path(member) for member in ours + stock}


def import_path(name: Value, bases: Sequence[type], key: str) -> str:
    """The import path that a name stands for. Nothing is imported."""
    text = name.text or str(name.plain())
    known = short_names(bases)
    if text in known:
        return known[text]
    for short, path in known.items():
        if text.lower() in (short.lower(), path.rpartition(".")[2].lower()):
            return path
    parts = text.replace(":", ".", 1).split(".")
    if len(parts) > 1 and all(part.isidentifier() for part in parts) and parts[-1] != "py":
        return ".".join(parts)
    choices = f"one of {', '.join(known)}, or " if len(known) <= 12 else ""
    raise name.error(
        f"{key}: {text!r} is unknown.{did_you_mean(text, known)} "
        f"Give {choices}an import path such as my_module.My{bases[0].__name__}."
    )


def import_class(path: str, name: Value, bases: Sequence[type], key: str) -> type:
    try:
        found = import_named(path, key)
    except ConfigError as error:
        raise name.error(str(error)) from None
    if not (inspect.isclass(found) and issubclass(found, tuple(bases))):
        raise name.error(f"{key}: {path} must be a subclass of {' or '.join(b.__name__ for b in bases)}.")
    if inspect.isabstract(found):
        lacking = ", ".join(sorted(vars(found)["__abstractmethods__"]))
        raise name.error(f"{key}: {path} is abstract. Name a subclass that defines {lacking}.")
    return found
