"""The Trainer options and callbacks that cannot work here, each refused by name."""

import warnings
from typing import Any

from lightning.pytorch import callbacks, strategies

from rl_lightning.errors import ConfigError
from rl_lightning.runtime.hooks import listeners

_CALLBACKS = {
    callbacks.BatchSizeFinder: "batch sizes change what an RL algorithm learns. Set the model's batch_size",
    callbacks.GradientAccumulationScheduler: "algorithms step their own optimisers. Raise the model's batch_size",
    callbacks.LearningRateFinder: "it needs a fixed dataset. Compare runs with different lr instead",
    callbacks.BaseFinetuning: "it works by epochs, and a run is one epoch. Freeze parameters in the encoder",
    callbacks.StochasticWeightAveraging: "it works by epochs, and a run is one epoch. Remove it",
    callbacks.WeightAveraging: "it copies the model before the policy's statistics exist. Remove it",
}
_PRECISIONS = ("32-true", "64-true", "bf16-mixed")


def refuse_unsupported_options(trainer: Any, total_steps: int) -> None:
    refusals = {
        "gradient_clip_val": (
            trainer.gradient_clip_val,
            "algorithms clip for themselves. Set the model's max_grad_norm",
        ),
        "gradient_clip_algorithm": (
            trainer.gradient_clip_algorithm,
            "algorithms clip by norm. Set max_grad_norm",
        ),
        "accumulate_grad_batches": (
            trainer.accumulate_grad_batches != 1,
            "raise the model's batch_size instead",
        ),
        "overfit_batches": (trainer.overfit_batches, "experience is never the same twice. Remove it"),
        "check_val_every_n_epoch": (
            trainer.check_val_every_n_epoch not in (1, None),
            "a run is one epoch. Set the data's val_every, in steps",
        ),
        "reload_dataloaders_every_n_epochs": (
            trainer.reload_dataloaders_every_n_epochs,
            "a run is one epoch. Remove it",
        ),
        "min_epochs": (trainer.min_epochs, "a run is one epoch. Use min_steps"),
        "min_steps": ((trainer.min_steps or 0) > total_steps, "it is above total_steps. Raise total_steps"),
        "precision": (
            trainer.precision not in _PRECISIONS,
            f"{trainer.precision} loses small updates or needs loss scaling. Use one of {', '.join(_PRECISIONS)}",
        ),
        "strategy": (
            not isinstance(trainer.strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
            or isinstance(trainer.strategy, strategies.DeepSpeedStrategy),
            "every rank must hold the whole policy to act. Use ddp",
        ),
    }
    for name, (is_set, reason) in refusals.items():
        if is_set:
            raise ConfigError(f"The Trainer option {name} cannot work: {reason}.")


def refuse_unsupported_callbacks(trainer: Any, round_steps: int) -> None:
    for callback in trainer.callbacks:
        name = type(callback).__name__
        for kind, reason in _CALLBACKS.items():
            if isinstance(callback, kind):
                raise ConfigError(f"The callback {name} cannot work: {reason}.")
        if isinstance(callback, callbacks.ModelCheckpoint):
            # It saves after a round's updates, which is what a resume needs.
            warnings.filterwarnings("ignore", "Using ModelCheckpoint with manual optimization")
            if callback._train_time_interval is not None:
                raise ConfigError(
                    f"{name}(train_time_interval=...) never saves under manual optimisation. Use "
                    "checkpoint_minutes, of the command line or of make_trainer."
                )
            if callback.save_on_exception:
                raise ConfigError(
                    f"{name}(save_on_exception=True) would save half a round, or NaN. Use make_trainer, which "
                    "finishes the round and saves when a run is stopped."
                )
            if (every := callback._every_n_train_steps) % round_steps and round_steps % every:
                raise ConfigError(
                    f"{name}(every_n_train_steps={every}) would miss most of its steps, because they advance "
                    f"{round_steps} at a time. Use a multiple, such as {-(-every // round_steps) * round_steps}."
                )
    for hook in ("on_before_backward", "on_before_zero_grad"):
        for listener in listeners(trainer, hook):
            raise ConfigError(
                f"{type(listener).__name__}.{hook} would never run, because a loss and its gradients are one "
                "graph. Use on_after_backward or on_before_optimizer_step."
            )
