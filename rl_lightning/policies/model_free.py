"""The policies of A2C, PPO, DQN and SAC."""

import torch
from torch import Tensor, nn

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.actor_critic import ActorCritic
from rl_lightning.networks.critics import QNetwork
from rl_lightning.networks.distributions import masked
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy


class ActorCriticPolicy(Policy):
    """Samples from the actor. Values and log-probabilities wait for the rollout's end, where one pass does all."""

    def __init__(self, spaces: Spaces, network: ActorCritic) -> None:
        super().__init__(spaces)
        self.network = network

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"state": (self.network.state_size,)} if self.network.state_size else {}

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        if memory:
            # The critic's GRU has to keep up too.
            distribution, _, state = self.network(observation, memory["state"])
            memory = {"state": state}
        else:
            distribution = self.network.compute_actor(observation).distribution
        return distribution.mode() if deterministic else distribution.sample(), memory


class EpsilonGreedyPolicy(Policy):
    """Takes the best legal action, or a random legal one with probability `epsilon()`."""

    def __init__(self, spaces: Spaces, network: QNetwork, epsilon: nn.Module) -> None:
        super().__init__(spaces)
        self.network, self.epsilon = network, epsilon

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        values = self.network(observation)
        if not deterministic:
            explore = torch.rand_like(values[..., :1]) < self.epsilon()
            values = torch.where(explore, torch.rand_like(values), values)
        return masked(values, observation.get("action_mask")).argmax(-1, keepdim=True).to(
            values.dtype
        ), memory


class SquashedGaussianPolicy(Policy):
    """Passes a Gaussian through tanh. `actor` maps observations to that Gaussian."""

    def __init__(self, spaces: Spaces, actor: nn.Module) -> None:
        super().__init__(spaces)
        self.actor = actor

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        gaussian = self.actor(observation)
        return (gaussian.mode() if deterministic else gaussian.sample()).tanh(), memory
