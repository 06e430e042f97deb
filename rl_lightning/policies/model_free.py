"""The policies of the model-free algorithms."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.actor_critic import ActorCritic
from rl_lightning.networks.critics import QNetwork
from rl_lightning.networks.distributions import ActionDistribution, Categoricals, SquashedGaussian, masked
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.factored import AgentNetwork
from rl_lightning.networks.sde import SDE_MEMORY, hold_noise, sde_shapes
from rl_lightning.policies.base import Appraisal, Policy
from rl_lightning.policies.moments import ValueScale
from rl_lightning.tracing import traceable

NoiseType = Literal["gaussian", "ou"]
# The Ornstein-Uhlenbeck process's pull towards 0, and its time step.
OU_THETA, OU_DT = 0.15, 0.01


@traceable
class ActorCriticPolicy(Policy):
    """Samples from the actor. Values and log-probabilities wait for the rollout's end, where one pass does all."""

    exploration_memory: tuple[str, ...] = SDE_MEMORY

    def __init__(self, spaces: Spaces, network: ActorCritic, central_scale: ValueScale | None = None) -> None:
        super().__init__(spaces)
        # A central critic's scale is saved with the algorithm, so it is no submodule here.
        self.network, self._central_scales = network, [central_scale] if central_scale else []

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        agents, size = self.spaces.agent_axes, self.network.state_size
        return ({"state": (*agents, size)} if size else {}) | sde_shapes(self.network, agents)

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        # A critic with a GRU of its own has to keep up too.
        keeps_up = self.network.has_two_memories and self.network.critic.encoder.can_read(observation)
        compute = self.network if keeps_up else self.network.compute_actor
        distribution, *_, state = compute(observation, memory.get("state"))
        memory = memory if state is None else memory | {"state": state}
        if deterministic:
            return distribution.mode(), memory
        memory = hold_noise(distribution.continuous, memory)
        return distribution.sample(), memory

    def appraise(self, observation: Tensors, memory: Tensors) -> Appraisal:
        if not self._central_scales and self.network.critic.encoder.can_read(observation):
            return Appraisal(*self.network(observation, memory.get("state"))[:2])
        distribution = self.network.compute_actor(observation, memory.get("state")).distribution
        if "global_state" not in observation:
            return Appraisal(distribution)
        state, (agents,), (scale,) = observation["global_state"], self.spaces.agent_axes, self._central_scales
        slots = torch.eye(agents).to(state).expand(len(state), -1, -1)
        seen = {"observation.critic": torch.cat([state.unsqueeze(1).expand(-1, agents, -1), slots], -1)}
        value = self.network.compute_critic(observation | seen).value
        return Appraisal(distribution, scale.restore(value.to(scale.mean.device)))


@traceable
class EpsilonGreedyPolicy(Policy):
    """Takes the best legal action, or a random legal one with probability `epsilon()`."""

    def __init__(self, spaces: Spaces, network: QNetwork, epsilon: nn.Module) -> None:
        super().__init__(spaces)
        self.network, self.epsilon = network, epsilon

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        epsilon = None if deterministic else self.epsilon()
        return epsilon_greedy(self.network(observation), observation.get("action_mask"), epsilon), memory

    def appraise(self, observation: Tensors, memory: Tensors) -> Appraisal:
        values = self.network(observation)
        if (mask := observation.get("action_mask")) is not None:
            values = values.masked_fill(~mask, -math.inf)
        return Appraisal(value=values.amax(-1), action_values=values)


@traceable
class RecurrentAgentsPolicy(Policy):
    """Each agent is ε-greedy by itself, from its own observations and its own last action."""

    def __init__(self, spaces: Spaces, network: AgentNetwork, epsilon: nn.Module) -> None:
        super().__init__(spaces)
        self.network, self.epsilon = network, epsilon

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        agents = self.spaces.agent_axes
        return {"state": (*agents, self.network.state_size), "previous_action": (*agents, self.network.num_actions)}

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        utilities, state = self.network(observation | memory, memory["state"])
        action = epsilon_greedy(utilities, observation.get("action_mask"), None if deterministic else self.epsilon())
        taken = torch.zeros_like(utilities).scatter(-1, action.long(), 1) * observation["alive"].unsqueeze(-1)
        return action, {"state": state, "previous_action": taken}


def epsilon_greedy(values: Tensor, mask: Tensor | None, epsilon: Tensor | None) -> Tensor:
    """The best legal action [..., 1] for values [..., actions], or with probability `epsilon` a random legal one."""
    if epsilon is not None:
        # One draw for the coin and the choice, since a draw costs as much as a layer.
        noise = torch.rand_like(torch.cat([values[..., :1], values], -1))
        values = torch.where(noise[..., :1] < epsilon, noise[..., 1:], values)
    return masked(values, mask).argmax(-1, keepdim=True).to(values.dtype)


@traceable
class SquashedGaussianPolicy(Policy):
    """Passes a Gaussian through tanh. `actor` maps observations to that Gaussian."""

    exploration_memory = SDE_MEMORY

    def __init__(self, spaces: Spaces, actor: nn.Module) -> None:
        super().__init__(spaces)
        self.actor = actor

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return sde_shapes(self.actor)

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        gaussian = self.actor(observation)
        memory = memory if deterministic else hold_noise(gaussian, memory)
        return (gaussian.mode() if deterministic else gaussian.sample()).tanh(), memory

    def appraise(self, observation: Tensors, memory: Tensors) -> Appraisal:
        return Appraisal(SquashedGaussian(self.actor(observation)))


@traceable
class CategoricalPolicy(Policy):
    """Draws one legal choice, or takes the likeliest. `actor` maps observations to logits."""

    def __init__(self, spaces: Spaces, actor: nn.Module) -> None:
        super().__init__(spaces)
        self.actor = actor

    def choices(self, observation: Tensors) -> Categoricals:
        return Categoricals(self.actor(observation), self.spaces.action.sizes, observation.get("action_mask"))

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        choices = self.choices(observation)
        return choices.mode() if deterministic else choices.sample(), memory

    def appraise(self, observation: Tensors, memory: Tensors) -> Appraisal:
        return Appraisal(ActionDistribution(self.choices(observation), None))


@traceable
class NoisyActionPolicy(Policy):
    """Explores by adding noise to `actor`'s action, and clipping the sum to [−1, 1].

    `gaussian` noise is σ·N(0, 1). Each env's `ou` noise starts an episode at 0, and x ← x − θ·x·dt + σ·√dt·N(0, 1).
    """

    exploration_memory = ("noise",)

    def __init__(self, spaces: Spaces, actor: nn.Module, noise_type: NoiseType, noise_std: float) -> None:
        super().__init__(spaces)
        self.actor, self.noise_type, self.noise_std = actor, noise_type, noise_std

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"noise": (self.spaces.action.size,)} if self.noise_type == "ou" else {}

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        action = self.actor(observation)
        if deterministic:
            return action, memory
        noise = self.noise_std * torch.randn_like(action)
        if self.noise_type == "ou":
            noise = (1 - OU_THETA * OU_DT) * memory["noise"] + math.sqrt(OU_DT) * noise
            memory = {"noise": noise}
        return (action + noise).clamp(-1, 1), memory
