"""A module's function, replayed for as long as its recording holds."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.tracing.guard import Guard, Watch
from rl_lightning.tracing.lazy import LazyTensors, as_held
from rl_lightning.tracing.lookout import is_undisturbed
from rl_lightning.tracing.recorder import TracedFunction, record

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], Tensors]
_FORM = attrgetter("shape", "dtype")
_UNSEEN: Any = object()


def form_of(inputs: Mapping[str, Any]) -> tuple[Any, ...]:
    return *inputs, *map(_FORM, inputs.values())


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
        self._function, self._watch, self._otherwise = function, Watch(module), otherwise or function
        self._guard: Guard | None = None
        self._replays: dict[tuple[Any, ...], TracedFunction | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model records its own weights."""
        return vars(self) | {"_guard": None, "_replays": {}}

    def __call__(self, inputs: Tensors) -> Any:
        if (replay := self.replay(held := as_held(inputs))) is None:
            return self._otherwise(dict(inputs))
        arrays = {name: each.numpy() if isinstance(each := held[name], Tensor) else each for name in replay.reads}
        outputs = LazyTensors(replay.function(arrays))
        return outputs if is_undisturbed() else dict(outputs)

    def replay(self, inputs: Mapping[str, Any]) -> TracedFunction | None:
        """The replay for tensors or arrays like these, of the module as it is now."""
        if not self._watch.is_replayable():
            return None
        if self._guard is not self._watch.guard:
            self._guard, self._replays = self._watch.guard, {}
        if (replay := self._replays.get(key := form_of(inputs), _UNSEEN)) is _UNSEEN:
            replay = self._replays[key] = self._find({name: torch.as_tensor(each) for name, each in inputs.items()})
        return replay

    def _find(self, tensors: Tensors) -> TracedFunction | None:
        """Once for arrays and tensors alike."""
        if (key := form_of(tensors)) not in self._replays:
            self._replays[key] = self.record(tensors)
        return self._replays[key]

    def record(self, inputs: Tensors) -> TracedFunction | None:
        return record(self._function, inputs)
