"""A module's function, replayed for as long as its recording holds."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.tracing.guard import Guard
from rl_lightning.tracing.recorder import TracedFunction, record

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], Tensors]
_FORM = attrgetter("shape", "dtype")


class Traced:
    """Calls `function`, or its replay in NumPy. Which one depends on shapes and settings alone, as a resume needs.

    A replay runs none of the function's Python. So there is one only for `traceable` classes with no hook and no
    patched method, and it is recorded anew when a weight, a layer or a setting has been replaced.

    Args:
        function: Has no effect but to overwrite tensors, and reads no state but `module`'s.
        module: Owns that state.
        otherwise: Stands in for `function` where there is no replay.
    """

    def __init__(self, function: Function, module: nn.Module, otherwise: Function | None = None) -> None:
        self._function, self._module, self._otherwise = function, module, otherwise or function
        self._guard: Guard | None = None
        self._replays: dict[tuple[Any, ...], TracedFunction | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model records its own weights."""
        return vars(self) | {"_guard": None, "_replays": {}}

    def __call__(self, inputs: Tensors) -> Tensors:
        if (replay := self.replay(inputs)) is None:
            return self._otherwise(inputs)
        outputs = replay.function({name: inputs[name].numpy() for name in replay.reads})
        return {name: torch.from_numpy(value) for name, value in outputs.items()}

    def replay(self, inputs: Mapping[str, Any]) -> TracedFunction | None:
        """The replay for tensors or arrays like these, of the module as it is now."""
        if self._guard is None or not self._guard.holds():
            self._guard, self._replays = Guard(self._module), {}
        if not self._guard.is_traceable:
            return None
        if (key := (*inputs, *map(_FORM, inputs.values()))) not in self._replays:
            tensors = {name: torch.as_tensor(value) for name, value in inputs.items()}
            self._replays[key] = record(self._function, tensors)
        return self._replays[key]
