"""Learning the distribution of a return: as quantiles, or as the chances of fixed atoms."""

import torch
from torch import Tensor

MAX_POINTS = 4096
# The pairs of a quantile and a target that a CPU keeps in its cache.
_CACHED_PAIRS = 2**16


def quantile_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """The quantile Huber loss [..., batch] (Dabney et al., 2018, arXiv:1710.10044). The targets get no gradient.

        Σ_i mean_j |τ_i − 1[δ_ij < 0]|·Huber(δ_ij)        δ_ij = y_j − θ_i        τ_i = (i + ½) / M

    Args:
        quantiles: θ [..., batch, M].
        targets: y [batch, any number].
    """
    quantiles, count = _batch_last(quantiles), quantiles.shape[-1]
    with torch.no_grad():
        tilt = ((torch.arange(count, device=targets.device).to(targets.dtype) + 0.5) / count - 0.5).unsqueeze(-1)
        rows = _batch_last(targets).view(targets.shape[1], *[1] * (quantiles.ndim - 1), -1)
        in_pieces = targets.is_cpu and not torch.compiler.is_compiling()
        losses = slopes = torch.zeros_like(quantiles)
        for piece in rows.split(max(1, _CACHED_PAIRS // quantiles.numel())) if in_pieces else [rows]:
            errors = piece - quantiles
            near = errors.clamp(-1, 1)
            # Huber(δ) is near·(δ − near/2) and its slope is near, which the level weighs by ½ ± tilt.
            slope = 0.5 * near + tilt * near.abs()
            losses, slopes = losses + (slope * (errors - 0.5 * near)).sum(0), slopes + slope.sum(0)
    # The gradient is known by now, so no backward pass goes through the pairs.
    return (losses - slopes * (quantiles - quantiles.detach())).sum(-2) / len(rows)


def _batch_last(values: Tensor) -> Tensor:
    """In memory too, so that every inner loop is long."""
    return values.transpose(-1, -2).clone(memory_format=torch.contiguous_format)


def project(returns: Tensor, chances: Tensor, limit: float) -> Tensor:
    """Chances of returns [..., atoms] as those of even atoms from −limit to limit (Bellemare et al., 2017).

    Each return is clipped to that range, and shares its chance between the atoms around it, by their nearness.
    """
    last = chances.shape[-1] - 1
    place = (returns.clamp(-limit, limit) + limit) * (last / (2 * limit))
    # A NaN must reach the loss, and not fail as an index.
    below = place.long().clamp(0, last - 1)
    above = chances * (place - below.to(place.dtype))
    return torch.zeros_like(chances).scatter_add(-1, below, chances - above).scatter_add(-1, below + 1, above)
