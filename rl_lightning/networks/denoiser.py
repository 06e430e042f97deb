"""Diffusion Policy's whole network."""

from collections.abc import Callable

import torch
from torch import Tensor

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.chunk_network import ChunkNetwork, MakeCamera, Presentation
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.unet import ConditionalUNet


class Denoiser(ChunkNetwork):
    """A U-Net, and the features that it is conditioned on.

    Args:
        make_camera: Its modules give `size` features for each frame.
        make_unet: From the size of all the features to the U-Net.
    """

    def __init__(
        self, spaces: Spaces, shown: Presentation, make_camera: MakeCamera, make_unet: Callable[[int], ConditionalUNet]
    ) -> None:
        super().__init__(spaces, shown, make_camera)
        self.unet = make_unet(len(self.owners) + spaces.frame_stack * sum(camera.size for camera in self.cameras))  # type: ignore[misc]

    def encode(self, observation: Tensors) -> Tensor:
        """[batch, features]."""
        return torch.cat([self.vectors(observation), *(view.flatten(1) for view in self.views(observation))], -1)
