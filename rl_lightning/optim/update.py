"""The one update mechanism: gradients, their mean over ranks, clipping, the optimiser and compilation."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning import checks, ranks
from rl_lightning.errors import ConfigError, NonFiniteError, first_line
from rl_lightning.networks.encoders import Tensors
from rl_lightning.optim.compiling import Graph, compile_graph
from rl_lightning.optim.recorded import RecordedGraph
from rl_lightning.optim.stepping import Stepper
from rl_lightning.tracing import Traced, look_again, look_once
from rl_lightning.tracing.lazy import as_held

log = logging.getLogger(__name__)

# A batch to the loss and its named metrics. The scalar ones become curves.
Loss = Callable[[Tensors], tuple[Tensor, Tensors]]
_SCALARS = "(scalars)"


def _flat_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """The gradient in the order that its weight has in memory, which may be channels-last."""
    if not weight.is_contiguous():
        gradient = gradient.permute([axis for _, axis in sorted([(-s, i) for i, s in enumerate(weight.stride())])])
    return gradient.flatten()


class Update:
    """Minimises one loss over one optimiser's parameters. No other parameter gets a gradient.

    Args:
        name: The loss is logged as `loss/NAME`.
        loss: Owns its whole forward pass, keeps its shapes fixed, and reads scheduled values as tensors.
        optimizer: Is stepped outside any compiled graph, so any optimiser works.
        max_grad_norm: Scales the gradient down to this norm.
        compiled: Compile the loss, its gradient and the clipping as one graph. On a GPU it is a CUDA graph.
        may_fall_back: Go on eagerly if compiling fails.
        before_step: Hooks, called once the gradients are in place.
        replayable: The module that the loss reads. Given one, a small update is replayed in NumPy instead.
        even_small: With `compiled`, compile a small one too.
        apart: Parameters whose gradient is held to `max_grad_norm` by itself, as that of the others then is.
    """

    def __init__(
        self,
        name: str,
        loss: Loss,
        optimizer: Optimizer,
        max_grad_norm: float | None = None,
        compiled: bool = False,
        may_fall_back: bool = False,
        before_step: Sequence[Callable[[Optimizer], None]] = (),
        replayable: nn.Module | None = None,
        apart: Sequence[Tensor] = (),
        even_small: bool = False,
    ) -> None:
        self.name, self.optimizer, self.compiled, self.even_small = name, optimizer, compiled, even_small
        self._loss, self._max_grad_norm, self._replayable = loss, max_grad_norm, replayable
        self._may_fall_back, self._before_step = may_fall_back, before_step
        self._parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        last = set(apart)
        self._parameters.sort(key=last.__contains__)
        self._first_size = sum(p.numel() for p in self._parameters if p not in last)
        # One buffer behind every `.grad`, so that clipping and the mean over ranks are one operation each.
        self._gradient = self._parameters[0].new_zeros(sum(p.numel() for p in self._parameters))
        self._addresses: list[int] = []
        self._world_size = ranks.world_size()
        self._step = Stepper(optimizer)
        self._compiled_graph: Graph | None = None
        self._graph = self._new_graph()
        self._names: list[str] = []
        self._sums: Any = None
        self._count = self._checked = 0

    def _new_graph(self) -> Graph:
        if not self._replayable:
            return self._in_torch
        traced = self._differentiate, self._replayable, self._in_torch
        return RecordedGraph(*traced, self.even_small, self._stop_compiling) if self.compiled else Traced(*traced)

    @property
    def steps_taken(self) -> int:
        """The optimiser's steps in this run. The count is saved with the optimiser, so a resume goes on from it."""
        return self.optimizer.param_groups[0].get("updates", 0)

    def clip_to(self, max_grad_norm: float | None) -> None:
        if max_grad_norm != self._max_grad_norm:
            self._max_grad_norm = None if max_grad_norm is None else checks.positive("max_grad_norm", max_grad_norm)
            self._graph = self._new_graph()

    def __call__(self, batch: Tensors) -> Tensors:
        """Take one step, and return the loss's metrics."""
        metrics = self.compute_gradients(batch)
        self.step()
        return metrics

    def compute_gradients(self, batch: Tensors) -> Tensors:
        """Scalar metrics come back averaged over ranks, so every rank makes the same decision from them."""
        metrics = self._graph(batch)
        scalars = as_held(metrics).pop(_SCALARS)
        if not self._names:
            norm = "train/grad_norm" if self.name == "total" else f"train/{self.name}_grad_norm"
            self._names = [
                norm,
                f"loss/{self.name}",
                *(name for name, value in metrics.items() if not value.ndim),
            ]
        if self._world_size > 1:
            message = torch.cat([self._gradient, torch.as_tensor(scalars)]) / self._world_size
            dist.all_reduce(message)
            gradient, scalars = message.split([len(self._gradient), len(scalars)])
            scalars[0] = self._store_clipped(gradient)
            metrics |= dict(zip(self._names[2:], scalars[2:], strict=True))
        if isinstance(scalars, Tensor) and scalars.is_cpu:
            scalars = scalars.numpy()
        self._sums = scalars if self._sums is None else self._sums + scalars
        self._count += 1
        look_once(self._link_gradients)
        return metrics

    def _link_gradients(self) -> list[int]:
        """Returns their addresses. Lightning drops them before it validates, and a hook may have replaced any."""
        if [None if (grad := p.grad) is None else grad.data_ptr() for p in self._parameters] != self._addresses:
            views = self._gradient.split([p.numel() for p in self._parameters])
            for parameter, view in zip(self._parameters, views, strict=True):
                # A fused optimiser pairs a weight, its gradient and its state by their places in memory.
                parameter.grad = view.as_strided(parameter.shape, torch.empty_like(parameter).stride())
                state = self.optimizer.state.get(parameter, {})
                for name, value in state.items():
                    is_alike = isinstance(value, Tensor) and value.shape == parameter.shape
                    if is_alike and value.stride() != parameter.grad.stride():
                        state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            self._addresses = [view.data_ptr() for view in views]
            # Another update may train some of these weights too.
            look_again()
        return self._addresses

    def step(self) -> None:
        for hook in self._before_step:
            hook(self.optimizer)
        self._step()
        self.optimizer.param_groups[0]["updates"] = self.steps_taken + 1
        torch.clear_autocast_cache()

    def _in_torch(self, batch: Tensors) -> Tensors:
        if self.compiled:
            self._compiled_graph = self._compiled_graph or compile_graph(self._differentiate, self._gradient)
            try:
                return self._compiled_graph(batch)
            except torch._dynamo.exc.TorchDynamoException as error:
                self._stop_compiling(error)
        return self._differentiate(batch)

    def _differentiate(self, batch: Tensors) -> Tensors:
        """Fill the gradient buffer. Returns the metrics, with a vector of gradient norm, loss and scalar metrics."""
        loss, metrics = self._loss(batch)
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        parts = [torch.zeros_like(p) if g is None else g for p, g in zip(self._parameters, gradients, strict=True)]
        gradient = torch.cat([_flat_like(p, part) for p, part in zip(self._parameters, parts, strict=True)])
        if self._world_size == 1:
            norm = self._store_clipped(gradient)
        else:
            # Clipping waits for the mean over ranks.
            self._gradient.copy_(gradient)
            norm = gradient.new_zeros(())
        metrics = {name: value.detach() for name, value in metrics.items()}
        scalars = [norm, loss.detach(), *(value for value in metrics.values() if not value.ndim)]
        return metrics | {_SCALARS: torch.stack(scalars).to(norm.dtype)}

    def _store_clipped(self, gradient: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(gradient)
        if (limit := self._max_grad_norm) is not None and 0 < self._first_size < len(gradient):
            parts = gradient[: self._first_size], gradient[self._first_size :]
            gradient = torch.cat([part / (torch.linalg.vector_norm(part) / limit).clamp(min=1) for part in parts])
        elif limit is not None:
            gradient = gradient / (norm / limit).clamp(min=1)
        self._gradient.copy_(gradient)
        return norm

    def _stop_compiling(self, error: Exception) -> None:
        cause = first_line(error)
        if not self._may_fall_back:
            raise ConfigError(f"The {self.name} loss does not compile: {cause}. Set compile to false.") from error
        log.warning(f"The {self.name} loss does not compile, so it runs eagerly: {cause}")
        self.compiled = self.even_small = False

    def check_finite(self, step: int) -> None:
        """Once a round, rather than once an update, because it waits for the device."""
        if self._sums is None or self._checked == self._count:
            return
        self._checked, sums = self._count, self._sums.tolist()
        if not math.isfinite(sums[0] + sums[1]):
            culprits = [name for name, value in zip(self._names, sums, strict=True) if not math.isfinite(value)]
            raise NonFiniteError(
                f"{', '.join(reversed(culprits))} became NaN or infinite in the round that ends at step {step:,}. "
                "Resume from the last checkpoint with a lower lr, or normalise observations and rewards."
            )

    def pop_means(self) -> dict[str, float]:
        """Each scalar's mean over the updates since the last call."""
        means = [] if self._sums is None else (self._sums / self._count).tolist()
        self._sums, self._count, self._checked = None, 0, 0
        return dict(zip(self._names, means, strict=False))
