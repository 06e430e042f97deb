"""Importing a few modules of a large package, without the code that would import all the others."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any


@contextmanager
def postponed(name: str, homes: Mapping[str, str] | None = None, **stand_ins: Any) -> Iterator[None]:
    """Inside the block, a module counts as imported, though its code has not run.

    Afterwards it is out of `sys.modules` again. To import it then, or to ask it at any time for a name that it lacks,
    has Python run that code in the same module object. So nobody gets half a package, provided that each
    subpackage that the block imports is imported whole.

    Args:
        name: The package or module.
        homes: For each name that the block needs of it, the submodule that defines it.
        stand_ins: Values that will do for other names.
    """
    if name in sys.modules or (spec := find_spec(name)) is None:
        yield
        return
    postponement = _Postponement(spec, homes or {}, stand_ins)
    try:
        yield
    finally:
        postponement.withdraw()


class _Postponement:
    """A module whose code has not run, with the finder and the loader for the import that runs it."""

    def __init__(self, spec: ModuleSpec, homes: Mapping[str, str], stand_ins: Mapping[str, Any]) -> None:
        self._spec, self._homes, self._module = spec, homes, module_from_spec(spec)
        self._lock, self._is_listed, self._has_run = threading.Lock(), True, False
        vars(self._module).update(stand_ins, __getattr__=self._look_up)
        sys.meta_path.insert(0, self)
        sys.modules[spec.name] = self._module

    def withdraw(self) -> None:
        with self._lock:
            if self._is_listed:
                self._is_listed = False
                del sys.modules[self._spec.name]

    def _look_up(self, name: str) -> Any:
        if name in self._homes:
            return getattr(import_module(f"{self._spec.name}.{self._homes[name]}"), name)
        if name != "__path__":  # Every `from` statement asks for that.
            self.withdraw()
            import_module(self._spec.name)
        return object.__getattribute__(self._module, name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._spec.name or self._has_run:
            return None
        spec: Any = copy(self._spec)
        spec.loader = self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__
        module.__loader__.exec_module(module)
        self._has_run = True
        if vars(module).get("__getattr__") == self._look_up:
            del module.__getattr__
