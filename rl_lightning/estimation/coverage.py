"""How much of what a policy does the logs hardly ever did. Agreement between seeds would not show that."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.algorithms.off_policy import at
from rl_lightning.estimation.fitting import Fitter
from rl_lightning.estimation.proposals import PROPOSED
from rl_lightning.networks.distributions import Categoricals
from rl_lightning.networks.encoders import Tensors

# A choice is rare below this share of the chance that uniform choosing would give it.
RARE = 0.1
_BINS, _MARGIN = 10, 0.05
# With more passes, the clone would learn small logs by heart, and find every other action rare.
_MOST_PASSES, _FEWEST_UPDATES = 20, 200


class BinnedClone(nn.Module):
    """The logs' behaviour, with each continuous value cut into bins. One Gaussian would hide a gap between two habits.

    A bin at each end stands for all that lies beyond the logged range.
    """

    def __init__(self, fitter: Fitter) -> None:
        super().__init__()
        actions, columns = fitter.table.spaces.action, fitter.table.columns
        self._choices, self._sizes = len(actions.sizes), (*actions.sizes, *[_BINS + 2] * actions.num_continuous)
        low, high = torch.from_numpy(columns["action"][columns["valid"], self._choices :]).aminmax(dim=0)
        span = (high - low).maximum(1e-3 * high.abs().clamp(min=1e-3))
        self.edges = nn.Buffer(low[:, None] + span[:, None] * torch.linspace(-_MARGIN, 1 + _MARGIN, _BINS + 1))
        self.encoder = fitter.encoder()
        self.logits = nn.Linear(self.encoder.size, sum(self._sizes))

    def binned(self, action: Tensor) -> Tensor:
        bins = (action[:, self._choices :, None] > self.edges).sum(-1)
        return torch.cat([action[:, : self._choices].long(), bins], -1)

    def forward(self, rows: Tensors) -> Categoricals:
        logits = self.logits(self.encoder(rows))
        if (mask := rows.get("action_mask")) is not None:
            mask = F.pad(mask, (0, logits.shape[-1] - mask.shape[-1]), value=True)
        return Categoricals(logits, self._sizes, mask)

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        now = at(batch, 0)
        return -self(now).log_prob(self.binned(now["action"])).mean(), {}

    def rare_share(self, rows: Tensors, are_chances: bool) -> Tensor:
        """The chance [batch] that some part of the proposed action is rare at its observation."""
        rare = []
        for logits in self(rows).logits:
            legal = (logits > torch.finfo(logits.dtype).min).sum(-1, keepdim=True)
            rare.append(logits.softmax(-1) * legal < RARE)
        if are_chances:
            return (rare[0] * rows[PROPOSED]).sum(-1)
        picks = self.binned(rows[PROPOSED]).split(1, -1)
        return torch.cat([each.gather(-1, pick) for each, pick in zip(rare, picks, strict=True)], -1).any(-1).float()


def uncovered_share(fitter: Fitter, are_chances: bool, most_updates: int) -> float:
    """The mean of `rare_share` over the logged observations."""
    clone = BinnedClone(fitter)
    passes = math.ceil(_MOST_PASSES * len(fitter.table) / fitter.batch_size)
    for _ in fitter.steps("behaviour", clone, clone.loss, max(_FEWEST_UPDATES, min(passes, most_updates))):
        pass
    with torch.no_grad():
        shares = [clone.rare_share(at(batch, 0), are_chances) for batch in fitter.every_transition()]
    return float(torch.cat(shares).double().mean())
