"""A GRU (Cho et al., 2014) that forgets where an episode starts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.tracing import traceable


@traceable
class Recurrence(nn.Module):
    """It unrolls a cell, since `nn.GRU` can neither clear its state on the way nor compile."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(inputs, size)

    def forward(self, inputs: Tensor, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the outputs and the state after them.

        With inputs [batch, time, inputs] and a state [batch, size], this runs through time. With a state for
        every input, it takes one step from each. `first` has the inputs' leading shape.
        """
        if inputs.ndim == state.ndim:
            state = state if first is None else state.masked_fill(first.unsqueeze(-1), 0)
            state = self.cell(inputs.flatten(0, -2), state.flatten(0, -2)).view(state.shape).to(state.dtype)
            return state, state
        is_plain = inputs.is_cpu and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
        if is_plain and not (self.cell._forward_hooks or self.cell._forward_pre_hooks):
            return self._run_as_one_operation(inputs, state, first)
        outputs = []
        for time, step in enumerate(inputs.unbind(1)):
            state, _ = self.forward(step, state, None if first is None else first[:, time])
            outputs.append(state)
        return torch.stack(outputs, 1), state

    def _run_as_one_operation(self, inputs: Tensor, state: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        cell, kept = self.cell, torch.ones_like(inputs[..., :1]) if first is None else ~first.unsqueeze(-1)
        steps, kept = (each.transpose(0, 1).flatten(1, -2).to(inputs) for each in (inputs, kept))
        gates = F.linear(steps, cell.weight_ih, cell.bias_ih)
        outputs = _Unrolled.apply(gates, state.flatten(0, -2), kept, cell.weight_hh, cell.bias_hh)
        outputs = outputs.unflatten(1, state.shape[:-1]).transpose(0, 1)
        return outputs, outputs[:, -1]


class _Unrolled(torch.autograd.Function):
    """The cell's states [time, batch, size], with only what must wait for the previous step left in the loops.

    Autograd would record a dozen operations for each step, and sum the weights' gradient step by step.
    """

    @staticmethod
    def forward(ctx: Any, from_inputs: Tensor, state: Tensor, kept: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        size, transposed = state.shape[-1], weight.T.contiguous()
        before, candidates, after = (state.new_empty(len(kept), *state.shape) for _ in range(3))
        # The reset gate, the update gate, and the state's share of the candidate.
        gates = F.pad(from_inputs[..., : 2 * size], (0, size)) + bias
        columns = gates, gates[..., : 2 * size], *gates.chunk(3, -1), from_inputs[..., 2 * size :]
        for row in zip(*(each.unbind() for each in (*columns, kept, before, candidates, after)), strict=True):
            all_three, both, reset, update, own, given, keep, old, candidate, new = row
            all_three.addmm_(torch.mul(state, keep, out=old), transposed)
            both.sigmoid_()
            state = torch.lerp(torch.addcmul(given, reset, own, out=candidate).tanh_(), old, update, out=new)
        ctx.save_for_backward(gates, before, candidates, kept, weight)
        return after

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, from_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gates, before, candidates, kept, weight = ctx.saved_tensors
        reset, update, own = gates.chunk(3, -1)
        # How each gate's input moves the new state.
        by_candidate = (1 - update) * (1 - candidates.square())
        by_reset, by_update = by_candidate * own * reset * (1 - reset), (before - candidates) * update * (1 - update)
        to_gates = torch.stack([by_reset, by_update, by_candidate * reset], -2)
        to_states, carried = from_outputs.clone(memory_format=torch.contiguous_format), torch.zeros_like(before[0])
        columns = to_states, to_states.unsqueeze(-2), to_gates, to_gates.flatten(-2), update, kept
        for state, wide, gate, flat, share, keep in zip(*(each.unbind()[::-1] for each in columns), strict=True):
            state += carried
            gate *= wide
            carried = (state * share).addmm_(flat, weight).mul_(keep)
        flat = to_gates.flatten(-2).flatten(0, 1)
        to_weight, to_bias = flat.T @ before.flatten(0, 1), flat.sum(0)
        to_gates[..., 2, :] = by_candidate * to_states
        return to_gates.flatten(-2), carried, None, to_weight, to_bias
