"""Copies of a network that trail behind it."""

import copy
from typing import TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)
_MODE = "_target_is_training"


def target_copy(network: M, training: bool = False) -> M:
    """A copy that gradients never reach. A fit keeps it in evaluation mode, unless `training` says otherwise."""
    target = copy.deepcopy(network).requires_grad_(False)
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
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), rate)
    for own, theirs in zip(target.buffers(), online.buffers(), strict=True):
        own.copy_(theirs)
