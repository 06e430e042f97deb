"""DreamerV3's optimiser."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class LaProp(torch.optim.Optimizer):
    """Normalises gradients by their root mean square, and only then adds momentum (Ziyin et al., 2020).

    Args:
        clip: Each tensor's gradient is first scaled down to this share of its weights' norm (Brock et al., 2021).
        warmup: Updates over which the learning rate rises from zero.
        weight_decay: Decoupled from the gradient, as AdamW's is.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-20,
        clip: float = 0.3,
        warmup: int = 0,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "clip": clip, "warmup": warmup, "weight_decay": weight_decay}
        super().__init__(parameters, settings)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, (slow, slower) = group["params"], group["betas"]
            states = [self.state[weight] for weight in weights]
            for weight, state in zip(weights, states, strict=True):
                if not state:
                    state.update(momentum=torch.zeros_like(weight), square=torch.zeros_like(weight))
            count = states[0]["step"] = int(states[0].get("step", 0)) + 1
            momenta, squares = ([state[name] for state in states] for name in ("momentum", "square"))
            gradients = [weight.grad for weight in weights]
            limits = group["clip"] * torch.stack(torch._foreach_norm(weights)).clamp(min=1e-3)
            shares = (limits / torch.stack(torch._foreach_norm(gradients))).clamp(max=1)
            gradients = torch._foreach_mul(gradients, shares.unbind())  # type: ignore[assignment]
            torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - slower)
            roots = torch._foreach_sqrt(torch._foreach_div(squares, 1 - slower**count))
            torch._foreach_add_(roots, group["eps"])
            torch._foreach_lerp_(momenta, torch._foreach_div(gradients, roots), 1 - slow)
            rate = group["lr"] * min(1, count / max(1, group["warmup"]))
            if decay := group.get("weight_decay"):
                torch._foreach_mul_(weights, 1 - rate * decay)
            torch._foreach_add_(weights, momenta, alpha=-rate / (1 - slow**count))
