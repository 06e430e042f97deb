"""An optimiser's step, less the Python that torch wraps around its kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from rl_lightning.tracing import look_once

# So many steps that Adam's bias correction is 1.
_LATE = 1e12
_FLUSH_EVERY = 64
_UNUSUAL = ("amsgrad", "maximize", "capturable", "differentiable", "centered", "momentum")


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


class Stepper:
    """Calls the fused Adam kernel directly for Adam and RMSprop on the CPU, and `step` for any other optimiser.

    For a small network, `step` takes two to four times as long.
    RMSprop is that kernel with no momentum and no correction.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._state: list[Tensor] = []
        self._lists: list[Any] | None = None

    def __call__(self) -> None:
        optimizer = self._optimizer
        if (arguments := look_once(self._find_arguments)) is None:
            optimizer.step()
            return
        group = optimizer.param_groups[0]
        self._counts += 1
        first, second = group.get("betas") or (0.0, group["alpha"])
        kernel = torch._fused_adamw_ if group.get("decoupled_weight_decay") else torch._fused_adam_
        settings = {"lr": group["lr"], "eps": group["eps"], "weight_decay": group["weight_decay"]}
        kernel(*arguments, **settings, beta1=first, beta2=second, amsgrad=False, maximize=False)
        if self._counts.item(0) % _FLUSH_EVERY == 0:
            _flush_subnormals([*arguments[2], *arguments[3]])

    def _find_arguments(self) -> list[Any] | None:
        optimizer = self._optimizer
        if type(optimizer) not in (Adam, AdamW, RMSprop):
            return None
        group = optimizer.param_groups[0]
        # The first step makes the state. A checkpoint or a callback may replace any of it.
        if list(map(id, self._current_state())) != list(map(id, self._state)):
            self._lists = self._bind(group)
            self._state = self._current_state()
        is_unusual = has_step_hooks(optimizer) or len(optimizer.param_groups) > 1
        gradients = [weight.grad for weight in group["params"] if weight.grad is not None]
        if self._lists is None or is_unusual or len(gradients) < len(self._counts):
            return None
        # Autograd would note the kernel as a step in the weights' history.
        return [[weight.detach() for weight in group["params"]], gradients, *self._lists]

    def _current_state(self) -> list[Tensor]:
        return [value for state in self._optimizer.state.values() for value in state.values()]

    def _bind(self, group: dict[str, Any]) -> list[Any] | None:
        """The kernel's arguments after the gradients, if it can stand in."""
        kind, weights = type(self._optimizer), group["params"]
        is_plain = all(each.is_cpu and each.requires_grad and each.is_contiguous() for each in weights)
        is_known = kind is RMSprop or group["fused"]
        states = [self._optimizer.state.get(each, {}) for each in weights]
        if not (is_plain and is_known and all(states)) or any(map(group.get, _UNUSUAL)):
            return None
        # One vector behind every count, so that one addition moves them all.
        self._counts = torch.stack([state["step"] for state in states]).numpy()
        for state, count in zip(states, torch.from_numpy(self._counts), strict=True):
            state["step"] = count
        if kind is RMSprop:
            unused, late = [torch.zeros_like(each) for each in weights], [torch.tensor(_LATE)] * len(weights)
            return [unused, [state["square_avg"] for state in states], [], late]
        momenta, squares, counts = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        return [momenta, squares, [], counts]


def _flush_subnormals(averages: list[Tensor]) -> None:
    """A dead unit's averages decay into subnormal numbers and stick there, where Intel's processors are very slow."""
    for average in averages:
        average.masked_fill_(average.abs() < torch.finfo(average.dtype).tiny, 0)
