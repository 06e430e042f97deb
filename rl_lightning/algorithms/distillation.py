"""A student learns a privileged teacher's actions on its own visits (Ross et al., 2011, arXiv:1011.0686)."""

import copy
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_lightning import checks
from rl_lightning.algorithms.arguments import idle_if
from rl_lightning.algorithms.base import Algorithm
from rl_lightning.algorithms.groups import check_keys, read_keys
from rl_lightning.algorithms.on_policy import OnPolicyAlgorithm
from rl_lightning.algorithms.requirements import require_one_agent
from rl_lightning.data.layout import Rollouts
from rl_lightning.data.rounds import Round
from rl_lightning.envs import trees
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.objectives.losses import masked_mean
from rl_lightning.policies.student import LABEL, StudentPolicy, Teacher
from rl_lightning.runtime.checkpoint import TEACHER, policy_part, read_checkpoint


class Distillation(OnPolicyAlgorithm):
    """The student acts, and is fitted to what a frozen teacher would have done. It has PPO's networks.

    Rewards train only its critic, so that PPO can go on from its checkpoint.

    Args:
        teacher: A checkpoint of any algorithm for one agent. The student's checkpoints keep a copy of its policy.
        teacher_observations: The env's keys that stand for those that the teacher acts on, in their order.
            By default the same keys, or a simulator's `teacher`.
        trust_teacher: Import and run the code that the teacher's checkpoint names.
        lr: Adam's learning rate.
        rollout_steps: Steps per env between updates.
        update_steps: Steps per env in an update, which a recurrent student is trained through at once.
        epochs: Passes over each rollout.
        huber: Fit continuous actions by the Huber loss, and not the squared error.
        initial_std: The deviation of the student's continuous actions, which stays. Bounded actions span -1 to 1.
        gae_lambda: The λ of the critic's targets.
        share_encoder: Whether the critic shares the student's encoder, and so lets rewards shape it.
    """

    policy: StudentPolicy
    live_arguments = Algorithm.live_arguments | {"gae_lambda", "value_coef", "epochs"}

    def __init__(
        self,
        *,
        teacher: str | os.PathLike[str] | None = None,
        teacher_observations: Sequence[str] | None = None,
        trust_teacher: bool = False,
        lr: float = 1e-3,
        rollout_steps: int = 24,
        update_steps: int = 15,
        epochs: int = 1,
        huber: bool = False,
        initial_std: float | None = 0.1,
        gae_lambda: float = 0.95,
        share_encoder: bool | None = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            lr=lr,
            rollout_steps=rollout_steps,
            initial_std=initial_std,
            gae_lambda=gae_lambda,
            share_encoder=share_encoder,
            **kwargs,
        )
        self._teacher_path, self._trusts_teacher = teacher and os.fspath(teacher), trust_teacher
        self._teacher_keys = read_keys("teacher_observations", teacher_observations)
        self._teacher_checkpoint: dict[str, Any] | None = None
        self.update_steps, self.epochs = checks.count("update_steps", update_steps), checks.count("epochs", epochs)
        self.huber = huber

    def build(self, spaces: Spaces) -> None:
        require_one_agent(self, spaces)
        super().build(spaces)
        self.policy = StudentPolicy(spaces, self.policy.network)
        self._is_bounded = torch.nn.Buffer(torch.from_numpy(spaces.action.is_bounded), persistent=False)
        if (log_std := self._log_std()) is not None:
            self._own_noise = log_std.requires_grad_(False).clone()

    def _log_std(self) -> Tensor | None:
        return getattr(self.policy.network.actor.head.continuous, "log_std", None)

    def initialize(self, demonstrations: Iterable[Tensors]) -> None:
        """Weights from PPO bring the deviation that it learned."""
        if (log_std := self._log_std()) is not None:
            log_std.data.copy_(self._own_noise)

    def experience(self) -> Rollouts:
        rollouts = super().experience()
        return replace(rollouts, recorded=(*rollouts.recorded, LABEL))

    def idle_arguments(self) -> dict[str, str]:
        is_discrete = not self.policy.spaces.action.num_continuous
        unlearned = dict.fromkeys(("entropy_coef", "std_mode"), "for a student, whose noise is not learned")
        return super().idle_arguments() | unlearned | idle_if(is_discrete, "with no continuous action", "huber")

    def clipped_apart(self) -> list[torch.nn.Parameter]:
        return self.policy.network.critic_weights()

    def updates_per_batch(self, rows: int) -> int:
        return self.epochs * math.ceil(self.rollout_steps / self.update_steps)

    def learn(self, round: Round) -> None:
        for rollout in round:
            # Memory is recorded as it was before a row's action, so each label is in the next row.
            decisions = self.with_advantages(rollout | {LABEL: rollout[LABEL].roll(-1, 1)})
            parts = [column.split(self.update_steps, 1) for column in decisions.values()]
            for columns in list(zip(*parts, strict=True)) * self.epochs:
                self.updates["total"](dict(zip(decisions, columns, strict=True)))

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """On columns [env, time]: the mean's error for continuous actions, and cross-entropy for discrete ones."""
        output, choices = self.unroll(batch), len(self.policy.spaces.action.sizes)
        label, errors = batch[LABEL], torch.zeros_like(output.value)
        if discrete := output.distribution.discrete:
            errors = errors - discrete.log_prob(label[..., :choices])
        if gaussian := output.distribution.continuous:
            measure: Any = F.huber_loss if self.huber else F.mse_loss
            wanted = self._nearest_equivalent(label[..., choices:], gaussian.mean.detach())
            errors = errors + measure(gaussian.mean, wanted, reduction="none").mean(-1)
        return self.combined_loss(masked_mean(errors, batch["valid"]), output, batch)

    def _nearest_equivalent(self, label: Tensor, mean: Tensor) -> Tensor:
        """Beyond a bound all values do the same, and a teacher's wild ones there would swamp the rest."""
        bounded = torch.where(label > 1, mean.clamp(min=1), torch.where(label < -1, mean.clamp(max=-1), label))
        return torch.where(self._is_bounded, bounded, label)

    # The teacher, which only a fit needs.

    def prepare_to_train(self) -> None:
        super().prepare_to_train()
        if self._teacher_checkpoint is None:
            if not self._teacher_path:
                raise ConfigError("Distillation needs a teacher. Name its checkpoint with --model.teacher.")
            self._teacher_checkpoint = policy_part(read_checkpoint(os.path.expanduser(self._teacher_path)))
        teacher = self.policy_in(self._teacher_checkpoint, self._trusts_teacher, "set trust_teacher to true")
        spaces = self.policy.spaces
        setup, data = teacher.env_setup, self.trainer.datamodule.arguments  # type: ignore[attr-defined]
        for name in ("action_repeat", "atari"):
            if (value := getattr(setup, name)) != data[name]:
                raise ConfigError(f"The teacher learned with {name} {value}. Give the student's data the same.")
        if setup.statistics:
            raise ConfigError(
                "The teacher learned behind a NormalizeObservation wrapper, and a student's env would scale otherwise. "
                "Train it with normalize_observations in place of that wrapper."
            )
        names = [each.encoder and each.encoder.saved["name"] for each in (teacher.texts, self.policy.texts)]
        if teacher.texts.columns and names[0] != names[1]:
            raise ConfigError(f"The teacher learned with text_encoder {names[0]}. Give the student the same.")
        keys = check_keys("teacher_observations", self._teacher_keys, spaces)
        if not keys and spaces.is_simulator and "teacher" in trees.dotted_keys(spaces.observation.space):
            keys = ("teacher",)
        self.policy.teacher = Teacher(teacher.to(self.policy.like), spaces, keys)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._teacher_checkpoint:
            checkpoint[TEACHER] = self._teacher_checkpoint

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A resumed run keeps its teacher, whatever has become of the file. A new run prefers the file."""
        path = self._teacher_path
        is_same = path in (None, checkpoint["hyper_parameters"].get("teacher"))
        if is_same and (self._trainer or not (path and os.path.exists(os.path.expanduser(path)))):
            self._teacher_checkpoint = copy.deepcopy(checkpoint.get(TEACHER))
