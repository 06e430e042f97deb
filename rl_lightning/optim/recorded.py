"""A built-in algorithm's update on the CPU, compiled from a recording of it.

Dynamo checks and wraps each call for as long as a small update takes. Here the tracer's guard vouches for the graph.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rl_lightning.networks.encoders import Tensors
from rl_lightning.optim.compiling import CPU_OPTIONS, Graph
from rl_lightning.tracing import Traced
from rl_lightning.tracing.guard import noting_reads
from rl_lightning.tracing.recorder import TracedFunction
from rl_lightning.tracing.traced import form_of

# The wrapper calls the kernels from C++, and torch's own generator gives the noise that every other path draws.
_OPTIONS = CPU_OPTIONS | {"cpp_wrapper": True, "fallback_random": True}
_THIN = 8


class RecordedGraph(Traced):
    """Compiles what NumPy cannot replay, or with `even_small` everything.

    A graph holds its settings as constants. So once a callback has changed one, which it may do at every round, the
    function goes on as in a run that does not compile.

    Args:
        on_failure: Hears why compiling failed. If it returns, the function goes on uncompiled.
    """

    def __init__(
        self, function: Graph, model: Any, otherwise: Graph, even_small: bool, on_failure: Callable[[Any], None]
    ) -> None:
        super().__init__(function, model, otherwise)
        self._model, self._even_small, self._on_failure, self._has_failed = model, even_small, on_failure, False
        self._compiled: dict[Any, Any] = {}
        # For each form of batch: the guard that it was traced under, the attributes that it read, and the result.
        self._traces: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled": {}, "_traces": {}}

    def record(self, inputs: Tensors) -> TracedFunction | None:
        # Autocast keeps its copies of the weights, which a recording would take for constants.
        if self._has_failed or self._model.has_changed_arguments or torch.is_autocast_enabled("cpu"):
            return super().record(inputs)
        # Tracing takes as long as hundreds of updates, and a callback may change the exploration at every round.
        guard, read, replay = self._traces.get(form_of(inputs), (None, None, None))
        if guard and guard.holds(read):
            return replay
        if not self._even_small and (replay := super().record(inputs)):
            return replay
        try:
            with torch.random.fork_rng(devices=[]):
                replay, read = self._compile(inputs)
        except Exception as error:
            self._has_failed = True
            self._on_failure(error)
            return super().record(inputs)
        self._traces[form_of(inputs)] = self._guard, read, replay
        return replay

    def _compile(self, inputs: Tensors) -> tuple[TracedFunction, set[str]]:
        """As a replay does, it shares the tensors that the function closes over. Also returns the attributes read."""
        # These take seconds to import.
        from torch import _inductor
        from torch.fx.experimental.proxy_tensor import make_fx

        # Demonstrations and a buffer give the same columns in other orders, and one graph serves both.
        inputs, results = dict(sorted(inputs.items())), list[str]()

        def flat(*columns: Tensor) -> list[Tensor]:
            results[:] = outputs = self._function(dict(zip(inputs, columns, strict=True)))
            return list(outputs.values())

        examples = {name: each.detach().clone(memory_format=torch.contiguous_format) for name, each in inputs.items()}
        with noting_reads() as attributes, _as_for_a_compiler():
            graph = make_fx(flat, _thin_products())(*examples.values()).graph
        graph.eliminate_dead_code()
        shared, reads = _lift_constants(graph), _drop_unread(graph, list(inputs))
        module, arguments = GraphModule({}, graph), list[Any]([*shared, *(examples[name] for name in reads)])
        # Many changes to a model leave its graph as it was.
        if (key := (module.code, *map(_layout, arguments))) not in self._compiled:
            with torch.no_grad():
                self._compiled[key] = _inductor.compile(module, arguments, _OPTIONS)
        compiled = self._compiled[key]

        def run(arrays: Any) -> Any:
            columns = [torch.from_numpy(each if each.flags.c_contiguous else each.copy()) for each in arrays.values()]
            return dict(zip(results, compiled(*shared, *columns), strict=True))

        return TracedFunction(run, reads), attributes


@contextmanager
def _as_for_a_compiler() -> Iterator[None]:
    """Some layers and losses have a form of their own for eager kernels, which makes a large and slow graph."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _drop_unread(graph: Any, names: list[str]) -> list[str]:
    """Returns the names of the inputs that are left."""
    nodes = dict(zip(names, graph.find_nodes(op="placeholder")[-len(names) :], strict=True))
    for name in [name for name, node in nodes.items() if not node.users]:
        graph.erase_node(nodes.pop(name))
    for place, node in enumerate(nodes.values()):
        node.name = node.target = f"column_{place}"
    return list(nodes)


def _lift_constants(graph: Any) -> list[Tensor]:
    """Make the weights and other tensors that the graph holds its first inputs, so that it follows their values."""
    tensors, places = list[Tensor](), dict[Any, Any]()
    start = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(graph.owning_module, node.target)
        if (key := (tensor.data_ptr(), _layout(tensor))) not in places:
            with graph.inserting_before(start):
                places[key] = graph.placeholder(f"shared_{len(tensors)}")
            tensors.append(tensor.detach())
        node.replace_all_uses_with(places[key])
        graph.erase_node(node)
    for node in graph.nodes:
        # Each note holds a fake tensor of a mode of its own, and the compiler allows one.
        node.meta.clear()
    return tensors


def _thin_products() -> dict[Any, Callable[..., Any]]:
    """An ensemble's first and last layers as plain arithmetic, which fuses with their neighbours and beats BLAS."""

    def product(left: Tensor, right: Tensor) -> Any:
        if (inner := left.shape[-1]) <= _THIN:
            terms = [left[..., at : at + 1] * right[:, at : at + 1] for at in range(inner)]
            return sum(terms[1:], terms[0])
        is_thin = min(left.shape[-2], right.shape[-1]) <= _THIN
        return (left.unsqueeze(-1) * right.unsqueeze(1)).sum(-2) if is_thin else NotImplemented

    def with_bias(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return bias + (torch.bmm(left, right) if (thin := product(left, right)) is NotImplemented else thin)

    return {torch.ops.aten.bmm.default: product, torch.ops.aten.baddbmm.default: with_bias}
