"""Distributions over action vectors. `torch.distributions` would cost more per step than the networks do."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_lightning.tracing import traceable

# An illegal choice's log-probability. It is finite, so that 0 times it, and its difference from itself, are not NaN.
IMPOSSIBLE = -1e9
# Padding that costs less than a second table would.
_FREE_PADDING = 64
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Logits or values [..., choices], with the illegal ones below any other, even one that overflowed."""
    if mask is None:
        return scores
    lowest = torch.finfo(scores.dtype).min
    return torch.where(mask.bool(), scores.clamp_min(lowest / 2), lowest)


def full_precision(values: Tensor) -> Tensor:
    """Under autocast a layer returns half precision, which is too coarse for probabilities and returns."""
    return values.float() if values.element_size() < 4 else values


@traceable
class Categoricals:
    """Independent categorical variables, from their logits and mask side by side: [..., sum(sizes)]."""

    def __init__(self, logits: Tensor, sizes: tuple[int, ...], mask: Tensor | None = None) -> None:
        self._sizes = sizes
        self._flat = masked(full_precision(logits), mask)
        is_even = min(sizes) == max(sizes)
        self._has_illegal = mask is not None or not is_even
        # Each is [..., variables, choices].
        self._tables = [self._flat.unflatten(-1, (len(sizes), sizes[0]))] if is_even else _tabulate(self.logits)
        self._log_tables: list[Tensor] = []

    @property
    def logits(self) -> tuple[Tensor, ...]:
        """Each variable's masked logits: [..., size]."""
        return self._flat.split(list(self._sizes), -1)

    def probabilities(self) -> Tensor:
        """[..., sum(sizes)]."""
        return _joined([logits.softmax(-1) for logits in self.logits])

    def mode(self) -> Tensor:
        return _joined([table.argmax(-1) for table in self._tables]).to(self._flat.dtype)

    def sample(self) -> Tensor:
        # The Gumbel-max trick. The clamp keeps the noise finite, so that it never outweighs a mask.
        noisy = [table - torch.rand_like(table).clamp_min(1e-20).log().neg().log() for table in self._tables]
        return _joined([table.argmax(-1) for table in noisy]).to(self._flat.dtype)

    def log_prob(self, choices: Tensor) -> Tensor:
        tables, index = self._log_probs(), choices.long().unsqueeze(-1)
        parts = [index] if len(tables) == 1 else index.split([table.shape[-2] for table in tables], -2)
        return _total([table.gather(-1, part).sum((-2, -1)) for table, part in zip(tables, parts, strict=True)])

    def entropy(self) -> Tensor:
        return -_total([(table.exp() * table).sum((-2, -1)) for table in self._log_probs()])

    def flat(self) -> Tensor:
        """Every choice's log-probability: [..., at least sum(sizes)]."""
        return _joined([table.flatten(-2) for table in self._log_probs()])

    def kl_from(self, old: Tensor) -> Tensor:
        """KL(old ‖ self) [...], where `old` is the other's `flat()`."""
        return _categorical_kl(old, self.flat())

    def kl_to(self, other: Tensor) -> Tensor:
        """KL(self ‖ other) likewise."""
        return _categorical_kl(self.flat(), other)

    def _log_probs(self) -> list[Tensor]:
        # Kept for the entropy, unless they were made with no gradient.
        if not self._log_tables or self._log_tables[0].requires_grad != self._flat.requires_grad:
            tables = [table.log_softmax(-1) for table in self._tables]
            self._log_tables = [table.clamp_min(IMPOSSIBLE) for table in tables] if self._has_illegal else tables
        return self._log_tables


def _categorical_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _tabulate(variables: tuple[Tensor, ...]) -> list[Tensor]:
    """Neighbours [..., size] share a table for as long as padding them to its widest no more than doubles it."""
    groups: list[list[Tensor]] = [[]]
    widths, used = [0], 0
    for logits in variables:
        size = logits.shape[-1]
        if max(widths[-1], size) * (len(groups[-1]) + 1) > 2 * (used + size) + _FREE_PADDING:
            groups.append([])
            widths.append(0)
            used = 0
        groups[-1].append(logits)
        widths[-1], used = max(widths[-1], size), used + size
    return [
        torch.stack([F.pad(logits, (0, width - logits.shape[-1]), value=-math.inf) for logits in group], -2)
        for group, width in zip(groups, widths, strict=True)
    ]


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
        return self._log_density((values - self.mean) / self.std)

    def _log_density(self, standardized: Tensor) -> Tensor:
        return (-0.5 * standardized.square() - self.log_std - _LOG_SQRT_2PI).sum(-1)

    def without(self, lacked: Tensor) -> "Gaussian":
        """The `lacked` variables have a density of 1 at 0, where they add nothing to a `log_prob`."""
        return Gaussian(self.mean.masked_fill(lacked, 0), self.log_std.masked_fill(lacked, -_LOG_SQRT_2PI))

    def entropy(self) -> Tensor:
        return (0.5 + _LOG_SQRT_2PI + self.log_std).sum(-1)

    def flat(self) -> Tensor:
        return torch.cat([self.mean, self.log_std], -1)

    def kl_from(self, old: Tensor) -> Tensor:
        mean, log_std = old.chunk(2, -1)
        narrowing = 2 * (log_std - self.log_std)
        return 0.5 * (narrowing.expm1() - narrowing + ((mean - self.mean) / self.std).square()).sum(-1)

    def kl_to(self, other: Tensor) -> Tensor:
        return Gaussian(*other.chunk(2, -1)).kl_from(self.flat())

    def sample_squashed(self) -> tuple[Tensor, Tensor]:
        """A differentiable sample passed through tanh, and its log-density [...] there."""
        value = self.mean + self.std * (noise := torch.randn_like(self.mean))
        return value.tanh(), self._log_density(noise) - _log_tanh_slope(value)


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
        return _total([part.entropy() for part in self._parts])

    def flat(self) -> Tensor:
        """The distribution as one column [..., size], for a later one's `kl_from`."""
        return _joined([part.flat() for part in self._parts])

    def kl_from(self, old: Tensor) -> Tensor:
        """The exact KL(old ‖ self): [...]."""
        return _total([part.kl_from(own) for part, own in self._with_own(old)])

    def kl_to(self, other: Tensor) -> Tensor:
        """The exact KL(self ‖ other): [...]."""
        return _total([part.kl_to(own) for part, own in self._with_own(other)])

    def _with_own(self, flat: Tensor) -> list[tuple[Categoricals | Gaussian, Tensor]]:
        """Each part, with its share of another distribution's `flat()`."""
        if self.discrete is None or self.continuous is None:
            return [(self._parts[0], flat)]
        split = -2 * self.continuous.mean.shape[-1]
        return [(self.discrete, flat[..., :split]), (self.continuous, flat[..., split:])]


class SquashedGaussian:
    """A Gaussian's values passed through tanh, as an `ActionDistribution` with only a continuous part."""

    discrete = None

    def __init__(self, gaussian: Gaussian) -> None:
        self._gaussian = gaussian

    def mode(self) -> Tensor:
        return self._gaussian.mean.tanh()

    def log_probs(self, action: Tensor) -> Tensor:
        """[..., 1]. An action on a bound counts as just inside it."""
        inside = 1 - torch.finfo(action.dtype).eps
        value = action.clamp(-inside, inside).atanh()
        return (self._gaussian.log_prob(value) - _log_tanh_slope(value)).unsqueeze(-1)


def _log_tanh_slope(value: Tensor) -> Tensor:
    """Σ log(1 - tanh²x), in a form that does not round to log 0."""
    return (2 * (math.log(2) - value - F.softplus(-2 * value))).sum(-1)


def _total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
