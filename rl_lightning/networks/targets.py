"""Copies of a network that trail behind it."""

import copy
from collections.abc import Iterable
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rl_lightning.networks.backbones import backbones_in
from rl_lightning.tracing import Lookout

M = TypeVar("M", bound=nn.Module)
_MODE = "_target_is_training"
_PAIRINGS: "WeakKeyDictionary[nn.Module, _Pairing]" = WeakKeyDictionary()


def target_copy(network: M, training: bool = False) -> M:
    """A copy that gradients never reach. A fit keeps it in evaluation mode, unless `training` says otherwise."""
    shared = {id(backbone): backbone for backbone in backbones_in(network) if backbone.is_frozen}
    target = copy.deepcopy(network, shared).requires_grad_(False)
    vars(target)[_MODE] = training
    return target


def set_target_modes(model: nn.Module) -> None:
    """Put each of a model's target copies into the mode that it was made for."""
    for module in model.modules():
        if _MODE in vars(module):
            module.train(vars(module)[_MODE])


def follow(target: nn.Module, online: nn.Module, rate: float = 1.0) -> None:
    """Move a target network towards the online one. A rate of 1 copies it."""
    if (pairing := _PAIRINGS.get(target)) is None:
        pairing = _PAIRINGS[target] = _Pairing()
    if pairing.lookout.must_look() or pairing.online != id(online):
        pairing.find(target, online)
    torch._foreach_lerp_(*pairing.weights, rate)
    if pairing.buffers[0]:
        torch._foreach_copy_(*pairing.buffers)


class _Pairing:
    """Two networks' tensors, side by side. Finding them takes longer than moving a small network."""

    def __init__(self) -> None:
        self.lookout, self.online = Lookout(), 0

    def find(self, target: nn.Module, online: nn.Module) -> None:
        self.online = id(online)
        self.weights = _apart(target.parameters(), online.parameters())
        self.buffers = _apart(target.buffers(), online.buffers())


def _apart(own: Iterable[Tensor], theirs: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A frozen backbone is in both."""
    pairs = [pair for pair in zip(own, theirs, strict=True) if pair[0] is not pair[1]]
    return [first.detach() for first, _ in pairs], [second.detach() for _, second in pairs]
