"""What a subclass wrote that would never run or never learn, each refused by name."""

from collections.abc import Iterator
from inspect import unwrap
from types import CodeType
from typing import Any

from rl_lightning.errors import ConfigError

# What other algorithms, here and elsewhere, call their losses.
_LOSSES = ("loss", "actor_loss", "critic_loss", "model_loss", "policy_loss", "value_loss")
_LIGHTNING_HOOKS = {
    "backward": "on_after_backward",
    "configure_gradient_clipping": "max_grad_norm",
    "lr_scheduler_step": "lr_schedule",
    "optimizer_step": "on_before_optimizer_step",
    "optimizer_zero_grad": "on_before_optimizer_step",
    "test_dataloader": "the EnvDataModule's",
    "train_dataloader": "experience",
    "transfer_batch_to_device": "transform_batch",
    "val_dataloader": "the EnvDataModule's",
}


def _is_from(kind: type, *packages: str) -> bool:
    return kind.__module__.partition(".")[0] in packages


def _names(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()


def refuse_unused_overrides(model: Any) -> None:
    """A method is in use if it is one of the `losses`, or another method of the user's names it."""
    kinds, losses = type(model).__mro__, model.losses()
    users = [kind for kind in kinds if not _is_from(kind, "rl_lightning", "lightning", "torch", "abc", "builtins")]
    if not users:
        return
    ours = next(kind for kind in kinds if _is_from(kind, "rl_lightning"))
    built_in = ours.losses(model)  # type: ignore[attr-defined]
    written = [(name, unwrap(each)) for kind in users for name, each in vars(kind).items() if callable(each)]
    used = {getattr(loss, "__name__", None) for loss in (*losses.values(), *built_in.values())}
    for name, method in written:
        used |= set(_names(method.__code__)) - {name} if hasattr(method, "__code__") else set()
    used |= {"backward"} if "manual_backward" in used else set()
    subject = type(model).__name__
    for name in {name for name, _ in written} & {*_LOSSES, *_LIGHTNING_HOOKS} - used:
        instead = _LIGHTNING_HOOKS.get(name) or " or ".join(loss.__name__ for loss in built_in.values())
        raise ConfigError(f"{subject}.{name} would never be called. Use {instead} instead.")
    learner = next(kind for kind in kinds if "learn" in vars(kind))
    # The base class steps every loss, and each algorithm of ours only its own.
    if _is_from(learner, "rl_lightning") and learner.__name__ != "Algorithm" and losses.keys() != built_in.keys():
        raise ConfigError(
            f"{subject}.losses has {list(losses)}, but {ours.__name__}.learn steps {list(built_in)}. "
            "Add your term to one of those, or override learn."
        )


def refuse_unheld_weights(model: Any, optimizers: list[Any]) -> None:
    held = {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}
    names = [name for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in held]
    if names:
        owners = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
        raise ConfigError(
            f"No optimiser holds {', '.join(owners[:4])}{' and more' * (len(owners) > 4)}, which would never learn. "
            "Add that in configure_optimizers, or freeze it with requires_grad_(False)."
        )
