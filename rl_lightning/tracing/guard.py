"""Which classes may be replayed, and whether a recording of them still holds."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_
from types import MethodType, NoneType
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from rl_lightning.tracing.lookout import look_once

Class = TypeVar("Class", bound=type)

# An algorithm's clock, since a loss reads scheduled values as tensors, and a linear layer's notes of its shape.
_UNREAD = ("steps", "in_features", "out_features")
_PLAIN = (bool, int, float, str, NoneType)
_SETTINGS = (*_PLAIN, np.generic, np.ndarray)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS]
_IS_TRAINED, _TENSOR_HOOKS = attrgetter("requires_grad"), attrgetter("_backward_hooks")
# Where the decorators on a library's methods come from.
_DECORATING = ("contextlib", "dataclasses", "lightning", "reprlib", "torch", "typing_extensions")

_REGISTRY: set[type] = set()
_ORIGINALS: dict[type, dict[str, Any]] = {}


def traceable(kind: Class) -> Class:
    """Lets exactly this class be replayed, for as long as it and its bases keep their methods.

    Add one only with a measured gain, and a test that holds its replayed run equal to its run in torch.
    """
    _REGISTRY.add(kind)
    for owner in kind.__mro__:
        # A base may have been patched already, by code from elsewhere.
        homes = (owner.__module__.partition(".")[0], *_DECORATING)
        _ORIGINALS.setdefault(owner, {name: each for name, each in _methods(owner).items() if _home(each) in homes})
    return kind


def _home(method: Any) -> str:
    return getattr(method, "__globals__", {}).get("__name__", "torch").partition(".")[0]


def _methods(kind: type) -> dict[str, Any]:
    # Once anything is compiled, Dynamo has wrapped two of these for good. `transformers` adds the third.
    exempt = ("__init__", "__setstate__", "smart_apply") if kind is nn.Module else ()
    methods = {name: each for name, each in vars(kind).items() if callable(each) or hasattr(each, "__get__")}
    return {name: each for name, each in methods.items() if name not in exempt}


for _layer in (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Flatten, nn.Linear, nn.GRUCell):
    traceable(_layer)
for _activation in (nn.ELU, nn.ReLU, nn.Tanh):
    traceable(_activation)


class Guard:
    """Notes all that a replay of a module takes for granted. `holds` may run at every update, so its loops are in C."""

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        # Helpers such as distributions are made on the way, so any of them may be in use.
        kinds = {*map(type, modules), *(kind for kind in _REGISTRY if not issubclass(kind, nn.Module))}
        # No loss calls what an algorithm inherits from Lightning, which is most of its methods.
        bases = {owner for kind in kinds for owner in kind.__mro__[:-1]}
        classes = {owner for owner in bases if not owner.__module__.startswith("lightning.")}
        self._hooks = [*_GLOBAL_HOOKS, *(getattr(each, kind) for each in modules for kind in _HOOKS)]
        self._tensors, self._attributes = [*module.parameters(), *module.buffers()], list(map(vars, modules))
        layers = [each._modules for each in modules if each._modules]
        self._tables = [table.values() for table in (*map(vars, classes), *layers)]
        watched = [pair for each in modules for pair in _watched(each)]
        self._owners, self._names = [owner for owner, _ in watched], [name for _, name in watched]
        self._values = list(map(dict.get, self._owners, self._names))
        self._noted = self._fingerprint()
        self.is_traceable = (
            kinds <= _REGISTRY
            and all(_methods(owner) == _ORIGINALS[owner] for owner in classes)
            and not (any(self._hooks) or any(_is_patched(each, name) for each in modules for name in vars(each)))
            and all(weight.is_cpu and not weight._backward_hooks for weight in self._tensors)
        )

    def holds(self, read: Container[str] | None = None) -> bool:
        """Given the names of the attributes that a function has `read`, other settings are free to change."""
        values = list(map(dict.get, self._owners, self._names))
        if read is not None:
            triples = zip(self._names, values, self._values, strict=True)
            values = [old if name not in read and isinstance(old, _SETTINGS) else new for name, new, old in triples]
        is_alike = all(map(is_, values, self._values)) or all(map(_is_alike, values, self._values))
        try:
            return is_alike and self._fingerprint() == self._noted
        except (RuntimeError, ValueError):  # An array on a class cannot be compared with its successor.
            return False

    def _fingerprint(self) -> list[Any]:
        # A method that is patched onto an instance is one more attribute.
        shape = [*map(len, self._attributes), any(self._hooks), any(map(_TENSOR_HOOKS, self._tensors))]
        return [*shape, *map(Tensor.data_ptr, self._tensors), *map(_IS_TRAINED, self._tensors), *chain(*self._tables)]


class Watch:
    """Keeps a `Guard` of a module as it is now."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.guard: Guard | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy watches its own module."""
        return vars(self) | {"guard": None}

    def is_replayable(self) -> bool:
        return look_once(self._look)

    def _look(self) -> bool:
        if not (self.guard and self.guard.holds()):
            self.guard = Guard(self._module)
        return self.guard.is_traceable


@contextmanager
def noting_reads() -> Iterator[set[str]]:
    """The names of the attributes that the block reads of any module."""
    names: set[str] = set()

    def read(module: nn.Module, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(module, name)

    nn.Module.__getattribute__ = read  # type: ignore[assignment, method-assign]
    try:
        yield names
    finally:
        del nn.Module.__getattribute__


def _is_alike(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and type(new) in _PLAIN and new == old)


def _watched(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Where a module keeps its tensors, its settings, and any methods of its own."""
    yield from ((table, name) for table in (module._parameters, module._buffers) for name in table)
    for name, value in vars(module).items():
        is_setting = isinstance(value, (*_SETTINGS, Tensor)) and name[0] != "_"
        if (callable(value) and hasattr(type(module), name)) or (is_setting and name not in _UNREAD):
            yield vars(module), name


def _is_patched(module: nn.Module, name: str) -> bool:
    own, shared = vars(module)[name], getattr(type(module), name, None)
    # Lightning's DDP swaps `forward` for a moment, and leaves the class's own behind as an attribute.
    is_left_behind = callable(shared) and isinstance(own, MethodType) and own == MethodType(shared, module)
    return callable(own) and hasattr(type(module), name) and not is_left_behind
