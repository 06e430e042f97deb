"""A small tensor function, recorded once and replayed in NumPy.

On a few hundred numbers, torch spends several times as long getting to a kernel as in it, and `torch.compile` adds
more than it saves. Nothing here knows any network: it translates the operations that the function really ran.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rl_lightning.numpy_ops import OPERATIONS, VIEWS

Arrays = dict[str, np.ndarray]
Replay = Callable[[Arrays], Arrays]

# Up to here, NumPy's BLAS stays on the calling thread. Beyond it torch's overhead matters little.
MAX_PRODUCT = 64**3
MAX_OPERATIONS = 1000
_PRODUCTS = ("mm", "addmm")


class _UntranslatableError(Exception):
    pass


def trace(function: Callable[[dict[str, Tensor]], dict[str, Tensor]], example: Arrays) -> Replay | None:
    """`function` for arrays of the example's names, shapes and dtypes, or None if torch must run it.

    Tensors that the function closes over are shared, so changes to their values show. Its Python does not run again.
    Random numbers come from torch's generator, as they would have.
    """
    inputs = {name: torch.from_numpy(value.copy()) for name, value in example.items()}
    recorder, state = _Recorder(inputs), torch.get_rng_state()
    try:
        with torch.no_grad(), np.errstate(all="ignore"), recorder:
            outputs = function(inputs)
        return recorder.compile(outputs)
    except _UntranslatableError:
        return None
    finally:
        torch.set_rng_state(state)


class _Recorder(TorchDispatchMode):
    """Writes a line of Python for each operation. Every value goes by a made-up name, so no text is ever code."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self._scope: dict[str, Any] = {"asarray": np.asarray, "errstate": np.errstate}
        # Tensors are kept, so that no id is used twice.
        self._variables: dict[int, tuple[str, Tensor]] = {}
        self._lines = [f"{self._define(tensor)} = inputs[{self._constant(name)}]" for name, tensor in inputs.items()]
        self._scratch: set[int] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        pure = name.removesuffix("_")
        if pure not in OPERATIONS or len(self._lines) > MAX_OPERATIONS:
            raise _UntranslatableError
        if name != pure and args[0].untyped_storage().data_ptr() not in self._scratch:
            raise _UntranslatableError
        if name in _PRODUCTS and args[-2].numel() * args[-1].shape[1] > MAX_PRODUCT:
            raise _UntranslatableError
        with torch.random.fork_rng(devices=[]):
            try:
                translated = OPERATIONS[pure](*_as_arrays(args), **_as_arrays(kwargs))
            except (TypeError, ValueError) as error:
                raise _UntranslatableError from error
        result = operation(*args, **kwargs)
        if name in VIEWS and id(args[0]) not in self._variables:
            return result  # A view of a weight is as constant as the weight is.
        arguments = [*map(self._name, args), *(f"{key}={self._name(value)}" for key, value in kwargs.items())]
        call = f"{self._constant(OPERATIONS[pure])}({', '.join(arguments)})"
        if name != pure:
            self._lines.append(f"{self._name(result)}[...] = {call}")
        elif isinstance(result, Tensor):
            self._write(result, translated, call, is_view=name in VIEWS)
        else:
            self._lines.append(f"{', '.join(map(self._define, result))}, = {call}")
        return result

    def _write(self, result: Tensor, translated: Any, call: str, is_view: bool) -> None:
        wanted = _as_arrays(result)
        if np.shape(translated) != wanted.shape:
            raise _UntranslatableError
        if not isinstance(translated, np.ndarray) or translated.dtype != wanted.dtype:
            call = f"asarray({call}, {self._constant(wanted.dtype)})"
        if not is_view:
            self._scratch.add(result.untyped_storage().data_ptr())
        self._lines.append(f"{self._define(result)} = {call}")

    def _define(self, tensor: Tensor) -> str:
        return self._variables.setdefault(id(tensor), (f"v{len(self._variables)}", tensor))[0]

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _name(self, value: Any) -> str:
        if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
            return f"[{', '.join(map(self._name, value))}]"
        return self._variables[id(value)][0] if id(value) in self._variables else self._constant(_as_arrays(value))

    def compile(self, outputs: dict[str, Tensor]) -> Replay:
        pairs = ", ".join(f"{self._constant(name)}: {self._name(value)}" for name, value in outputs.items())
        body = "\n  ".join([*self._lines, f"return {{{pairs}}}"])
        # As in torch, an overflow gives infinity and no warning.
        exec(f"def replay(inputs):\n with errstate(all='ignore'):\n  {body}", self._scope)
        return self._scope["replay"]


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Tensor):
        if not value.is_cpu or value.dtype == torch.bfloat16:
            raise _UntranslatableError
        return value.detach().numpy()
    if isinstance(value, dict):
        return {key: _as_arrays(each) for key, each in value.items()}
    return [_as_arrays(each) for each in value] if isinstance(value, list | tuple) else value


class Fingerprint:
    """Tells whether a trace of some modules still holds: it would miss a new tensor, a new layer or a hook.

    Attributes:
        is_traceable: They have no hook, and no class of a user's, whose Python may matter at every call.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        self._tensors = [table for each in modules for table in (each._parameters, each._buffers) if table]
        self._others = [table for each in modules for table in (each._modules, *_hooks(each))]
        self._taken = self._take()
        is_known = all(type(each).__module__.startswith(("rl_lightning.", "torch.nn.")) for each in modules)
        is_patched = any(callable(value) and hasattr(type(m), key) for m in modules for key, value in vars(m).items())
        self.is_traceable = is_known and not is_patched and not any(any(_hooks(each)) for each in modules)

    def _take(self) -> list[Any]:
        places = [tensor is None or tensor.data_ptr() for table in self._tensors for tensor in table.values()]
        return places + [value for table in self._others if table for value in table.values()]

    def has_changed(self) -> bool:
        return self._take() != self._taken


def _hooks(module: nn.Module) -> tuple[Any, Any]:
    return module._forward_hooks, module._forward_pre_hooks
