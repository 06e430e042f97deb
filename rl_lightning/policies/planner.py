"""Model predictive path integral control (Williams et al., 2015) in a learned latent space."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rl_lightning import checks
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.latent_models import LatentModel
from rl_lightning.networks.scaler import Scaler
from rl_lightning.policies.chunks import ChunkPolicy, advance, pick
from rl_lightning.policies.noise import Noise, NoiseSource

MIN_STD = 0.05


class Plans(NamedTuple):
    """The `elites` [env, elites, horizon, size], their `weights`, and their `mean` and `std` [env, horizon, size]."""

    elites: Tensor
    weights: Tensor
    mean: Tensor
    std: Tensor


@dataclass
class Planner:
    """Refits a Gaussian over action sequences to the best of its own samples, for a batch of envs at once."""

    horizon: int
    gamma: float
    iterations: int
    num_samples: int
    num_policy_samples: int
    num_elites: int
    temperature: float
    momentum: float
    max_std: float = 2.0

    def __post_init__(self) -> None:
        self.horizon = checks.count("horizon", self.horizon, maximum=1000)
        self.iterations = checks.count("iterations", self.iterations, 0, 1000)
        self.num_samples = checks.count("num_samples", self.num_samples, 0, checks.MAX_ROWS)
        self.num_policy_samples = checks.count("num_policy_samples", self.num_policy_samples, 0, checks.MAX_ROWS)
        if not self.num_samples + self.num_policy_samples:
            raise ConfigError("num_samples and num_policy_samples are both 0, which leaves no plan. Raise either.")
        self.num_elites = checks.count("num_elites", self.num_elites, 1, self.num_samples + self.num_policy_samples)
        checks.number("temperature", self.temperature, 0)
        checks.fraction("momentum", self.momentum)
        checks.number("max_std", self.max_std, MIN_STD)

    def __call__(self, model: LatentModel, latent: Tensor, mean: Tensor, noise: Noise) -> Plans:
        """Plan from latents [env, latent], starting at `mean` [env, horizon, size]."""
        std, shape = torch.full_like(mean, self.max_std), mean.shape[1:]
        proposals = self.follow_policy(model, latent, noise(self.num_policy_samples, *shape))
        for _ in range(self.iterations):
            drawn = (mean.unsqueeze(1) + std.unsqueeze(1) * noise(self.num_samples, *shape)).clamp(-1, 1)
            candidates = torch.cat([proposals, drawn], 1)
            scores, best = self.score(model, latent, candidates, noise).nan_to_num(0).topk(self.num_elites)
            elites, weights = pick(candidates, best), (self.temperature * scores).softmax(1)
            centre = (weights[..., None, None] * elites).sum(1)
            variance = (weights[..., None, None] * (elites - centre.unsqueeze(1)).square()).sum(1)
            mean, std = centre.lerp(mean, self.momentum), variance.sqrt().clamp(MIN_STD, self.max_std)
        return Plans(elites, weights, mean, std)

    @staticmethod
    def follow_policy(model: LatentModel, latent: Tensor, noise: Tensor) -> Tensor:
        """The learned policy's action sequences, shaped as `noise` is: [env, samples, steps, size]."""
        latent, actions = latent.unsqueeze(1).expand(-1, noise.shape[1], -1), []  # type: ignore[var-annotated]
        for step in noise.unbind(2):
            latent = model.next(latent, actions[-1]) if actions else latent
            actions.append(model.propose(latent, step))
        return torch.stack(actions, 2)

    def score(self, model: LatentModel, latent: Tensor, candidates: Tensor, noise: Noise) -> Tensor:
        """Σ γᵗ·r̂_t + γᴴ·Q(z_H, π(z_H)) for [env, samples, horizon, size], cut where the episode is likely over."""
        latents = [latent.unsqueeze(1).expand(-1, candidates.shape[1], -1)]
        for action in candidates.unbind(2):
            latents.append(model.next(latents[-1], action))
        # Only the dynamics need go step by step.
        rewards = model.planning_reward(torch.stack(latents[:-1], 2), candidates)
        action = model.propose(latents[-1], noise(candidates.shape[1], candidates.shape[-1]))
        total = model.planning_value(latents[-1], action, noise(model.num_critics).T)
        ends = None if model.termination is None else model.termination_logit(torch.stack(latents[1:], 2)) > 0
        for step in reversed(range(candidates.shape[2])):
            total = rewards[:, :, step] + self.gamma * (
                total if ends is None else total.masked_fill(ends[:, :, step], 0)
            )
        return total


class PlanningPolicy(ChunkPolicy):
    """Takes the first actions of an elite plan: the best, or in training one that is drawn by its weight.

    Args:
        explores: In training, also add noise as wide as the planner's final Gaussian.

    Attributes:
        action_scaler: Gives actions with no bounds a range of [-1, 1]. It leaves the others as they are.
    """

    def __init__(
        self, spaces: Spaces, n_action_steps: int, model: LatentModel, planner: Planner, explores: bool
    ) -> None:
        super().__init__(spaces, n_action_steps)
        if self.n_action_steps > planner.horizon:
            raise ConfigError(f"n_action_steps cannot exceed the horizon of {planner.horizon}. Raise the horizon.")
        self.model, self.planner, self.explores = model, planner, explores
        self.noise, self.action_scaler = NoiseSource(), Scaler(spaces.action.size)

    @property
    def lookahead(self) -> int:
        return self.planner.horizon if self.planner.iterations else self.n_action_steps

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().memory_shapes() | {"predictions": (), "plan": (self.planner.horizon, self.spaces.action.size)}

    def random_action(self, observation: Tensors) -> Tensor:
        return self.action_scaler.restore(super().random_action(observation))

    def predict(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        steps, size = self.n_action_steps, self.spaces.action.size
        latent = self.model.encoder(observation)
        noise = self.noise.stream(observation, memory["predictions"], deterministic)
        memory = memory | {"predictions": memory["predictions"] + 1}
        if not self.planner.iterations:
            actions = self.planner.follow_policy(self.model, latent, noise(1, steps, size) * (not deterministic))
            return self.action_scaler.restore(actions[:, 0]), memory
        # What was kept of the last plan starts `steps` after it, and a delay makes this one earlier or later.
        plans = self.planner(self.model, latent, advance(memory["plan"], observation["elapsed"] - steps), noise)
        if deterministic:
            actions = plans.elites[:, 0]
        else:
            drawn = torch.multinomial(plans.weights, 1)
            actions = pick(plans.elites, drawn)[:, 0]
            actions = actions + plans.std * noise(self.lookahead, size) if self.explores else actions
        # The next plan starts from what is left of this one.
        rest = torch.cat([plans.mean[:, steps:], torch.zeros_like(plans.mean[:, :steps])], 1)
        return self.action_scaler.restore(actions), memory | {"plan": rest}
