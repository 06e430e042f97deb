"""The extent of continuous actions: the space's bounds, or the demonstrations' extremes where it has none."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_lightning.envs.actions import ActionCodec
from rl_lightning.networks.scaler import Scaler
from rl_lightning.tracing import traceable


@traceable
class ActionRange(Scaler):
    """Maps the continuous part of action vectors to [-1, 1], which a bounded value spans already."""

    def __init__(self, actions: ActionCodec) -> None:
        super().__init__(actions.num_continuous)
        self.is_bounded = nn.Buffer(torch.from_numpy(actions.is_bounded), persistent=False)
        self.is_fitted = nn.Buffer(torch.tensor(False))

    def cover(self, actions: Tensor) -> None:
        """Span these vectors [rows, size], and any that it spanned before."""
        low, high = actions[:, actions.shape[1] - len(self.centre) :].to(self.centre).aminmax(dim=0)
        ends = torch.stack([low, high, *(map(self.restore, (self.low, self.high)) if self.is_fitted else (low, high))])
        self.fit(torch.where(self.is_bounded, ends.new_tensor([[-1], [1], [-1], [1]]), ends))
        self.is_fitted.fill_(True)


@traceable
class ActionInput(nn.Module):
    """Action vectors [..., size] of any space as a critic's inputs [..., self.size]: one-hot choices, scaled values."""

    def __init__(self, actions: ActionCodec) -> None:
        super().__init__()
        self.size, self._choices = actions.mask_size + actions.num_continuous, len(actions.sizes)
        self._offsets = nn.Buffer(torch.tensor((0, *actions.sizes)).cumsum(0)[:-1], persistent=False)
        self.range = ActionRange(actions)

    def forward(self, actions: Tensor) -> Tensor:
        values = self.range(actions[..., self._choices :])
        # The env clips what exploration sends past a bound.
        values = torch.where(self.range.is_bounded, values.clamp(-1, 1), values)
        if not self._choices:
            return values
        one_hot = actions.new_zeros(*actions.shape[:-1], self.size - values.shape[-1])
        return torch.cat([one_hot.scatter(-1, actions[..., : self._choices].long() + self._offsets, 1), values], -1)


def cover_actions(model: nn.Module, actions: Sequence[Tensor]) -> None:
    """Fit every `ActionRange` of a model to batches of action vectors [rows, size]."""
    for module in model.modules() if actions else ():
        if isinstance(module, ActionRange):
            module.cover(torch.cat(list(actions)))
