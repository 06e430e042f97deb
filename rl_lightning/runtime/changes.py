"""What a user changes during a fit takes effect, or is refused here by name."""

from collections.abc import Iterable, Mapping
from inspect import signature
from numbers import Real
from operator import is_
from typing import Any

from rl_lightning.errors import ConfigError
from rl_lightning.naming import as_config

_TRAINER_OPTIONS = ("val_check_interval", "limit_train_batches", "gradient_clip_val", "accumulate_grad_batches")


class _Watched:
    def __init__(self, values: Mapping[str, Any], names: Iterable[str]) -> None:
        self._values, self._names = values, list(names)
        self._seen = list(map(values.get, self._names))

    def changed(self) -> list[str]:
        """The names that have another value than at the last call."""
        before, self._seen = self._seen, list(map(self._values.get, self._names))
        if all(map(is_, before, self._seen)):
            return []
        pairs = zip(self._names, before, self._seen, strict=True)
        return [name for name, old, new in pairs if old is not new and (old == new) is not True]


class ChangeGuard:
    """Watches the settings that a run reads only once. `Optimization` watches the weights."""

    def __init__(self, trainer: Any) -> None:
        model, data = trainer.lightning_module, trainer.datamodule
        self._model, self._experience = model, model.experience()
        ours = [kind for kind in type(model).__mro__ if kind.__module__.startswith("rl_lightning.")]
        built_in = {"compile_update", *(name for kind in ours for name in signature(kind).parameters)}
        self._subclass = _Watched(vars(model), model.arguments.keys() - built_in)
        self._fixed = [
            ("model", _Watched(vars(model), built_in - model.live_arguments)),
            ("model", _Watched(model._modules, model._modules)),
            ("model.hparams", _Watched(model.hparams, model.hparams)),
            ("data", _Watched(vars(data), data.arguments)),
            ("trainer", _Watched(vars(trainer), _TRAINER_OPTIONS)),
            ("trainer", _Watched(vars(trainer.fit_loop.epoch_loop), ["max_steps"])),
            ("trainer.strategy", _Watched(vars(trainer.strategy), ["_optimizers"])),
        ]

    def check(self) -> None:
        lost = [f"{owner}.{name}" for owner, watched in self._fixed for name in watched.changed()]
        if (own := self._subclass.changed()) and self._model.experience() != self._experience:
            lost += [f"model.{name}" for name in own]
        if lost:
            raise ConfigError(
                f"{', '.join(lost)} was changed during the fit, which has already read it. Set it before the fit. "
                f"These attributes of the model can change: {', '.join(sorted(self._model.live_arguments))}."
            )


def changed_arguments(model: Any) -> dict[str, list[Any]]:
    """The plain arguments whose attribute has been given another value: what each was, and what it is."""
    pairs = {name: [given, vars(model).get(name, given)] for name, given in model.arguments.items()}
    plain = {name: pair for name, pair in pairs.items() if all(isinstance(each, Real | str | None) for each in pair)}
    return as_config({name: pair for name, pair in plain.items() if pair[0] != pair[1]})


def change_again(model: Any, changes: dict[str, list[Any]]) -> None:
    """For a resumed run. An argument that the user has since given a new value keeps that."""
    for name, (given, changed) in changes.items():
        if name in model.arguments and vars(model).get(name) == given:
            setattr(model, name, changed)
