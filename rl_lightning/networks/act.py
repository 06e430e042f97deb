"""The networks of ACT (Zhao et al., 2023, arXiv:2304.13705): a conditional VAE of action sequences."""

from collections.abc import Collection
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.chunk_network import ChunkNetwork, MakeCamera, Presentation
from rl_lightning.networks.distributions import full_precision
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.transformer import LayerShape, Transformer, grid_sinusoids, sinusoids

# LeRobot's name for what a robot does not sense of itself.
_ENVIRONMENT = "observation.environment_state"


class _EntryTokens(nn.Module):
    """Vectors [batch, values] to a token [batch, 1, size] for each entry that is not `skipped`.

    Args:
        owners: The entry that each value comes from.
    """

    def __init__(self, owners: list[str], size: int, skipped: Collection[str] = ()) -> None:
        super().__init__()
        names = [name for name in dict.fromkeys(owners) if name not in skipped]
        places = [[place for place, owner in enumerate(owners) if owner == name] for name in names]
        self.order = nn.Buffer(torch.tensor([*chain(*places)], dtype=torch.int64), persistent=False)
        self.sizes = [*map(len, places)]
        self.layers = nn.ModuleList(nn.Linear(count, size) for count in self.sizes)

    def forward(self, vectors: Tensor) -> list[Tensor]:
        parts = vectors[:, None, self.order].split(self.sizes, -1) if self.sizes else ()
        return [layer(part) for layer, part in zip(self.layers, parts, strict=True)]


class ChunkTransformer(ChunkNetwork):
    """Encodes a token for the latent, each vector entry and each cell of each camera's map, and decodes actions.

    Args:
        make_camera: Its modules give a map of `map_shape` for each frame. Those of one depth share a `backbone`.
        layers: Those of the encoder, and of the decoder.
    """

    def __init__(
        self,
        spaces: Spaces,
        shown: Presentation,
        make_camera: MakeCamera,
        shape: LayerShape,
        layers: tuple[int, int],
        horizon: int,
        latent_size: int,
    ) -> None:
        super().__init__(spaces, shown, make_camera)
        backbones: dict[int, nn.Module] = {}
        for camera, reader in zip(self.cameras, self._images, strict=True):
            camera.backbone = backbones.setdefault(reader.shape[0], camera.get_submodule("backbone"))
        maps: list[tuple[int, int, int]] = [camera.map_shape for camera in self.cameras]  # type: ignore[misc]
        self.latent_token = nn.Linear(latent_size, shape.size)
        self.entry_tokens = _EntryTokens(self.owners, shape.size)
        self.cell_tokens = nn.ModuleList(nn.Linear(spaces.frame_stack * depth, shape.size) for depth, *_ in maps)
        self.positions = nn.Parameter(torch.randn(1 + len(self.entry_tokens.sizes), shape.size))
        cells = [torch.zeros(0, shape.size), *(grid_sinusoids(rows, columns, shape.size) for _, rows, columns in maps)]
        self.cell_positions = nn.Buffer(torch.cat(cells), persistent=False)
        self.encoder, self.decoder = Transformer(layers[0], shape), Transformer(layers[1], shape, has_context=True)
        self.times = nn.Parameter(torch.randn(horizon, shape.size))
        self.head = nn.Sequential(nn.LayerNorm(shape.size), nn.Linear(shape.size, spaces.action.size))

    def forward(self, observation: Tensors, latent: Tensor | None = None) -> Tensor:
        """Scaled actions [batch, horizon, size], for a latent [batch, latent] that is zero by default."""
        vectors = self.vectors(observation)
        latent = vectors.new_zeros(vectors.shape[0], self.latent_token.in_features) if latent is None else latent
        tokens = [self.latent_token(latent).unsqueeze(1), *self.entry_tokens(vectors)]
        for project, view in zip(self.cell_tokens, self.views(observation), strict=True):
            tokens.append(project(view.flatten(1, 2).flatten(2).mT))
        positions = torch.cat([self.positions, self.cell_positions])
        seen = self.encoder(torch.cat(tokens, 1), positions)
        blank = seen.new_zeros(seen.shape[0], *self.times.shape)
        return full_precision(self.head(self.decoder(blank, self.times, context=(seen + positions, seen))))


class Posterior(nn.Module):
    """Infers the latent from the robot's own state and the demonstrated actions. Only training needs it."""

    def __init__(self, network: ChunkTransformer, layers: int, shape: LayerShape) -> None:
        super().__init__()
        self.summary = nn.Parameter(torch.randn(1, 1, shape.size))
        self.entry_tokens = _EntryTokens(network.owners, shape.size, [_ENVIRONMENT])
        self.action_tokens = nn.Linear(network.spaces.action.size, shape.size)
        count = 1 + len(self.entry_tokens.sizes) + len(network.times)
        self.positions = nn.Buffer(sinusoids(torch.arange(count), shape.size), persistent=False)
        self.encoder = Transformer(layers, shape)
        self.head = nn.Linear(shape.size, 2 * network.latent_token.in_features)

    def forward(self, vectors: Tensor, actions: Tensor, valid: Tensor) -> tuple[Tensor, ...]:
        """μ and log σ² [batch, latent], for scaled vectors and actions. Those that are not `valid` are ignored."""
        summary = self.summary.expand(len(actions), -1, -1)
        tokens = torch.cat([summary, *self.entry_tokens(vectors), self.action_tokens(actions)], 1)
        ignored = F.pad(~valid, (tokens.shape[1] - valid.shape[1], 0))
        return full_precision(self.head(self.encoder(tokens, self.positions, ignored)[:, 0])).chunk(2, -1)
