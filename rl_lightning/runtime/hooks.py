"""Who implements Lightning's hooks, so that a round pays only for those that someone hears."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer


def listeners(trainer: Trainer, hook: str) -> list[Callback | LightningModule]:
    """The callbacks and the module, as far as they implement a hook."""
    everyone = [*trainer.callbacks, trainer.lightning_module]  # type: ignore[attr-defined]
    return [each for each in everyone if is_overridden(hook, each, Callback if isinstance(each, Callback) else None)]


def watches_rounds(trainer: Any) -> bool:
    """Whether anything could tell that one batch of the Trainer's held several rounds.

    A callback that only looks at the time says so with `needs_every_round = False`.
    """
    hooks = "on_train_batch_start", "on_train_batch_end"
    is_heard = any(getattr(each, "needs_every_round", True) for hook in hooks for each in listeners(trainer, hook))
    counts = isinstance(trainer.limit_train_batches, int) or trainer.limit_train_batches != 1
    return is_heard or counts or trainer.world_size > 1 or trainer.precision != "32-true"


def step_hooks(trainer: Trainer) -> Callable[[Optimizer], None]:
    """Calls the hooks before an optimiser's step, but only those that someone implements: it runs very often."""

    def bound(hook: str) -> list[Callable[..., None]]:
        context = (trainer, trainer.lightning_module)
        return [
            partial(getattr(listener, hook), *(context if isinstance(listener, Callback) else ()))
            for listener in listeners(trainer, hook)
        ]

    after_backward, before_step = bound("on_after_backward"), bound("on_before_optimizer_step")

    def call(optimizer: Optimizer) -> None:
        for hook in after_backward:
            hook()
        for hook in before_step:
            hook(optimizer)

    return call
