"""Regression as classification, which treats rewards of any size alike (Hafner et al., 2023, arXiv:2301.04104)."""

import torch
from torch import Tensor, nn


def symlog(values: Tensor) -> Tensor:
    """sign(x)·ln(1 + |x|)."""
    return values.sign() * values.abs().log1p()


def symexp(values: Tensor) -> Tensor:
    return values.sign() * values.abs().expm1()


class TwoHot(nn.Module):
    """Values [...] as distributions [..., bins], over bins that are even in symlog space from −limit to limit.

    Args:
        bins: An odd number, so that one lies at zero.
        limit: The last bin is at symexp(limit).
        averages_symlog: Share out a value, and take the expectation, in symlog space, as TD-MPC2 does. DreamerV3
            does both on the values themselves, so that its prediction is their mean.
    """

    def __init__(self, bins: int, limit: float, averages_symlog: bool) -> None:
        super().__init__()
        self.limit, self.averages_symlog = limit, averages_symlog
        half = torch.linspace(0, limit, bins // 2 + 1)[1:]
        places = torch.cat([-half.flip(0), torch.zeros(1), half])
        self.places = nn.Buffer(places if averages_symlog else symexp(places), persistent=False)

    def encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The two bins [..., 2] around each value, and their shares of it, which grow with their nearness."""
        values, last = values.detach().unsqueeze(-1), len(self.places) - 1
        below = ((symlog(values) / self.limit + 1) * last / 2).nan_to_num().clamp(0, last - 1).long()
        low, high = self.places[below], self.places[below + 1]
        share = (((symlog(values) if self.averages_symlog else values) - low) / (high - low)).clamp(0, 1)
        return torch.cat([below, below + 1], -1), torch.cat([1 - share, share], -1)

    def loss(self, logits: Tensor, *targets: Tensor) -> Tensor:
        """Cross-entropy, element-wise, and summed over the targets if there are several."""
        bins, shares = (torch.cat(each, -1) for each in zip(*map(self.encode, targets), strict=True))
        return -(logits.log_softmax(-1).gather(-1, bins.expand(*logits.shape[:-1], -1)) * shares).sum(-1)

    def mean(self, logits: Tensor) -> Tensor:
        # Mirrored bins are paired first, so that uniform logits give exactly 0.
        half, probabilities = len(self.places) // 2, logits.softmax(-1)
        balance = probabilities[..., half + 1 :] - probabilities[..., :half].flip(-1)
        expected = (balance * self.places[half + 1 :]).sum(-1)
        return symexp(expected) if self.averages_symlog else expected
