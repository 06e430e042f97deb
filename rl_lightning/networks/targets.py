"""Copies of a network that trail behind it."""

import copy
from typing import TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


def target_copy(network: M) -> M:
    """A copy that gradients never reach."""
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, rate: float = 1.0) -> None:
    """Move a target network towards the online one. A rate of 1 copies it."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), rate)
    for own, theirs in zip(target.buffers(), online.buffers(), strict=True):
        own.copy_(theirs)
