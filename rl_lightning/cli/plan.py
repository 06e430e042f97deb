"""From a command's layers to everything that its run needs, checked but not yet built."""

import inspect
import os
import secrets
from dataclasses import dataclass, fields, replace
from typing import Any

from lightning import Trainer

from rl_lightning import ALGORITHMS
from rl_lightning.algorithms.base import Algorithm
from rl_lightning.checks import count
from rl_lightning.cli.arguments import SECTIONS
from rl_lightning.cli.classes import ParamData, parameters
from rl_lightning.cli.recipes import Call, plain
from rl_lightning.cli.resolver import Resolver, entries, split_class
from rl_lightning.cli.saved import SavedRun
from rl_lightning.cli.values import Value
from rl_lightning.errors import ConfigError
from rl_lightning.runtime.datamodule import EnvDataModule
from rl_lightning.runtime.trainer import make_trainer
from rl_lightning.yaml_text import read_scalar

MAX_SEED = 2**32 - 1

_EXAMPLES = {"model": f"one of {', '.join(ALGORITHMS)}", "data.env": "such as CartPole-v1"}


@dataclass
class Start:
    """Where a run starts from.

    Args:
        ckpt_path: The checkpoint to resume or evaluate. Its config applies, except where you set a value.
        init_from: A checkpoint whose weights start a new run (fit and sweep).
        trust_checkpoint: Let the checkpoint import and call the code that it names.
    """

    ckpt_path: str | None = None
    init_from: str | None = None
    trust_checkpoint: bool = False


def run_parameters() -> dict[str, ParamData]:
    """The arguments of `make_trainer` that are top-level keys."""
    own = inspect.signature(make_trainer).parameters
    known = {name: each for name, each in parameters(make_trainer).items() if name in own and name != "config"}
    # MLflow keeps tags as text, so `--tags.build 010` is no number.
    return known | {"tags": replace(known["tags"], annotation=dict[str, str] | None)}


class Plan:
    """A resolved command line.

    Attributes:
        model: The algorithm's call, or None if none is named. `data`, `trainer` and `run` are calls too.
        calls: Every call, nested ones included.
        options: The command's own top-level keys, as an instance of the dataclass that it gave.
        notes: What the user should know about how the layers merged.
    """

    def __init__(self, command: str, layers: list[Value], options: type | None = None, needs_env: bool = True) -> None:
        self.command, self._needs_env = command, needs_env
        self.saved: SavedRun | None = None
        self._resolver = resolver = Resolver(self._before_import, command)
        self.notes, self.calls = resolver.notes, resolver.calls
        resolver.valid_keys += [*SECTIONS, "seed_everything", "config", "print_config", "help"]

        start_keys = [each.name for each in fields(Start)]
        given = entries(layers, "")
        self.start: Start = resolver.call(Start, {key: given[key] for key in start_keys if key in given}, "").make()
        if self.start.init_from and (self.start.ckpt_path or command not in ("fit", "sweep")):
            raise ConfigError(
                "--init_from starts a new run: use it with fit or sweep, and without --ckpt_path, which continues one."
            )
        if path := self.start.ckpt_path or self.start.init_from:
            self.saved = SavedRun(path, layers, self.start.trust_checkpoint)
            given = entries([self.saved.layer(command, bool(self.start.init_from)), *layers], "")
        model, data, trainer, seed = (given.pop(key, []) for key in (*SECTIONS, "seed_everything"))
        own = {each.name: given.pop(each.name, []) for each in fields(options)} if options else {}
        self.options: Any = options and resolver.call(options, own, "").make()
        run = {key: values for key, values in given.items() if key not in start_keys}

        name, _, _ = split_class(model, Value.plain)
        self.model: Call | None = resolver.instance([Algorithm], model, "model") if name else None
        self.data = resolver.call(EnvDataModule, entries(data, "data"), "data")
        self.trainer = resolver.call(Trainer, entries(trainer, "trainer"), "trainer", fill_defaults=False)
        self.run = resolver.call(make_trainer, run, "", known=run_parameters())
        self.seed = _seed(seed[-1] if seed else Value(0))
        resolver.check_unknown()
        if model and not name and any(layer.data for layer in model):
            self.check_complete()
        if self.saved:
            self._check_against(self.saved)

    def config(self) -> dict[str, Any]:
        """The run as plain data: enough to start it afresh, so with no folder and no checkpoint."""
        run = {key: value for key, value in plain(self.run).items() if key != "run_dir"}
        sections = {"model": self.model, "data": self.data, "trainer": self.trainer}
        return {"seed_everything": self.seed, **run, **plain(sections)}

    def places(self) -> dict[str, Any]:
        """What was set of the keys that `config` leaves out."""
        places = {"run_dir": plain(self.run).get("run_dir"), **vars(self.start)}
        return {key: value for key, value in places.items() if value}

    def check_complete(self) -> None:
        if self.command not in ("fit", "sweep") and not self.start.ckpt_path:
            raise ConfigError(f"{self.command} needs a trained policy. Add --ckpt_path RUN/best.ckpt.")
        if missing := ([] if self.model else ["model"]) + ["data.env"] * self._lacks_env() + self._resolver.missing:
            flags = " and ".join(f"--{key} ({_EXAMPLES[key]})" if key in _EXAMPLES else f"--{key}" for key in missing)
            if self.saved:
                raise ConfigError(f"Add {flags}, which {self.saved.path} does not record.")
            raise ConfigError(f"Add {flags}, or start from a preset, as in `--config ppo/cartpole`.")

    def _lacks_env(self) -> bool:
        """Demonstrations need none, unless the checkpoint's run had one that it could not record."""
        data = self.data.arguments
        was_lost = self.saved is not None and "env" not in self.saved.config["data"]
        return self._needs_env and data.get("env") is None and (was_lost or data.get("demonstrations") is None)

    def _before_import(self, value: Value, key: str, path: str) -> None:
        if self.saved:
            self.saved.check_import(value, key, path)

    def _check_against(self, saved: SavedRun) -> None:
        config = self.config()
        saved.check_code(config if self._needs_env else {"model": config["model"]})
        if self.start.ckpt_path and self.model:
            saved.check_algorithm(self.model.function, resuming=self.command == "fit")
        if self.start.ckpt_path and self.command == "fit":
            saved.check_seed(self.seed)


def _seed(value: Value) -> int:
    if value.data is True and value.text:
        # Ranks that re-run the command line find the first one's draw in the environment.
        return int(os.environ.get("PL_GLOBAL_SEED", secrets.randbelow(MAX_SEED)))
    try:
        return count("seed_everything", read_scalar(value.text) if value.text else value.plain(), 0, MAX_SEED)
    except ConfigError as error:
        raise value.error(str(error)) from None
