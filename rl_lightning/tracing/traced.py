"""A module's function, replayed for as long as its recording holds."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.tracing.operations import Noise
from rl_lightning.tracing.recorder import Replay, record

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], Tensors]

# An algorithm's clock. A loss reads scheduled values as tensors.
_CHANGING = ("steps",)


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
        hooks = [table for each in modules for table in (each._forward_hooks, each._forward_pre_hooks)]
        hooks += [each._backward_hooks for each in modules]
        self._tensors = [table for each in modules for table in (each._parameters, each._buffers) if table]
        self._parts: list[Any] = [*hooks, *(each._modules for each in modules if each._modules)]
        self._settings = [(vars(each), name) for each in modules for name in _settings_of(each)]
        is_plain = all(weight.is_cpu and not weight._backward_hooks for weight in self._module.parameters())
        self._is_traceable = is_plain and not any(hooks) and all(map(_is_known, modules))
        self._recorded_under = self._fingerprint()
        self._replays: dict[tuple[torch.Size, ...], Replay | None] = {}

    def _fingerprint(self) -> tuple[list[Any], ...]:
        return (
            [tensor is None or tensor.data_ptr() for table in self._tensors for tensor in table.values()],
            [part for table in filter(None, self._parts) for part in table.values()],
            [attributes[name] for attributes, name in self._settings],
        )


def _settings_of(module: nn.Module) -> list[str]:
    is_ours = type(module).__module__.startswith("rl_lightning.") or isinstance(module, nn.Dropout)
    settings = [name for name, value in vars(module).items() if is_ours and isinstance(value, int | float | None)]
    return [name for name in settings if name[0] != "_" and name not in _CHANGING]


def _is_known(module: nn.Module) -> bool:
    is_patched = any(callable(value) and hasattr(type(module), name) for name, value in vars(module).items())
    return type(module).__module__.startswith(("rl_lightning.", "torch.nn.")) and not is_patched
