"""TD-MPC (Hansen et al., 2022, arXiv:2203.04955), in the offline-to-online form of Feng et al. (2023)."""

from typing import Any

import torch
from torch import Tensor

from rl_lightning import checks
from rl_lightning.algorithms.off_policy import later
from rl_lightning.algorithms.planning import PlanningAlgorithm
from rl_lightning.algorithms.requirements import require_continuous
from rl_lightning.data.rounds import Round
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.latent_models import ScalarModel, two_of
from rl_lightning.networks.targets import follow, target_copy
from rl_lightning.objectives.losses import expectile
from rl_lightning.policies.planner import MIN_STD, PlanningPolicy

_MAX_ADVANTAGE_WEIGHT = 100


class TDMPC(PlanningAlgorithm):
    """Learns values only for actions in its data, and plans away from those that its critics disagree on.

    So it can start from demonstrations (`offline_steps`), and go on in the env. The defaults are LeRobot's.

    Args:
        expectile: V is this expectile of Q over the data's actions.
        advantage_scale: The policy imitates each action in proportion to exp(advantage_scale × advantage).
        actor_coef: Weight of that loss.
        detach_actor: Keep that loss from the encoder and the dynamics. Latents then hold only what rewards and values
            need, which from a few demonstrations may be too little to imitate them.
        uncertainty_penalty: Plans lose this many deviations of the Q ensemble at every step.
    """

    live_arguments = PlanningAlgorithm.live_arguments | {"expectile", "advantage_scale", "actor_coef"}

    target: ScalarModel

    def __init__(
        self,
        *,
        gamma: float = 0.9,
        horizon: int = 5,
        num_samples: int = 512,
        num_policy_samples: int = 51,
        num_elites: int = 50,
        momentum: float = 0.1,
        latent_size: int = 50,
        image_shift: int = 4,
        tau: float = 0.005,
        reward_coef: float = 0.5,
        max_grad_norm: float | None = 10.0,
        expectile: float = 0.9,
        advantage_scale: float = 3.0,
        actor_coef: float = 0.5,
        detach_actor: bool = True,
        uncertainty_penalty: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            gamma=gamma,
            horizon=horizon,
            num_samples=num_samples,
            num_policy_samples=num_policy_samples,
            num_elites=num_elites,
            momentum=momentum,
            latent_size=latent_size,
            image_shift=image_shift,
            tau=tau,
            reward_coef=reward_coef,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        self.expectile = checks.fraction("expectile", expectile)
        self.advantage_scale = checks.number("advantage_scale", advantage_scale, 0)
        self.actor_coef = checks.number("actor_coef", actor_coef, 0)
        self.detach_actor = detach_actor
        self.uncertainty_penalty = checks.number("uncertainty_penalty", uncertainty_penalty, 0)

    def build(self, spaces: Spaces) -> None:
        require_continuous(self, spaces)
        self.online = ScalarModel(spaces, *self.model_arguments, self.uncertainty_penalty, MIN_STD)  # type: ignore[call-arg]
        self.target = target_copy(self.online)
        self.policy = PlanningPolicy(spaces, self.n_action_steps, self.online, self.planner, explores=False)

    def learn(self, round: Round) -> None:
        for batch in round:
            round.write_back(batch, priority=self.updates["total"](batch)["td_error"])
            follow(self.target, self.online, self.tau)

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """Each term is [batch, horizon] before it is summed over time. Q's target is r + γ·V(x′)."""
        model, reward = self.online, batch["reward"][:, :-1]
        unrolled, actions = self.unroll(model, batch)
        latents = unrolled[:, :-1]
        with torch.no_grad():
            following = later(batch)
            next_latents = self.target.encoder(following)
            next_values = model.state_value(model.encoder(following)).masked_fill(batch["terminated"][:, :-1], 0)
            target_values = two_of(self.target.action_values(latents, actions), self.lots(model)).amin(0)
        values = model.action_values(latents, actions)
        errors = values - (reward + self.gamma * next_values)
        advantages = target_values - model.state_value(latents)
        imitation = (self.advantage_scale * advantages.detach()).exp().clamp(max=_MAX_ADVANTAGE_WEIGHT)
        proposals = model.actor(latents.detach() if self.detach_actor else latents)
        terms = {
            "consistency": (unrolled[:, 1:] - next_latents).square().mean(-1),
            "reward": (model.reward(latents, actions) - reward).square(),
            "critic": errors.square().sum(0),
            "value": expectile(advantages, self.expectile),
            "actor": imitation * (proposals - actions).square().sum(-1) / self.planner.horizon,
        }
        losses = {name: self.sum_over_time(term, batch) for name, term in terms.items()}
        losses["termination"] = self.termination_loss(model, unrolled, batch)
        loss = (
            self.consistency_coef * losses["consistency"]
            + self.reward_coef * losses["reward"]
            + self.value_coef * (losses["critic"] + losses["value"])
            + self.actor_coef * losses["actor"]
            + losses["termination"]
        )
        metrics = {"td_error": errors[..., 0].abs().mean(0), "train/q": values[..., 0].mean()}
        return loss, metrics | {f"loss/{name}": value for name, value in losses.items()}
