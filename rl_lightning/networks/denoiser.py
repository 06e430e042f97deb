"""Diffusion Policy's whole network: what it makes of observations and actions, and the U-Net."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.envs import trees
from rl_lightning.envs.observations import Entry
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.networks.encoders import EntryInput, Tensors
from rl_lightning.networks.resnet import KeypointEncoder
from rl_lightning.networks.scaler import Scaler, Scaling
from rl_lightning.networks.unet import ConditionalUNet

_CORNERS = 256


class Denoiser(nn.Module):
    """`DiffusionPolicy` documents the arguments. Observation columns are [batch, (frames,) ...].

    Args:
        make_camera: From an image's [depth, height, width] to its encoder.
        make_unet: From the size of the features to the U-Net.
    """

    def __init__(
        self,
        spaces: Spaces,
        make_camera: Callable[[Sequence[int]], KeypointEncoder],
        make_unet: Callable[[int], ConditionalUNet],
        scaling: Scaling,
        action_origin: str | None,
        relative_observations: Sequence[str],
        frame_differences: bool,
    ) -> None:
        super().__init__()
        self.spaces, self.frame_differences = spaces, frame_differences and spaces.frame_stack > 1
        readers = [EntryInput(entry, 1, flat=not entry.is_picture) for entry in spaces.observation.entries]
        self.readers = nn.ModuleList(readers)
        self._vectors = {reader.entry.name: reader for reader in readers if not reader.is_image}
        self._images = [reader for reader in readers if reader.is_image]
        self.origin = action_origin and self._find(action_origin, "action_origin", exact=True)
        self.relative = [self._find(key, "relative_observations", exact=False) for key in relative_observations]
        # An action's units in the env, in which it can be compared with an observation.
        self.centre = nn.Buffer(torch.tensor(spaces.action.centre.tolist()), persistent=False)
        self.radius = nn.Buffer(torch.tensor(spaces.action.radius.tolist()), persistent=False)
        self.cameras = nn.ModuleList(make_camera(reader.shape) for reader in self._images)
        corners = self._corners()
        vector_size = self._describe(corners).shape[-1]
        self.observation_scaler, self.action_scaler = Scaler(vector_size, scaling), Scaler(len(self.centre), scaling)
        self.fit_scalers([corners])
        self.unet = make_unet(vector_size + spaces.frame_stack * sum(camera.size for camera in self.cameras))  # type: ignore[misc]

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
        pairs = [(self._describe(batch), self._offsets(batch["action"], batch)) for batch in batches]
        if pairs:
            for scaler, values in zip((self.observation_scaler, self.action_scaler), zip(*pairs), strict=True):  # noqa: B905
                (scaler.widen if keep_scale else scaler.fit)(torch.cat(values))

    def _read(self, reader: EntryInput, observation: Tensors) -> Tensor:
        """[batch, frames, ...], even for one frame."""
        values = reader(observation[reader.entry.name])
        return values if self.spaces.frame_stack > 1 else values.unsqueeze(1)

    def _origin(self, observation: Tensors) -> Tensor:
        """What actions are measured from: [batch, 1, size], or zero."""
        return self._read(self._vectors[self.origin], observation)[:, -1:] if self.origin else self.centre.new_zeros(())

    def _describe(self, observation: Tensors) -> Tensor:
        """Everything but the images, unscaled: [batch, size]."""
        values = {name: self._read(reader, observation) for name, reader in self._vectors.items()}
        if not values:
            return self.centre.new_zeros(next(iter(observation.values())).shape[0], 0)
        parts = list(values.values())
        for name in self.relative:
            points = values[name].unflatten(-1, (-1, len(self.centre)))
            parts.append(points - self._origin(observation).unsqueeze(-2))
        if self.frame_differences:
            parts += [frames.diff(dim=1) for frames in values.values()]
        return torch.cat([part.flatten(1) for part in parts], -1)

    def _offsets(self, actions: Tensor, observation: Tensors) -> Tensor:
        return self.centre + self.radius * actions - self._origin(observation)

    def encode(self, observation: Tensors) -> Tensor:
        """The features that the U-Net is conditioned on: [batch, features]."""
        seen = [
            camera(self._read(reader, observation)) for camera, reader in zip(self.cameras, self._images, strict=True)
        ]
        return torch.cat(
            [self.observation_scaler(self._describe(observation)), *(each.flatten(1) for each in seen)], -1
        )

    def scale_actions(self, actions: Tensor, observation: Tensors) -> Tensor:
        """Action vectors [batch, time, size] as the U-Net learns them."""
        return self.action_scaler(self._offsets(actions, observation))

    def restore_actions(self, scaled: Tensor, observation: Tensors) -> Tensor:
        actions = self.action_scaler.restore(scaled) + self._origin(observation)
        return (actions - self.centre) / torch.where(self.radius > 0, self.radius, 1)
