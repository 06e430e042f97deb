"""A learning rate that holds the policy's movement near a target KL (Rudin et al., 2022, arXiv:2109.11978)."""

import torch
from torch import Tensor
from torch.optim import Optimizer

_FACTOR, _LOWEST, _HIGHEST = 1.5, 1e-5, 1e-2
# A policy that has not moved measures less than this, from rounding alone.
_UNMOVED = 1e-7


def adapt_rate(optimizer: Optimizer, kl: Tensor, target: float) -> None:
    """Lower each group's rate if `kl` is over twice the target, and raise it if that is under half.

    The rate becomes a tensor beside `kl`, which a fused optimiser reads there. So nothing waits for the device.
    """
    is_far, is_near = kl > 2 * target, (kl < target / 2) & (kl > _UNMOVED)
    for group in optimizer.param_groups:
        rate, share = group["lr"], group.get("lr_scale", 1)
        rate = rate.to(kl.device) if isinstance(rate, Tensor) else kl.new_full((), rate, dtype=torch.float32)
        # A rate that starts outside the limits moves only towards them.
        lower, higher = (rate / _FACTOR).clamp(min=_LOWEST * share), (rate * _FACTOR).clamp(max=_HIGHEST * share)
        group["lr"] = torch.where(is_far, lower.minimum(rate), torch.where(is_near, higher.maximum(rate), rate))
