"""Any object as plain data that tells it from others, and is the same in every process. It cannot be turned back."""

import dis
import inspect
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from rl_lightning.masking import is_secret, masked
from rl_lightning.naming import as_config, name_of

# They say how a thing is run, and not what it is.
INCIDENTAL = frozenset({"seed", "rng", "random_state", "np_random", "render_mode", "disable_env_checker"})
_DEPTH, _SMALL_ARRAY, _LARGE_ARRAY = 8, 16, 2**24
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_FAST")


def digest(value: Any) -> str:
    """Eight characters for plain data, on which no secret in it has any effect."""
    return f"{zlib.crc32(ascii(masked(value)).encode()):08x}"


def importable_name(value: Any, separator: str = ".") -> str | None:
    """A script's function has none: the next script has another of that name, or other globals."""
    with suppress(TypeError):
        name = name_of(value, separator)
        return name if inspect.isclass(value) or not name.startswith("__main__") else None
    return None


def describe_value(value: Any, depth: int = 0, seen: dict[int, Any] | None = None) -> Any:
    """`seen` holds each container and object with its description, so that none is walked twice."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    seen = {} if seen is None else seen
    if id(value) not in seen:
        seen[id(value)] = value, type(value).__name__
        # A user's object may raise anything when it is asked about itself.
        with suppress(Exception):
            if depth <= _DEPTH and not isinstance(value, Iterator):
                seen[id(value)] = value, _describe(value, lambda item: describe_value(item, depth + 1, seen))
    return seen[id(value)][1]


def _describe(value: Any, inner: Callable[[Any], Any]) -> Any:
    kind = type(value).__name__
    if isinstance(value, Enum):
        return f"{kind}.{value.name}"
    if isinstance(value, Mapping):
        # All of `os.environ` would set every run apart.
        return {str(key): inner(item) for key, item in value.items()} if kind != "_Environ" else kind
    if isinstance(value, list | tuple | set | frozenset):
        items = [inner(item) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    with suppress(TypeError):
        return as_config(value)
    if name := value.__name__ if inspect.ismodule(value) else importable_name(value):
        return name
    if inspect.isclass(value):
        # One that a function defines may close over that function's arguments.
        own = {name: item for name, item in vars(value).items() if name == "__init__" or name[:1] != "_"}
        return f"{value.__name__} {digest(inner([own, value.__bases__]))}"
    if isinstance(value, partial):
        return {"class_path": inner(value.func), "init_args": inner(dict(enumerate(value.args)) | value.keywords)}
    if isinstance(value, MethodType):
        return [inner(value.__self__), inner(value.__func__)]
    if isinstance(value, FunctionType):
        return f"function {digest(inner(ingredients(value)))}"
    with suppress(TypeError, RuntimeError, ValueError):
        # A dataset on disk passes for an array too.
        if hasattr(type(value), "__array__") and math.prod(getattr(value, "shape", ())) <= _LARGE_ARRAY:
            array = np.asarray(value)
            is_short = array.size <= _SMALL_ARRAY or array.dtype.hasobject
            return inner(array.tolist()) if is_short else f"array {array.shape} {zlib.crc32(array.tobytes()):08x}"
    state = inspect.getattr_static(value, "state_dict", None)
    fields = {name: getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())}
    fields = fields or getattr(value, "__dict__", {})
    public = {name: item for name, item in fields.items() if name[:1] != "_" and name not in INCIDENTAL}
    # A network's text gives its layers, and leaves out its weights, which a seed decides.
    return {"class_path": kind, **inner(public)} if public and not state else re.sub(r" at 0x\w+", "", repr(value))


def ingredients(function: FunctionType) -> list[Any]:
    """A function's operations, with the values that it takes from outside in the place of their names."""
    outside = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            outside[name] = cell.cell_contents
    own = inspect.signature(function, follow_wrapped=False).parameters
    defaults = {name: each.default for name, each in own.items() if each.default is not each.empty}
    return [value for _, value in _operations(function.__code__, outside | defaults)]


def _operations(code: CodeType, outside: Mapping[str, Any]) -> list[tuple[bool, Any]]:
    """Each with whether it only gives a value."""
    found: list[tuple[bool, Any]] = []

    def named(name: str, value: Any) -> tuple[bool, Any]:
        return True, None if name in INCIDENTAL or is_secret(name, value) else value

    for each in dis.get_instructions(code):
        name = str(each.argval)
        if each.opcode in dis.hasconst:
            value = code.co_consts[each.arg or 0]
            if isinstance(value, CodeType):
                found += _operations(value, outside)
                continue
            # The names of a call's keywords follow their values.
            for back, keyword in enumerate(reversed(value) if isinstance(value, tuple) else (), 1):
                if not (isinstance(keyword, str) and back <= len(found) and found[-back][0]):
                    break
                found[-back] = named(keyword, found[-back][1])
            found.append((True, value))
        elif each.opname in _LOADS:
            found.append(named(name, outside.get(name, name)))
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and name in getattr(found[-1][1], "__dict__", ()):
            # `args.level` is that one value, whatever else `args` holds.
            found[-1] = named(name, vars(found[-1][1])[name])
        elif not re.search("RESUME|CALL|PUSH_NULL|FREE_VARS|EXTENDED_ARG", each.opname):
            found.append((False, f"{each.opname} {each.argrepr}"))
    return found


def kept_arguments(instance: Any) -> tuple[dict[str, Any], bool]:
    """The constructor's arguments that an object keeps under their names, less defaults, and whether it keeps all."""
    kept, is_whole, attributes = {}, True, getattr(instance, "__dict__", {})
    try:
        parameters = inspect.signature(type(instance)).parameters
    except ValueError:  # A compiled class.
        return {}, False
    for name, parameter in parameters.items():
        if name in INCIDENTAL or name == "env":
            continue
        value = attributes.get(name, attributes.get(f"_{name}", parameter.empty))
        # What an object puts in the place of None may be drawn at random.
        if value is parameter.empty or (parameter.default is None and value is not None):
            is_whole = False
        elif (described := describe_value(value)) != describe_value(parameter.default):
            kept[name] = described
    return kept, is_whole
