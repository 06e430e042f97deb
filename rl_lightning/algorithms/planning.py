"""What TD-MPC and TD-MPC2 share: a latent model that is unrolled along replayed windows, and the planner."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_lightning import checks
from rl_lightning.algorithms.arguments import idle_if
from rl_lightning.algorithms.off_policy import ReplayAlgorithm, at, weighted_mean
from rl_lightning.algorithms.requirements import require_bounded
from rl_lightning.data.buffers import ReplayBuffer
from rl_lightning.data.layout import Experience, Replay, Window
from rl_lightning.errors import ConfigError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.latent_models import LatentModel
from rl_lightning.networks.weighing import FLOAT_BYTES, activation_bytes
from rl_lightning.objectives.losses import masked_mean
from rl_lightning.policies.planner import Planner, PlanningPolicy
from rl_lightning.room import Need


class PlanningAlgorithm(ReplayAlgorithm):
    """Plans with a learned model, for continuous actions. The default buffer is a `ReplayBuffer` of a million steps.

    Args:
        batch_size: Windows in an update.
        replay_ratio: Updates per step, for any number of envs.
        round_steps: Steps to collect before making their updates, rounded up to one step of every env.
        horizon: Steps that the model is unrolled for, in training and in a plan.
        n_action_steps: Actions of a plan that are taken before the next is made.
        eval_delay: Validate and test as if each prediction took this many steps, as it may in the background.
        iterations: How often the planner refits. With 0, the learned policy acts alone.
        num_samples: Gaussian candidates in each iteration. With 0, it picks among the learned policy's alone.
        num_policy_samples: Candidates that the learned policy proposes.
        num_elites: The best candidates, to which the Gaussian is refitted.
        temperature: Elites are weighted by softmax(temperature × score), as in the papers: higher is greedier.
        momentum: How much of its mean the Gaussian keeps in a refit.
        max_std: The deviation that the Gaussian starts with, where actions span -1 to 1. At 2, most candidates lie on
            the bounds. A model that has seen only demonstrations can judge none of those.
        latent_size: Size of the model's state.
        hidden_sizes: Widths of the model's MLPs.
        encoder_size: Width of the layer that encodes vectors.
        conv_size: Width of the convolutions that encode images.
        image_shift: In training, images move at random by up to this many pixels.
        num_critics: Q networks in the ensemble.
        predict_termination: Learn where episodes end, and cut plans there. An env that never terminates needs none.
        tau: How far the target moves towards the online networks at each update.
        rho: The loss at step t of a window is weighted by rho ** t.
        consistency_coef: Weight of the loss on predicted latents.
        reward_coef: Weight of the loss on rewards.
        value_coef: Weight of the loss on values.
    """

    is_continuous = True
    policy: PlanningPolicy
    # The planner keeps its own gamma.
    live_arguments = ReplayAlgorithm.live_arguments - {"gamma"} | {"tau", "rho"}
    live_arguments |= {"consistency_coef", "reward_coef", "value_coef"}

    def __init__(
        self,
        *,
        horizon: int,
        num_samples: int,
        num_policy_samples: int,
        num_elites: int,
        momentum: float,
        latent_size: int,
        image_shift: int,
        tau: float,
        reward_coef: float,
        batch_size: int = 256,
        replay_ratio: float = 1.0,
        round_steps: int = 1,
        n_action_steps: int = 1,
        eval_delay: int = 0,
        iterations: int = 6,
        temperature: float = 0.5,
        max_std: float = 2.0,
        hidden_sizes: Sequence[int] = (512, 512),
        encoder_size: int = 256,
        conv_size: int = 32,
        num_critics: int = 5,
        predict_termination: bool = True,
        rho: float = 0.5,
        consistency_coef: float = 20.0,
        value_coef: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, replay_ratio=replay_ratio, round_steps=round_steps, **kwargs)
        self.eval_delay = checks.count("eval_delay", eval_delay, 0)
        counts = num_samples, num_policy_samples, num_elites
        self.planner = Planner(horizon, self.gamma, iterations, *counts, temperature, momentum, max_std)
        self.n_action_steps, width = n_action_steps, partial(checks.count, maximum=checks.MAX_LAYER_WIDTH)
        if not checks.widths("hidden_sizes", hidden_sizes):
            raise ConfigError("hidden_sizes needs at least one width, such as [512, 512].")
        # What both models are made from, after the spaces.
        self.model_arguments: tuple[Any, ...] = (
            width("latent_size", latent_size),
            checks.widths("hidden_sizes", hidden_sizes),
            (width("encoder_size", encoder_size), width("conv_size", conv_size), width("image_shift", image_shift, 0)),
            checks.count("num_critics", num_critics, 2, 256),
            predict_termination,
        )
        self.tau, self.rho = checks.positive_fraction("tau", tau), checks.fraction("rho", rho)
        self.consistency_coef = checks.number("consistency_coef", consistency_coef, 0)
        self.reward_coef = checks.number("reward_coef", reward_coef, 0)
        self.value_coef = checks.number("value_coef", value_coef, 0)

    def idle_arguments(self) -> dict[str, str]:
        entries = self.policy.spaces.observation.entries
        planning = "num_samples", "num_policy_samples", "num_elites", "temperature", "momentum", "uncertainty_penalty"
        return (
            idle_if(not self.planner.iterations, "with 0 iterations", *planning, "max_std")
            | idle_if(not self.planner.num_samples, "with 0 num_samples", "momentum", "max_std")
            | idle_if(not any(entry.is_image for entry in entries), "with no image", "conv_size")
            | idle_if(not any(entry.kind == "pixels" for entry in entries), "with no pixels", "image_shift")
            | idle_if(all(entry.is_image for entry in entries), "with only images", "encoder_size")
        )

    def batch_bytes(self, experience: Experience, num_envs: int) -> int:
        # Only a window's first observation is encoded with gradients.
        unrolled = experience.batch_size * (self.planner.horizon - 1) * activation_bytes(self)  # type: ignore[union-attr]
        return super().batch_bytes(experience, num_envs) + unrolled

    def memory_needs(self, experience: Experience, num_envs: int) -> list[Need]:
        planner, (latent, widths, *_) = self.planner, self.model_arguments
        plans = num_envs * (planner.num_samples + planner.num_policy_samples) * bool(planner.iterations)
        # A plan's latents are held twice, while either its rewards or its last values are found.
        floats = 2 * (planner.horizon * latent + max(planner.horizon, 2) * max(widths))
        need = Need(
            "Planning", plans * floats * FLOAT_BYTES, "Lower num_samples, num_policy_samples, horizon or num_envs."
        )
        return [*super().memory_needs(experience, num_envs), need]

    def experience(self) -> Replay:
        return self.replay(Window(self.planner.horizon + 1), default_buffer=partial(ReplayBuffer, capacity=1_000_000))

    def initialize(self, demonstrations: Iterable[Tensors]) -> None:
        """Where actions have no bounds, plans keep within the range of all the demonstrations so far."""
        actions, scaler = self.policy.spaces.action, self.policy.action_scaler
        ends = torch.tensor([[-1.0], [1.0]])
        if shown := [batch["action"][:, 0].cpu() for batch in (demonstrations if actions.unbounded else ())]:
            seen = torch.where(torch.from_numpy(actions.is_bounded), ends, torch.stack(torch.cat(shown).aminmax(dim=0)))
            before = seen if self.is_blank else scaler.restore(ends.to(scaler.centre)).cpu()
            # The policy and the planner end at ±1, so a wider range needs a new scale, which the model then learns.
            if self.is_blank or not torch.allclose(seen.clamp(*before), seen, atol=1e-6):
                scaler.fit(torch.cat([seen, before]))
        elif self.is_blank:
            require_bounded(self, self.policy.spaces, "give demonstrations, whose range then serves")

    def unroll(self, model: LatentModel, batch: Tensors) -> tuple[Tensor, Tensor]:
        """The latents [batch, horizon + 1, latent] that the first observation and the actions lead to, and those."""
        actions = self.policy.action_scaler(batch["action"][:, :-1])
        latents = [model.encoder(at(batch, 0))]
        for action in actions.unbind(1):
            latents.append(model.next(latents[-1], action))
        return torch.stack(latents, 1), actions

    def sum_over_time(self, losses: Tensor, batch: Tensors) -> Tensor:
        """Losses [batch, time] to one number. Step t counts rho ** t, and padding not at all."""
        weights = self.rho ** torch.arange(losses.shape[1], device=losses.device)
        return weighted_mean((torch.where(batch["valid"][:, : losses.shape[1]], losses, 0) * weights).sum(1), batch)

    def termination_loss(self, model: LatentModel, latents: Tensor, batch: Tensors) -> Tensor:
        if model.termination is None:
            return latents.new_zeros(())
        logits = model.termination_logit(latents[:, 1:])
        losses = F.binary_cross_entropy_with_logits(logits, batch["terminated"][:, :-1].to(logits), reduction="none")
        return masked_mean(losses, batch["valid"][:, :-1])

    def lots(self, model: LatentModel) -> Tensor:
        """Picks two Q networks at random."""
        return torch.rand(model.num_critics, device=self.policy.like.device)
