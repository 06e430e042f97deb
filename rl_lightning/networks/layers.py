"""Small building blocks."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.errors import ConfigError
from rl_lightning.networks.custom import ModuleSpec, describe_module, is_short_name, module_factory
from rl_lightning.tracing import traceable
from rl_lightning.tracing.recorder import MAX_ELEMENTS_ON_ONE_THREAD
from rl_lightning.tracing.shortcuts import HAS_SLOW_TANH

M = TypeVar("M", bound=nn.Module)


def is_eager_on_cpu(tensor: Tensor) -> bool:
    """Whether operations on it run as written, in full precision. Anything else is best served by plain ones."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())
        and tensor.is_cpu
        and tensor.dtype not in (torch.float16, torch.bfloat16)
        and not torch.is_autocast_enabled("cpu")
    )


class Mish(nn.Mish):
    """With no gradient, x·(2 / (1 + sigmoid(−x)²) − 1) is the same, and up to three times as fast on a CPU."""

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad or not is_eager_on_cpu(inputs):
            return super().forward(inputs)
        negative = -inputs
        return negative.addcdiv_(inputs, negative.sigmoid().square_().add_(1), value=2)


@traceable
class Tanh(nn.Tanh):
    """With no gradient, a large batch goes through 2·sigmoid(2x) − 1 on the processors where that is quicker."""

    def forward(self, inputs: Tensor) -> Tensor:
        is_plain = not inputs.requires_grad and inputs.dtype == torch.float32 and is_eager_on_cpu(inputs)
        # A replay has a way of its own for smaller ones.
        if is_plain and HAS_SLOW_TANH and inputs.numel() > MAX_ELEMENTS_ON_ONE_THREAD:
            return (2 * inputs).sigmoid_().mul_(2).sub_(1)
        return super().forward(inputs)


ACTIVATIONS: dict[str, type[nn.Module]] = {
    "celu": nn.CELU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "hardswish": nn.Hardswish,
    "hardtanh": nn.Hardtanh,
    "leaky_relu": nn.LeakyReLU,
    "mish": Mish,
    "prelu": nn.PReLU,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "tanh": Tanh,
}
# Where torch's own activations are imported from.
TORCH_PREFIXES = ("torch.nn.", "torch.nn:", "torch.nn.modules.activation.")
_SHORT_NAMES = {home + kind.__name__: name for name, kind in ACTIVATIONS.items() for home in ("", *TORCH_PREFIXES)}


def describe_activation(spec: ModuleSpec) -> Any:
    """As a config holds it, with one name for every spelling of a stock activation."""
    described = describe_module(spec)
    return _SHORT_NAMES.get(described, described) if isinstance(described, str) else described


def activation_layer(spec: ModuleSpec) -> nn.Module:
    spec = _SHORT_NAMES.get(spec, spec) if isinstance(spec, str) else spec
    if is_short_name(spec):
        return ACTIVATIONS[checks.one_of("activation", str(spec), (*ACTIVATIONS, "an import path"))]()
    try:
        layer = module_factory(spec, "activation")()
    except TypeError as error:
        layer = error
    if not isinstance(layer, nn.Module):
        raise ConfigError(
            f"activation must be a name such as relu, or a class such as torch.nn.ReLU that makes a module with no "
            f"arguments. {spec!r:.80} gives {layer!r:.120}."
        )
    return layer


@traceable
class MLP(nn.Sequential):
    """[..., inputs] to [..., size]: activated hidden layers, then a linear one if `outputs` is given."""

    def __init__(
        self, inputs: int, hidden_sizes: Sequence[int], activation: ModuleSpec, outputs: int | None = None
    ) -> None:
        sizes = [inputs, *hidden_sizes]
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation_layer(activation))]
        if outputs is not None:
            layers.append(nn.Linear(sizes[-1], outputs))
        super().__init__(*layers)
        self.size = sizes[-1] if outputs is None else outputs


class _Members(nn.Module):
    weight: Tensor
    bias: Tensor

    def of(self, members: Tensor | slice | None) -> tuple[Tensor, Tensor]:
        """The weights and biases of the members with these indices, or of all."""
        return (self.weight, self.bias) if members is None else (self.weight[members], self.bias[members])


@traceable
class EnsembleLinear(_Members):
    """Independent linear layers as one batched product: [members, batch, inputs] to [members, batch, outputs]."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)  # As nn.Linear starts.
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs))
        for values in (self.weight, self.bias):
            nn.init.uniform_(values, -bound, bound)

    def forward(self, inputs: Tensor, members: Tensor | slice | None = None) -> Tensor:
        weight, bias = self.of(members)
        return torch.baddbmm(bias, inputs, weight)


class EnsembleNorm(_Members):
    """Layer normalisation of [members, batch, size], with each member's own scale and shift."""

    def __init__(self, members: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, size))
        self.bias = nn.Parameter(torch.zeros(members, 1, size))

    def forward(self, inputs: Tensor, members: Tensor | None = None) -> Tensor:
        weight, bias = self.of(members)
        return torch.addcmul(bias, F.layer_norm(inputs, inputs.shape[-1:]), weight)


@traceable
class EnsembleMLP(nn.Module):
    """Independent MLPs on one input: [batch, inputs] to [members, batch, outputs]."""

    def __init__(
        self, members: int, inputs: int, hidden_sizes: Sequence[int], activation: ModuleSpec, outputs: int
    ) -> None:
        super().__init__()
        self.members = members
        self.layers = nn.Sequential()
        for pair in pairwise([inputs, *hidden_sizes]):
            self.layers.extend([EnsembleLinear(members, *pair), activation_layer(activation)])
        self.layers.append(EnsembleLinear(members, [inputs, *hidden_sizes][-1], outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs.expand(self.members, -1, -1))

    def first(self, inputs: Tensor) -> Tensor:
        """The first member's outputs [batch, outputs], for its cost alone."""
        values = inputs.unsqueeze(0)
        for layer in self.layers:
            values = layer(values, slice(1)) if isinstance(layer, EnsembleLinear) else layer(values)
        return values.squeeze(0)


def orthogonal(module: M, gain: float = math.sqrt(2)) -> M:
    """Start every linear and convolutional layer orthogonal, with no bias. A user's encoder may be pretrained."""
    if isinstance(module, nn.Linear | nn.Conv2d | EnsembleLinear):
        for weight in module.weight.data if isinstance(module, EnsembleLinear) else [module.weight]:
            nn.init.orthogonal_(weight, gain)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
    for name, child in module.named_children():
        if name not in ("custom", "backbone"):
            orthogonal(child, gain)
    return module
