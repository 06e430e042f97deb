"""Weighted QMIX (Rashid et al., 2020, arXiv:2006.10800)."""

from typing import Any, Literal

import torch
from torch import Tensor

from rl_lightning import checks
from rl_lightning.algorithms.arguments import idle_if
from rl_lightning.algorithms.qmix import QMIX
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.factored import WQMIXNetwork
from rl_lightning.networks.targets import follow, target_copy
from rl_lightning.objectives.losses import masked_mean


class WQMIX(QMIX):
    """QMIX that cares less about joint actions that look poor, so that the best one survives the monotonic fit.

    Targets come from a second, unrestricted estimate Q*, at the monotonic one's greedy actions.

    Args:
        weighting: Full weight goes to steps whose value is underestimated (`optimistic`), or whose action is greedy
            or does better than Q* says the greedy one does (`central`).
        alpha: The weight of all other steps.
        star_size: The unrestricted mixer's width.
    """

    live_arguments = QMIX.live_arguments | {"weighting", "alpha"}

    def __init__(
        self,
        *,
        weighting: Literal["optimistic", "central"] = "optimistic",
        alpha: float = 0.1,
        star_size: int = 256,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.weighting = checks.one_of("weighting", weighting, ("optimistic", "central"))
        self.alpha = checks.fraction("alpha", alpha)
        self.star_size = checks.count("star_size", star_size, maximum=checks.MAX_LAYER_WIDTH)
        checks.one_of("WQMIX's mixer", self.mixer, ["monotonic"])
        checks.one_of("WQMIX's double", self.double_q, [True])

    def build_networks(self, spaces: Spaces, num_agents: int) -> None:
        sizes = {"hidden_sizes": self.hidden_sizes, "mixer_size": self.mixer_size, "star_size": self.star_size}
        arguments: dict[str, Any] = self.encoder_arguments | sizes
        network = WQMIXNetwork(num_agents, spaces.agent, spaces.global_state_size, **arguments)
        self.online, self.star, self.target = network.monotonic, network.star, target_copy(network.star)

    def idle_arguments(self) -> dict[str, str]:
        return super().idle_arguments() | idle_if(self.alpha == 1, "with an alpha of 1", "weighting")

    def update_target(self) -> None:
        follow(self.target, self.star)

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """w·(Q_tot(s, u) − y)² + (Q*(s, u) − y)², averaged over the steps of episodes [batch, time, agents]."""
        action = batch["action"][..., 0].long()
        online, star = self.online(batch, action=action), self.star(batch, action=action)
        greedy = online.greedy_action
        target, greedy_value = self.targets(batch, greedy)
        error = online.total_q - target
        if self.weighting == "optimistic":
            matters = error < 0
        else:
            matters = (target > greedy_value) | ((action == greedy) | ~batch["alive"]).all(-1)
        weight = torch.where(matters, 1.0, self.alpha)
        monotonic_loss = self.mean_over_steps(weight * error.square(), batch)
        star_loss = self.mean_over_steps((star.total_q - target).square(), batch)
        return monotonic_loss + star_loss, self.metrics(online.total_q, error, batch) | {
            "loss/monotonic": monotonic_loss,
            "loss/star": star_loss,
            "train/weight": masked_mean(weight, batch["valid"]),
        }
