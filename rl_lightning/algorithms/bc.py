"""Behaviour cloning (Pomerleau, 1988): supervised learning of recorded actions."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from rl_lightning import checks
from rl_lightning.algorithms.arguments import idle_if, idle_image_sizes
from rl_lightning.algorithms.groups import ObservationGroups
from rl_lightning.algorithms.requirements import require_one_agent
from rl_lightning.algorithms.schedules import Shape
from rl_lightning.data.layout import Imitation
from rl_lightning.data.rounds import Round
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.action_range import cover_actions
from rl_lightning.networks.custom import ModuleSpec
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.cloned import ClonedPolicy, cloning_spaces
from rl_lightning.tracing import traceable


@traceable
class BC(ObservationGroups):
    """Makes the demonstrations' actions likely, in any action space. PPO and A2C can start from its checkpoint.

    Args:
        lr: Learning rate.
        lr_schedule: How the learning rate falls to zero over `total_steps`.
        batch_size: Steps in an update.
        hidden_sizes: Widths of the MLP after the encoder.
        encoder: `auto`, `mlp`, `conv`, `impala`, or your own: an import path, `{class_path, init_args}` or a module.
        channels: Widths of the convolutions that encode images.
        image_features: Size of an encoded image.
        activation: Activation of the MLP: a name such as relu, tanh or leaky_relu, or a module's class.
        bound_mean: Keep continuous actions' mean within their bounds, or the recorded range where they have none.
    """

    policy: ClonedPolicy
    bound_arguments = ("activation", "bound_mean")
    live_arguments = ObservationGroups.live_arguments - {"gamma"}

    def __init__(
        self,
        *,
        lr: float = 1e-3,
        lr_schedule: Shape = "cosine",
        batch_size: int = 256,
        hidden_sizes: Sequence[int] = (256, 256),
        encoder: ModuleSpec = "auto",
        channels: Sequence[int] | None = None,
        image_features: int | None = None,
        activation: ModuleSpec = "relu",
        bound_mean: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr=lr, lr_schedule=lr_schedule, **kwargs)
        self.batch_size = checks.count("batch_size", batch_size, maximum=checks.MAX_ROWS)
        self._network_arguments: dict[str, Any] = {
            "hidden_sizes": hidden_sizes,
            "encoder": encoder,
            "channels": channels,
            "image_features": image_features,
            "activation": activation,
            "bound_mean": bound_mean,
        }

    def adapt_spaces(self, spaces: Spaces) -> Spaces:
        return cloning_spaces(self, super().adapt_spaces(spaces))

    def build(self, spaces: Spaces) -> None:
        require_one_agent(self, spaces)
        has_images = any(entry.is_image for entry in spaces.observation.entries)
        self.policy = ClonedPolicy(spaces, has_values=False, share_encoder=has_images, **self._network_arguments)

    def initialize(self, demonstrations: Iterable[Tensors]) -> None:
        cover_actions(self, [batch["action"][:, 0] for batch in demonstrations])

    def experience(self) -> Imitation:
        return Imitation(self.batch_size)

    def idle_arguments(self) -> dict[str, str]:
        return (
            idle_image_sizes(self)
            | {"gamma": "for BC, which learns from no rewards"}
            | idle_if(not self.policy.spaces.action.num_continuous, "with no continuous action", "bound_mean")
        )

    def learn(self, round: Round) -> None:
        super().learn(round)
        self.policy.floor_deviation()

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        return self.held_out_loss(batch).mean(), {}

    def held_out_loss(self, batch: Tensors) -> Tensor:
        """−log π(a|s) [batch], for observations [batch, ...] and actions [batch, 1, size]."""
        return -self.policy.log_likelihood(batch, batch["action"][:, 0])
