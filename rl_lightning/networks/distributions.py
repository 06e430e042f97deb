"""Distributions over action vectors. `torch.distributions` would cost more per step than the networks do."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_lightning.tracing import traceable

# Finite, so that an illegal choice adds 0 × ILLEGAL to the entropy and not NaN.
ILLEGAL = -1e9
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Logits or values [..., choices], with the illegal ones below any other."""
    return scores if mask is None else torch.where(mask.bool(), scores, ILLEGAL)


def full_precision(values: Tensor) -> Tensor:
    """Under autocast a layer returns half precision, which is too coarse for probabilities and returns."""
    return values.float() if values.element_size() < 4 else values


@traceable
class Categoricals:
    """Independent categorical variables, from their logits and mask side by side: [..., sum(sizes)]."""

    def __init__(self, logits: Tensor, sizes: tuple[int, ...], mask: Tensor | None = None) -> None:
        self._sizes = sizes
        self._flat = masked(full_precision(logits), mask)
        self._log_table: Tensor | None = None
        widest = max(sizes)
        if min(sizes) == widest:
            self._table = self._flat.unflatten(-1, (len(sizes), widest))
        else:
            padded = [F.pad(part, (0, widest - part.shape[-1]), value=2 * ILLEGAL) for part in self.logits]
            self._table = torch.stack(padded, -2)

    @property
    def logits(self) -> tuple[Tensor, ...]:
        """Each variable's masked logits: [..., size]."""
        return self._flat.split(list(self._sizes), -1)

    def mode(self) -> Tensor:
        return self._table.argmax(-1).to(self._table.dtype)

    def sample(self) -> Tensor:
        # The Gumbel-max trick. The clamp keeps the noise finite, so that it never outweighs a mask.
        noise = torch.rand_like(self._table).clamp_min(1e-20).log().neg().log()
        return (self._table - noise).argmax(-1).to(self._table.dtype)

    def log_prob(self, choices: Tensor) -> Tensor:
        return self._log_probs().gather(-1, choices.long().unsqueeze(-1)).sum((-2, -1))

    def entropy(self) -> Tensor:
        log_probs = self._log_probs()
        return -(log_probs.exp() * log_probs).sum((-2, -1))

    def _log_probs(self) -> Tensor:
        # Kept for the entropy, unless it was made with no gradient.
        if self._log_table is None or self._log_table.requires_grad != self._table.requires_grad:
            self._log_table = self._table.log_softmax(-1)
        return self._log_table


@traceable
@dataclass
class Gaussian:
    """Independent normal variables: both fields are [..., size]."""

    mean: Tensor
    log_std: Tensor

    @property
    def std(self) -> Tensor:
        return self.log_std.exp()

    def mode(self) -> Tensor:
        return self.mean

    def sample(self) -> Tensor:
        return self.mean + self.std * torch.randn_like(self.mean)

    def log_prob(self, values: Tensor) -> Tensor:
        return (-0.5 * ((values - self.mean) / self.std).square() - self.log_std - _LOG_SQRT_2PI).sum(-1)

    def entropy(self) -> Tensor:
        return (0.5 + _LOG_SQRT_2PI + self.log_std).sum(-1)

    def sample_squashed(self) -> tuple[Tensor, Tensor]:
        """A differentiable sample passed through tanh, and its log-density [...] there."""
        value = self.sample()
        # log(1 - tanh²x), in a form that does not round to log 0.
        log_slope = 2 * (math.log(2) - value - F.softplus(-2 * value))
        return value.tanh(), self.log_prob(value) - log_slope.sum(-1)


@traceable
class ActionDistribution:
    """The discrete and the continuous part of an action, independent of each other. Either may be None."""

    def __init__(self, discrete: Categoricals | None, continuous: Gaussian | None) -> None:
        self.discrete, self.continuous = discrete, continuous
        self._parts = [part for part in (discrete, continuous) if part is not None]

    def mode(self) -> Tensor:
        """The likeliest action vectors: [..., size]."""
        return _joined([part.mode() for part in self._parts])

    def sample(self) -> Tensor:
        return _joined([part.sample() for part in self._parts])

    def log_probs(self, action: Tensor) -> Tensor:
        """Each part's log-probability: [..., parts]. They sum to the action's."""
        if self.discrete is None or self.continuous is None:
            return self._parts[0].log_prob(action).unsqueeze(-1)
        split = -self.continuous.mean.shape[-1]
        parts = self.discrete.log_prob(action[..., :split]), self.continuous.log_prob(action[..., split:])
        return torch.stack(parts, -1)

    def entropy(self) -> Tensor:
        first, *rest = (part.entropy() for part in self._parts)
        return sum(rest, first)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
