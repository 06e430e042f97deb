"""How much memory networks take, known before they have taken it."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from rl_lightning import room
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.layers import EnsembleLinear

FLOAT_BYTES = 4
# Beside a trained weight: its gradient, three passing copies of that, and the optimiser's two averages.
TRAINING_COPIES = 6
# Up to here, starting the weights takes a few seconds at most.
_QUICKLY_MADE = 2**24


def build_if_it_fits(build: Callable[[], None], check: Callable[[int], None]) -> None:
    """Call `build`. Large networks are first built hollow, and `check` is told the bytes of the weights it made."""
    count, random_state, hooks = 0, torch.get_rng_state(), ExitStack()

    def hollow(module: nn.Module, name: str, weight: Tensor) -> nn.Parameter | None:
        # A layer registers its weight before it fills it, and memory that was never written costs nothing.
        nonlocal count
        if nn.parameter.is_lazy(weight) or (count := count + weight.numel()) <= _QUICKLY_MADE:
            return None
        # Such as of loading pretrained values into it.
        hooks.enter_context(warnings.catch_warnings(action="ignore"))
        return nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(hollow), hooks:  # type: ignore[arg-type]
        try:
            build()
        except Exception as error:
            # A user's code may need real weights. Any other fault shows again below.
            if count <= _QUICKLY_MADE or room.is_out_of_memory(error):
                raise
    if count > _QUICKLY_MADE:
        check(count * FLOAT_BYTES)
        torch.set_rng_state(random_state)
        build()


def trained_bytes(module: nn.Module) -> int:
    return sum(each.nbytes for each in module.parameters() if each.requires_grad and not nn.parameter.is_lazy(each))


def layer_bytes(module: nn.Module) -> list[int]:
    """Those of one row's output, for each trained layer. A convolution counts one place."""
    layers = [each for each in module.modules() if isinstance(each, nn.Linear | nn.Conv1d | nn.Conv2d | EnsembleLinear)]
    return [0, *(FLOAT_BYTES * _outputs(layer) for layer in layers if layer.weight.requires_grad)]


def activation_bytes(module: nn.Module) -> int:
    """The least that one row holds in an update: every layer's output, and two gradients of the widest."""
    return sum(sizes := layer_bytes(module)) + 2 * max(sizes)


def _outputs(layer: nn.Linear | nn.Conv1d | nn.Conv2d | EnsembleLinear) -> int:
    if isinstance(layer, EnsembleLinear):
        return layer.bias.numel()
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def input_bytes(spaces: Spaces) -> int:
    """A stacked observation as a network reads it: in floats, with categories one-hot."""
    values = sum(sum(entry.sizes) or math.prod(entry.read_shape) for entry in spaces.observation.entries)
    return FLOAT_BYTES * values * spaces.frame_stack
