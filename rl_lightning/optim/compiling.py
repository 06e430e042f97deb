"""An update's loss, gradient and clipping as one compiled graph."""

import logging
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_lightning.errors import first_line
from rl_lightning.networks.encoders import Tensors

log = logging.getLogger(__name__)

Graph = Callable[[Tensors], Tensors]
# The vector library's own tanh takes three times as long as one from exp.
CPU_OPTIONS: dict[str, Any] = {"cpp.use_decompose_tanh": True}


def has_compiler() -> bool:
    return any(shutil.which(name) for name in (os.environ.get("CXX", "g++"), "clang++", "cl"))


def compile_graph(function: Graph, gradient: Tensor) -> Graph:
    """`function` writes to `gradient`."""
    # Set for the whole process: a graph may be traced again at any call, and patching at each costs too much.
    config = torch._dynamo.config
    config.trace_autograd_ops = True
    # Splitting the graph for DDP's buckets breaks `autograd.grad` in wide networks.
    config.optimize_ddp = False
    # Every update of every model in the process is one more version of the same function.
    config.recompile_limit = max(config.recompile_limit, 256)
    plain = torch.compile(function, fullgraph=True, dynamic=False, options=CPU_OPTIONS if gradient.is_cpu else None)
    if not gradient.is_cuda:
        return plain
    # A CUDA graph may write only to inputs that never move.
    torch._dynamo.mark_static_address(gradient)
    return CudaGraph(torch.compile(function, fullgraph=True, dynamic=False, mode="reduce-overhead"), plain)


class CudaGraph:
    """Calls a function that is recorded as a CUDA graph, or its plain twin if recording fails."""

    # torch warms a graph up, records it, and then replays it.
    _TRIALS = 3

    def __init__(self, recorded: Graph, plain: Graph) -> None:
        self._function, self._plain, self._calls = recorded, plain, 0

    def __call__(self, batch: Tensors) -> Tensors:
        self._calls += 1
        torch.compiler.cudagraph_mark_step_begin()
        try:
            outputs = self._function(batch)
        except RuntimeError as error:
            if self._calls > self._TRIALS or isinstance(error, torch._dynamo.exc.TorchDynamoException):
                raise
            log.warning(f"The update runs without a CUDA graph: {first_line(error)}")
            self._function, self._calls = self._plain, self._TRIALS
            outputs = self._function(batch)
        # The next replay of any graph overwrites these.
        return {name: value.clone() for name, value in outputs.items()}
