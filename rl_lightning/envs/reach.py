"""Which of the process's generators an env's code names. A rare draw would go unseen by watching it alone."""

import dis
import random
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

# Their envs and wrappers draw from nothing but `np_random`.
_CAREFUL = {"gymnasium", "pettingzoo", "rl_lightning", *sys.stdlib_module_names}
# Stands for any call of a `sample` method, which may be a space's.
_SAMPLING = object()
_LIBRARIES = (sys.base_prefix + "/lib/", "site-packages", "dist-packages")
_OWNERS = {id(random.seed.__self__): "random", id(np.random.rand.__self__): "numpy"}  # type: ignore[attr-defined]


def reachable(layers: Sequence[Any], skipped: Collection[str]) -> list[Any]:
    """What the layers hold and their methods name, and so on through the same packages and the user's own files.

    Methods with a name in `skipped` are left out.
    """
    packages = {_package(cls) for layer in layers for cls in type(layer).__mro__}
    waiting = [*layers, *(value for layer in layers for value in getattr(layer, "__dict__", {}).values())]
    seen = {}
    while waiting:
        if id(item := waiting.pop()) not in seen:
            seen[id(item)] = item
            waiting += () if _generator_behind(item) else _leads(item, packages, skipped)
    return list(seen.values())


def generators_among(items: Sequence[Any]) -> set[str]:
    return {name for name in map(_generator_behind, items) if name}


def _package(item: Any) -> str:
    owner = item if isinstance(item, type | FunctionType) else type(item)
    return str(item.__name__ if isinstance(item, ModuleType) else owner.__module__).partition(".")[0]


def _generator_behind(item: Any) -> str | None:
    if item is _SAMPLING:
        return "spaces"
    if item is random or item is np.random or item is np.random.seed:
        return "random" if item is random else "numpy"
    if type(item).__name__ in ("method", "builtin_function_or_method"):
        return _OWNERS.get(id(item.__self__)) or ("torch" if item.__module__ == "torch" else None)
    # Any layer or distribution may draw.
    return "torch" if _package(item) == "torch" else None


def _leads(item: Any, packages: set[str], skipped: Collection[str]) -> list[Any]:
    if isinstance(item, partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, MethodType | staticmethod | classmethod | property):
        return [item.fget if isinstance(item, property) else item.__func__]
    if not isinstance(item, type | FunctionType):
        return [type(item)]
    file = getattr(sys.modules.get(item.__module__), "__file__", None) or ""
    if _package(item) in _CAREFUL or not (_package(item) in packages or all(part not in file for part in _LIBRARIES)):
        return list(getattr(item, "__bases__", ()))
    if isinstance(item, type):
        return [*item.__bases__, *(value for name, value in vars(item).items() if name not in skipped)]
    return list(_named_by(item))


def _named_by(function: FunctionType) -> Iterator[Any]:
    scope = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            scope[name] = cell.cell_contents
    for root, *attributes in _dotted_names(function.__code__):
        value = scope[root] if root in scope else function.__globals__.get(root, sys.modules.get(root))
        while attributes and isinstance(value, ModuleType) and _package(value) != "torch":
            value = vars(value).get(attributes.pop(0))
        yield from (value, _SAMPLING) if "sample" in attributes else (value,)


@lru_cache(maxsize=4096)
def _dotted_names(code: CodeType) -> list[list[str]]:
    """Such as `np.random.normal`. The first name is empty where it is not one of a module or a closure."""
    names: list[list[str]] = []
    is_open = False
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if not is_open:
                names.append([""])
            names[-1].append(each.argval)
            is_open = True
        elif each.opname != "EXTENDED_ARG" and (is_open := each.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "IMPORT_NAME")):
            names.append([each.argval])
    return names + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _dotted_names(inner)]
