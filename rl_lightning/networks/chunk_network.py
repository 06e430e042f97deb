"""What a network that imitates action chunks makes of observations and actions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.envs import trees
from rl_lightning.envs.observations import Entry
from rl_lightning.envs.relative import measure_from
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.networks.encoders import EntryInput, Tensors
from rl_lightning.networks.scaler import Scaler, Scaling, summarize

_CORNERS = 256

# From an image's [depth, height, width] to a module that takes [batch, frames, depth, height, width] in [0, 1].
MakeCamera = Callable[[Sequence[int]], nn.Module]


@dataclass(frozen=True)
class Presentation:
    """How vectors and actions are shown to the network. `ChunkImitation` documents the fields."""

    scaling: Scaling
    action_origin: str | None
    relative_observations: Sequence[str]
    frame_differences: bool

    def __post_init__(self) -> None:
        checks.one_of("scaling", self.scaling, get_args(Scaling))
        if self.relative_observations and not self.action_origin:
            raise ConfigError("relative_observations are measured from action_origin. Set it too.")


class ChunkNetwork(nn.Module):
    """Reads and scales observation columns [batch, (frames,) ...] and actions. A subclass adds what predicts.

    Attributes:
        owners: The name of the entry that each value of `vectors` comes from.
    """

    def __init__(self, spaces: Spaces, shown: Presentation, make_camera: MakeCamera) -> None:
        super().__init__()
        self.spaces, self.frame_differences = spaces, shown.frame_differences and spaces.frame_stack > 1
        readers = [EntryInput(entry, 1, flat=not entry.is_picture) for entry in spaces.observation.entries]
        self.readers = nn.ModuleList(readers)
        self._vectors = {reader.entry.name: reader for reader in readers if not reader.is_image}
        # Scaled by the spread of a few tasks, new wording would be far out of range.
        self._texts = [self._vectors.pop(each.entry.name) for each in readers if each.entry.kind == "text"]
        self._images = [reader for reader in readers if reader.is_image]
        self.origin = shown.action_origin and self._find(shown.action_origin, "action_origin", exact=True)
        self.relative = [self._find(key, "relative_observations", exact=False) for key in shown.relative_observations]
        # An action's units in the env, in which it can be compared with an observation.
        self.centre = nn.Buffer(torch.tensor(spaces.action.centre.tolist()), persistent=False)
        self.radius = nn.Buffer(torch.tensor(spaces.action.radius.tolist()), persistent=False)
        self.cameras = nn.ModuleList(make_camera(reader.shape) for reader in self._images)
        corners = self._corners()
        self.owners = [name for name, part in self._parts(corners) for _ in range(part[0].numel())]
        self.observation_scaler = Scaler(len(self.owners), shown.scaling)
        self.action_scaler = Scaler(len(self.centre), shown.scaling)
        self.fit_scalers([corners])
        self.owners += [reader.entry.name for reader in self._texts for _ in range(reader.shape[0])]

    def _find(self, key: str, argument: str, exact: bool) -> str:
        names = {name.removeprefix("observation."): name for name in self._vectors}
        if key not in names:
            hint = did_you_mean(key, names) or f" Its vectors are: {', '.join(names) or 'none'}."
            raise ConfigError(f"{argument} names {key!r}, which the observation lacks.{hint}")
        size, wanted = self._vectors[names[key]].shape[0], self.spaces.action.size
        if size % wanted or (exact and size != wanted):
            need = "one value" if exact else "points of one value"
            raise ConfigError(f"{argument} needs {need} for each of {wanted} action values, but {key} has {size}.")
        return names[key]

    def _corners(self) -> Tensors:
        """Samples with every value at one of its bounds. They stand in for statistics until there are any."""
        rng, leaves = np.random.RandomState(0), dict(trees.leaves(self.spaces.observation.space))
        frames = (self.spaces.frame_stack,) if self.spaces.frame_stack > 1 else ()

        def draw(entry: Entry) -> Tensor:
            shape = (_CORNERS, *frames, *entry.shape)
            if entry.sizes:
                return torch.from_numpy(rng.randint(np.reshape(entry.sizes, entry.shape), size=shape))
            return torch.from_numpy(np.where(rng.rand(*shape) < 0.5, *trees.bounds(leaves[entry.path])))

        actions = torch.from_numpy(rng.choice([-1.0, 1.0], (_CORNERS, 1, len(self.centre))))
        return {name: draw(reader.entry) for name, reader in self._vectors.items()} | {"action": actions}

    def fit_scalers(self, batches: Iterable[Tensors], keep_scale: bool = False) -> None:
        """Only summaries are kept, since the windows hold each action `horizon` times."""
        shown = ((self._describe(batch), self._offsets(batch["action"], batch)) for batch in batches)
        summaries = zip(*([*map(summarize, pair)] for pair in shown), strict=True)
        for scaler, parts in zip((self.observation_scaler, self.action_scaler), summaries, strict=False):
            (scaler.widen if keep_scale else scaler.fit_summaries)(parts)

    def _read(self, reader: EntryInput, observation: Tensors) -> Tensor:
        """[batch, frames, ...], even for one frame."""
        values = reader(observation[reader.entry.name])
        return values if self.spaces.frame_stack > 1 else values.unsqueeze(1)

    def _origin(self, observation: Tensors) -> Tensor:
        """What actions are measured from: [batch, 1, size], or zero."""
        return self._read(self._vectors[self.origin], observation)[:, -1:] if self.origin else self.centre.new_zeros(())

    def _parts(self, observation: Tensors) -> list[tuple[str, Tensor]]:
        """Each entry but the images, and then what is derived from them: [batch, ...], by the entry's name."""
        values = {name: self._read(reader, observation) for name, reader in self._vectors.items()}
        parts = list(values.items())
        parts += [(name, measure_from(self._origin(observation), values[name])) for name in self.relative]
        if self.frame_differences:
            parts += [(name, frames.diff(dim=1)) for name, frames in values.items()]
        return parts

    def _describe(self, observation: Tensors) -> Tensor:
        """Those side by side, unscaled: [batch, size]."""
        if not self._vectors:
            return self.centre.new_zeros(next(iter(observation.values())).shape[0], 0)
        return torch.cat([part.flatten(1) for _, part in self._parts(observation)], -1)

    def _offsets(self, actions: Tensor, observation: Tensors) -> Tensor:
        return self.centre + self.radius * actions - self._origin(observation)

    def vectors(self, observation: Tensors) -> Tensor:
        """Everything but the images, scaled, and then each newest text as it is: [batch, size]."""
        texts = [self._read(reader, observation)[:, -1] for reader in self._texts]
        return torch.cat([self.observation_scaler(self._describe(observation)), *texts], -1)

    def views(self, observation: Tensors) -> list[Tensor]:
        """What each camera makes of its images: [batch, frames, ...]."""
        pairs = zip(self.cameras, self._images, strict=True)
        return [camera(self._read(reader, observation)) for camera, reader in pairs]

    def scale_actions(self, actions: Tensor, observation: Tensors) -> Tensor:
        """Action vectors [batch, time, size] as the network learns them."""
        return self.action_scaler(self._offsets(actions, observation))

    def restore_actions(self, scaled: Tensor, observation: Tensors) -> Tensor:
        actions = self.action_scaler.restore(scaled) + self._origin(observation)
        return (actions - self.centre) / torch.where(self.radius > 0, self.radius, 1)
