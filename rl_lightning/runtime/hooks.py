"""Who implements Lightning's hooks, so that a round pays only for those that someone hears."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer

from rl_lightning.data.episode_log import TrainingEpisode

C = TypeVar("C", bound=Callback)


def find_callback(trainer: Any, kind: type[C]) -> C | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, kind)), None)


def listeners(trainer: Trainer, hook: str) -> list[Callback | LightningModule]:
    """The callbacks and the module, as far as they implement a hook."""
    everyone = [*trainer.callbacks, trainer.lightning_module]  # type: ignore[attr-defined]
    return [each for each in everyone if is_overridden(hook, each, Callback if isinstance(each, Callback) else None)]


def episode_hooks(trainer: Any) -> list[Callable[[TrainingEpisode], None]]:
    """`on_episode_end` is ours, so it is looked for by name."""
    model, name = trainer.lightning_module, "on_episode_end"
    hooks = [partial(getattr(each, name), trainer, model) for each in trainer.callbacks if hasattr(each, name)]
    return [*hooks, *([getattr(model, name)] if hasattr(model, name) else [])]


def watches_rounds(trainer: Any) -> bool:
    """Whether anything could tell that one batch of the Trainer's held several rounds.

    A callback can answer for itself with `needs_every_round`. One that only looks at the time does not.
    """
    hooks = "on_train_batch_start", "on_train_batch_end"
    heard = [each for hook in hooks for each in listeners(trainer, hook)]
    is_heard = any(getattr(each, "needs_every_round", each in heard) for each in (*trainer.callbacks, *heard))
    is_heard |= bool(episode_hooks(trainer))
    counts = isinstance(trainer.limit_train_batches, int) or trainer.limit_train_batches != 1
    return is_heard or counts or trainer.world_size > 1 or trainer.precision != "32-true"


def step_hooks(trainer: Trainer) -> list[Callable[[Optimizer], None]]:
    """The hooks before an optimiser's step, but only those that someone implements: it runs very often."""

    def bind(listener: Any, hook: str) -> Callable[[Optimizer], None]:
        context = (trainer, trainer.lightning_module) if isinstance(listener, Callback) else ()
        method = partial(getattr(listener, hook), *context)
        return method if hook == "on_before_optimizer_step" else lambda _: method()

    hooks = "on_after_backward", "on_before_optimizer_step"
    return [bind(listener, hook) for hook in hooks for listener in listeners(trainer, hook)]
