"""A module's function, replayed for as long as its recording holds."""

from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.tracing.operations import Noise
from rl_lightning.tracing.recorder import Replay, record

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], Tensors]

# An algorithm's clock. A loss reads scheduled values as tensors.
_CHANGING = ("steps",)
_PLAIN = (bool, int, float, NoneType)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS]


class Traced:
    """Calls `function`, or its replay in NumPy. Which one depends on shapes and settings alone, as a resume needs.

    A replay runs none of the function's Python. So there is none for a user's own classes or for modules with hooks,
    and it is recorded anew when a weight, a layer or a setting has been replaced.

    Args:
        function: Has no effect but to overwrite tensors, and reads no state but `module`'s.
        module: Owns that state.
        otherwise: Stands in for `function` where there is no replay.
    """

    def __init__(self, function: Function, module: nn.Module, otherwise: Function | None = None) -> None:
        self._function, self._module, self._otherwise = function, module, otherwise or function
        self._noise = Noise()
        self._start_over()

    def __call__(self, inputs: Tensors) -> Tensors:
        self.refresh()
        if (replay := self.replay(inputs)) is None:
            return self._otherwise(inputs)
        outputs = replay.function({name: inputs[name].numpy() for name in replay.reads})
        return {name: torch.from_numpy(value) for name, value in outputs.items()}

    def refresh(self) -> None:
        """Drop noise that was drawn ahead, and any recording that no longer holds."""
        self._noise.clear()
        if self._fingerprint() != self._recorded_under:
            self._start_over()

    def replay(self, inputs: Mapping[str, Any]) -> Replay | None:
        """The replay for tensors or arrays like these."""
        if not self._is_traceable:
            return None
        if (key := tuple([value.shape for value in inputs.values()])) not in self._replays:
            tensors = {name: torch.as_tensor(value) for name, value in inputs.items()}
            self._replays[key] = record(self._function, tensors, self._noise)
        return self._replays[key]

    def _start_over(self) -> None:
        modules = list(self._module.modules())
        hooks = [*_GLOBAL_HOOKS, *(getattr(each, kind) for each in modules for kind in _HOOKS)]
        self._tensors = [table for each in modules for table in (each._parameters, each._buffers) if table]
        self._parts: list[Any] = [*hooks, *(each._modules for each in modules if each._modules)]
        self._settings = [(vars(each), name) for each in modules for name in _settings_of(each)]
        is_plain = all(weight.is_cpu and not weight._backward_hooks for weight in self._module.parameters())
        self._is_traceable = is_plain and not any(hooks) and all(map(_is_known, modules))
        self._recorded_under = self._fingerprint()
        self._replays: dict[tuple[torch.Size, ...], Replay | None] = {}

    def _fingerprint(self) -> tuple[list[Any], ...]:
        tensors = [tensor for table in self._tensors for tensor in table.values() if tensor is not None]
        settings = [attributes[name] for attributes, name in self._settings]
        return (
            [(tensor.data_ptr(), tensor.requires_grad, not tensor._backward_hooks) for tensor in tensors],
            [part for table in filter(None, self._parts) for part in table.values()],
            # An array or a tensor goes by its identity, and is kept so that no other can take that.
            [value if type(value) in _PLAIN else (id(value), value) for value in settings],
        )


def _settings_of(module: nn.Module) -> list[str]:
    is_ours = type(module).__module__.startswith("rl_lightning.") or isinstance(module, nn.Dropout)
    kinds = (*_PLAIN, np.generic, np.ndarray, Tensor)
    settings = [name for name, value in vars(module).items() if is_ours and isinstance(value, kinds)]
    return [name for name in settings if name[0] != "_" and name not in _CHANGING]


def _is_known(module: nn.Module) -> bool:
    kind = type(module)
    # Lightning's DDP swaps `forward` for a moment, and leaves the class's own behind as an attribute.
    own = {name: getattr(value, "__func__", value) for name, value in vars(module).items() if callable(value)}
    is_patched = any(getattr(kind, name, function) is not function for name, function in own.items())
    return kind.__module__.startswith(("rl_lightning.", "torch.nn.")) and not is_patched
