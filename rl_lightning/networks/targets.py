"""Copies of a network that trail behind it."""

import copy
from typing import TypeVar

import torch
from torch import nn

from rl_lightning.networks.backbones import backbones_in

M = TypeVar("M", bound=nn.Module)
_MODE = "_target_is_training"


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


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, rate: float = 1.0) -> None:
    """Move a target network towards the online one. A rate of 1 copies it."""
    # A frozen backbone is in both.
    pairs = [pair for pair in zip(target.parameters(), online.parameters(), strict=True) if pair[0] is not pair[1]]
    torch._foreach_lerp_([own for own, _ in pairs], [theirs for _, theirs in pairs], rate)
    for own, theirs in zip(target.buffers(), online.buffers(), strict=True):
        own.copy_(theirs)
