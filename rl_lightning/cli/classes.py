"""Finds the classes that a config names."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from rl_lightning import ALGORITHMS, __all__
from rl_lightning.algorithms.base import Algorithm
from rl_lightning.cli.values import Value
from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.naming import import_named, look_up
from rl_lightning.runtime.config import class_path


def _family(base: type[Any]) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _family(subclass)


def import_path(name: Value, bases: Sequence[type], key: str) -> str:
    """The import path that a name stands for. Nothing is imported."""
    text = name.text or str(name.plain())
    family = [each for base in bases for each in _family(base) if each.__name__[0] != "_" and _has_short_name(each)]
    # Ours come first, so that they win over Lightning's of the same name in another letter case.
    known = {each.__name__: class_path(each) for each in sorted(family, key=is_ours, reverse=True)}
    offered = ALGORITHMS if Algorithm in bases else known
    if name.is_bare_flag:
        raise name.error(f"--{key} needs a value, such as {next(iter(offered))}.")
    if path := known.get(text) or look_up(text, offered):
        return path
    parts = text.replace(":", ".", 1).split(".")
    if len(parts) > 1 and all(part.isidentifier() for part in parts) and parts[-1] != "py":
        return ".".join(parts)
    choices = f"one of {', '.join(offered)}, or " if len(offered) <= 12 else ""
    raise name.error(
        f"{key}: {text!r} is unknown.{did_you_mean(text, offered)} "
        f"Give {choices}an import path such as my_module.My{bases[0].__name__}."
    )


def _has_short_name(cls: type) -> bool:
    return cls.__name__ in __all__ if is_ours(cls) else cls.__qualname__.isidentifier()


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("rl_lightning.")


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
