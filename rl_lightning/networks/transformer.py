"""A transformer as DETR has it (Carion et al., 2020): every layer adds positions to queries and keys, never to values.

torch's own layers take positions once, with the tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rl_lightning.networks.custom import ModuleSpec
from rl_lightning.networks.layers import MLP


@dataclass(frozen=True)
class LayerShape:
    """The width of tokens, the attention's heads, and the feed-forward part."""

    size: int
    heads: int
    hidden_sizes: Sequence[int]
    activation: ModuleSpec
    dropout: float


def sinusoids(places: Tensor, size: int) -> Tensor:
    """Places [n] as [n, size]: sines and cosines in turn, with wavelengths from 2π to 10,000·2π."""
    index = torch.arange(size)
    return torch.sin(places[:, None] / 10_000 ** (index // 2 * 2 / size) + index % 2 * math.pi / 2)


def grid_sinusoids(height: int, width: int, size: int) -> Tensor:
    """A map's cells, row by row: [height × width, size]. Each side counts as 2π long."""
    cells = torch.cartesian_prod(*(2 * math.pi * torch.arange(1, side + 1) / side for side in (height, width)))
    return torch.cat([sinusoids(cells[:, 0], size // 2), sinusoids(cells[:, 1], size - size // 2)], 1)


class _Attention(nn.Module):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(shape.size, shape.heads, shape.dropout, batch_first=True)
        self.dropout, self.norm = nn.Dropout(shape.dropout), nn.LayerNorm(shape.size)

    def forward(self, tokens: Tensor, queries: Tensor, keys: Tensor, values: Tensor, ignored: Tensor | None) -> Tensor:
        return self.norm(tokens + self.dropout(self.attention(queries, keys, values, ignored, need_weights=False)[0]))


class _Layer(nn.Module):
    def __init__(self, shape: LayerShape, has_context: bool) -> None:
        super().__init__()
        self.own, self.across = _Attention(shape), _Attention(shape) if has_context else None
        hidden = MLP(shape.size, shape.hidden_sizes, shape.activation)
        self.feed_forward = nn.Sequential(
            hidden, nn.Dropout(shape.dropout), nn.Linear(hidden.size, shape.size), nn.Dropout(shape.dropout)
        )
        self.norm = nn.LayerNorm(shape.size)

    def forward(self, tokens: Tensor, positions: Tensor, ignored: Tensor | None, context: Sequence[Tensor]) -> Tensor:
        placed = tokens + positions
        tokens = self.own(tokens, placed, placed, tokens, ignored)
        if self.across is not None:
            tokens = self.across(tokens, tokens + positions, *context, None)
        return self.norm(tokens + self.feed_forward(tokens))


class Transformer(nn.Module):
    """Post-norm layers with no causal mask. A decoder `has_context`: other tokens, which its own also attend to."""

    def __init__(self, layers: int, shape: LayerShape, has_context: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(shape, has_context) for _ in range(layers))
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.xavier_uniform_(weight)

    def forward(
        self, tokens: Tensor, positions: Tensor, ignored: Tensor | None = None, context: Sequence[Tensor] = ()
    ) -> Tensor:
        """Tokens [batch, n, size] at positions [n, size], to the same shape.

        Args:
            ignored: [batch, n], true for tokens that none may attend to.
            context: Its keys, which include their positions, and its values.
        """
        for layer in self.layers:
            tokens = layer(tokens, positions, ignored, context)
        return tokens
