"""The policy that samples its actions by denoising."""

from functools import partial

from torch import Tensor

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.denoiser import Denoiser
from rl_lightning.networks.encoders import Tensors
from rl_lightning.objectives.denoising import NoiseSchedule, Sampler
from rl_lightning.objectives.flow import Flow
from rl_lightning.policies.chunks import ChunkPolicy
from rl_lightning.policies.noise import NoiseSource


class DenoisingPolicy(ChunkPolicy):
    """Samples `horizon` actions that start at the oldest observed frame, and keeps those from the newest on."""

    def __init__(
        self,
        spaces: Spaces,
        n_action_steps: int,
        network: Denoiser,
        schedule: NoiseSchedule | Flow,
        horizon: int,
        sampler: Sampler,
        sampling_steps: int,
    ) -> None:
        super().__init__(spaces, n_action_steps)
        self.network, self.schedule, self.noise = network, schedule, NoiseSource()
        self.horizon, self.sampler, self.sampling_steps = horizon, sampler, sampling_steps

    @property
    def lookahead(self) -> int:
        return self.horizon - (self.spaces.frame_stack - 1)

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().memory_shapes() | {"predictions": ()}

    def predict(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        network = self.network
        noise = self.noise.stream(observation, memory["predictions"], deterministic)
        unet = partial(network.unet, features=network.encode(observation))
        draw, clip = partial(noise, self.horizon, self.spaces.action.size), network.action_scaler.clip
        if isinstance(self.schedule, Flow):
            scaled = self.schedule.sample(unet, draw, clip, self.sampling_steps)
        else:
            scaled = self.schedule.sample(unet, draw, clip, self.sampler, self.sampling_steps)
        actions = network.restore_actions(scaled[:, -self.lookahead :], observation)
        return actions, {"predictions": memory["predictions"] + 1}
