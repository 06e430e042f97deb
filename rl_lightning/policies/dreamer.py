"""The policy that tracks the world with a learned model, and acts on the model's state."""

import torch.nn.functional as F
from torch import Tensor

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.dreamer import DreamerActorCritic, WorldModel
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.rssm import State
from rl_lightning.policies.base import Appraisal, Policy

# The parts of the memory that hold the model's state. The latents are kept as indices from 1, to take less room.
STATE_COLUMNS = ("model_memory", "model_latents")


class DreamerPolicy(Policy):
    def __init__(self, spaces: Spaces, world: WorldModel, actor_critic: DreamerActorCritic) -> None:
        super().__init__(spaces)
        self.world, self.actor_critic = world, actor_critic

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = (self.world.rssm.memory_size,), self.world.rssm.shape[:1]
        return dict(zip(STATE_COLUMNS, shapes, strict=True)) | {"previous_action": (self.spaces.action.size,)}

    def unpack(self, columns: Tensors) -> State:
        memory, indices = (columns[name] for name in STATE_COLUMNS)
        return State(memory, F.one_hot(indices.long(), self.world.rssm.shape[1] + 1)[..., 1:].to(memory))

    def pack(self, state: State) -> Tensors:
        return dict(zip(STATE_COLUMNS, (state.memory, state.latents.argmax(-1).to(state.memory) + 1), strict=True))

    def _track(self, observation: Tensors, memory: Tensors, deterministic: bool) -> State:
        world = self.world
        action, embedding = world.embed_action(memory["previous_action"]), world.autoencoder(observation)
        step = action[:, None], embedding[:, None], observation["first"][:, None]
        states, _ = world.rssm.observe(self.unpack(memory), *step, deterministic)
        return State(*(each[:, 0] for each in states))

    def appraise(self, observation: Tensors, memory: Tensors) -> Appraisal:
        features = self._track(observation, memory, deterministic=True).features
        return Appraisal(*self.actor_critic(features, observation.get("action_mask")))

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        state = self._track(observation, memory, deterministic)
        distribution = self.actor_critic.compute_actor(state.features, observation.get("action_mask"))
        action = distribution.mode() if deterministic else distribution.sample()
        return action, self.pack(state) | {"previous_action": action}

    def wander(self, observation: Tensors, memory: Tensors) -> tuple[Tensor, Tensors]:
        action, memory = super().wander(observation, memory)
        return action, memory | {"previous_action": action}
