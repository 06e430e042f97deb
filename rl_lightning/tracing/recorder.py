"""Runs a function once, and writes a line of NumPy for each of its operations."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rl_lightning.tracing import operations, shortcuts
from rl_lightning.tracing.operations import CONSTANTS, IDENTITIES, KNOWN, NOISE, VIEWS
from rl_lightning.tracing.program import Line, assemble, without_repeats
from rl_lightning.tracing.threads import on_one_thread

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

# Beyond these, torch's threads and fused kernels gain more than its overhead costs.
MAX_ELEMENTS, MAX_ELEMENTS_ON_ONE_THREAD = 2**16, 2**18
MAX_OPERATIONS = 1000
# BLAS multiplies matrices and vectors of these sizes on the calling thread.
_SMALL_MATRIX, _SMALL_VECTOR = 64 * 64, 10_000


class _UntranslatableError(Exception):
    pass


class TracedFunction(NamedTuple):
    """`function` reads the inputs that `reads` names."""

    function: Callable[[Arrays], Arrays]
    reads: list[str]


def record(function: Callable[[Any], dict[str, Tensor]], inputs: dict[str, Tensor]) -> TracedFunction | None:
    """`function` for arrays with the shapes and dtypes of `inputs`, or None if torch must run it.

    Tensors that it closes over are shared with the replay, which so sees their values change.
    """
    # Each input becomes an object of its own, even if two are one tensor.
    inputs = {name: tensor.detach() for name, tensor in inputs.items()}
    recorder = _Recorder(inputs)
    try:
        with torch.random.fork_rng(devices=[]), np.errstate(all="ignore"), recorder:
            outputs = on_one_thread(function)(inputs)
        return recorder.finish(outputs)
    except _UntranslatableError as reason:
        log.debug("%s stays in torch, because of %s.", function, reason)
        return None


class _Recorder(TorchDispatchMode):
    """Every value goes by a made-up name, so no user's text is ever code."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self._scope: dict[str, Any] = {"asarray": np.asarray}
        self._may_thread = False
        # The tensors are kept, so that no id is used twice.
        self._variables: dict[int, tuple[str, Tensor]] = {}
        self._inputs = {self._define(tensor): name for name, tensor in inputs.items()}
        self._lines = [Line([own], f"inputs[{self._constant(key)}]") for own, key in self._inputs.items()]
        # Memory that a replay must not write: inputs, constants, and what NumPy may have copied in place of a view.
        self._read_only = {tensor.untyped_storage() for tensor in inputs.values()}
        self._written: set[Any] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """It never runs within a compiled function, and importing Dynamo takes seconds."""
        return False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An operation that works in place goes by the entry of the one that does not.
        name, kwargs = operation.__name__.replace("_.", ".").removesuffix(".default"), kwargs or {}
        if name not in KNOWN or len(self._lines) > MAX_OPERATIONS:
            raise _UntranslatableError(name)
        is_view, is_in_place = name in VIEWS or name in IDENTITIES, operation._schema.is_mutable
        # A module's own tensor may be a count of batches, which the recording itself would move on.
        is_foreign = is_in_place and name != "copy" and id(args[0]) not in self._variables
        if is_foreign or (is_in_place and (is_view or args[0].untyped_storage() in self._read_only)):
            raise _UntranslatableError(f"{name} in place")
        # An entry is checked on the arguments as they were.
        before = [each.clone() if is_in_place and isinstance(each, Tensor) else each for each in args]
        result = operation(*args, **kwargs)
        if name in CONSTANTS or name in ("view", "_unsafe_view", "expand"):
            self._read_only.add(result.untyped_storage())
        if name in CONSTANTS or (is_view and id(args[0]) not in self._variables):
            return result  # A view of a weight follows it, as the weight's own array does.
        if name in IDENTITIES:
            self._variables[id(result)] = self._name(args[0]), result
        elif name in NOISE:
            # Torch's own result is the pattern, since the numbers depend on their layout in memory too.
            drawn = torch.empty_like(result)
            call = f"({self._constant(getattr(drawn, NOISE[name]))}(), {self._name(drawn)}.copy('K'))[1]"
            self._lines.append(Line([self._define(result)], call, has_effect=True))
        else:
            self._translate(name, operation._schema, args, before, kwargs, result)
        return result

    def _translate(self, name: str, schema: Any, args: Any, before: Any, kwargs: Any, result: Any) -> None:
        try:
            arrays, options, wanted = _as_arrays((*operations.bind(schema, before, kwargs), result))
            function = shortcuts.specialize(name, arrays, wanted)
            numbers = [each[()] if isinstance(each, np.ndarray) else each for each in arrays]
            translated = function(*numbers, **options)
            pairs = [(translated, wanted)] if isinstance(result, Tensor) else zip(translated, wanted, strict=True)
            if not all(operations.agrees(name, function, arrays, *pair) for pair in pairs):
                raise _UntranslatableError(f"a result of {name} that is not torch's")
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise _UntranslatableError(f"{name} with these arguments") from error
        shapes = [each.shape for each in (*arrays, wanted) if isinstance(each, np.ndarray)]
        self._may_thread |= any(np.prod(each) > (_SMALL_MATRIX if each[1:] else _SMALL_VECTOR) for each in shapes)
        args, kwargs = operations.bind(schema, args, kwargs)
        arguments = [*map(self._name, args), *(f"{key}={self._name(value)}" for key, value in kwargs.items())]
        call, sources = f"{self._constant(function)}({', '.join(arguments)})", self._sources(args)
        if schema.is_mutable:
            self._written.add(args[0].untyped_storage())
            self._lines.append(Line([f"{arguments[0]}[...]"], call, sources, has_effect=True))
            return
        results = [result] if isinstance(result, Tensor) else result
        if not isinstance(result, Tensor):
            call += "[0]" * (len(result) == 1)
        elif translated.dtype != wanted.dtype:
            call = f"{self._constant(wanted.dtype.type)}({call})"
        key = name, results[0].dtype, self._key([*args, *kwargs.items()])
        memory = [each.untyped_storage() for each in tree_leaves([args, results]) if isinstance(each, Tensor)]
        self._lines.append(Line(list(map(self._define, results)), call, sources, key=key, memory=memory))

    def _define(self, tensor: Tensor) -> str:
        return self._variables.setdefault(id(tensor), (f"v{len(self._variables)}", tensor))[0]

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _name(self, value: Any) -> str:
        if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
            return f"({', '.join(map(self._name, value))},)"
        return self._variables[id(value)][0] if id(value) in self._variables else self._constant(_as_arrays(value))

    def _sources(self, value: Any) -> list[str]:
        if isinstance(value, list | tuple):
            return [name for each in value for name in self._sources(each)]
        return [self._variables[id(value)][0]] if id(value) in self._variables else []

    def finish(self, outputs: dict[str, Tensor]) -> TracedFunction:
        # The caller may write to what it gets, so it gets a copy of a constant.
        results = {key: self._name(each) + ("" if self._sources(each) else ".copy()") for key, each in outputs.items()}
        pairs = ", ".join(f"{self._constant(name)}: {text}" for name, text in results.items())
        written = self._written | {each.untyped_storage() for each in outputs.values()}
        # A single number is quickest as a NumPy scalar, which cannot be written to.
        arrays = {own for own, each in self._variables.values() if not each.ndim and each.untyped_storage() in written}
        lines = [
            line._replace(call=f"asarray({line.call})") if line.targets[0] in arrays and not line.targets[1:] else line
            for line in without_repeats(self._lines, written)
        ]
        function, needed = assemble(lines, Line([], f"{{{pairs}}}", self._sources([*outputs.values()])), self._scope)
        reads = [name for own, name in self._inputs.items() if own in needed]
        return TracedFunction(on_one_thread(function) if self._may_thread else function, reads)

    def _key(self, value: Any) -> Any:
        """Less the variables, which a line has as its sources."""
        if isinstance(value, list | tuple):
            return tuple(map(self._key, value))
        if not isinstance(value, Tensor):
            return repr(value)
        return None if id(value) in self._variables else (value.data_ptr(), value.shape, value.stride(), value.dtype)


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Tensor):
        largest = MAX_ELEMENTS_ON_ONE_THREAD if torch.get_num_threads() == 1 else MAX_ELEMENTS
        if not value.is_cpu or value.dtype in (torch.bfloat16, torch.float16) or value.numel() > largest:
            raise _UntranslatableError(f"a {value.dtype} {list(value.shape)} on {value.device}")
        return value.detach().numpy()
    return tuple(map(_as_arrays, value)) if isinstance(value, list | tuple) else value
