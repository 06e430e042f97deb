"""A checkpoint's config as the bottom layer, and the rule that it alone can never bring in code."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rl_lightning
from rl_lightning.cli.values import Value
from rl_lightning.errors import CheckpointError, ConfigError
from rl_lightning.runtime.checkpoint import read_checkpoint, saved_config
from rl_lightning.runtime.trust import foreign_code

_OURS = {f"rl_lightning.{name}" for name in rl_lightning.__all__}


class SavedRun:
    """The config in a checkpoint.

    Args:
        path: The checkpoint.
        explicit: The user's own layers. Code that they name is theirs to run.
        trusted: Whether the checkpoint may name any code.
    """

    def __init__(self, path: str, explicit: list[Value], trusted: bool) -> None:
        self.path = path
        self.config = saved_config(read_checkpoint(path))
        self.trusted = trusted
        self.named = {text for layer in explicit for text in (*_texts(layer), *_foreign(layer.plain()))}

    def layer(self, command: str, fine_tuning: bool) -> Value:
        """What carries over: all of it to a resumed run, and nothing about the machine to an evaluation."""
        saved = self.config
        self.config = {section: saved[section] for section in ("model", "data")}
        if command == "fit" and not fine_tuning:
            self.config = {key: value for key, value in saved.items() if key != "run_dir"}
            # Where to write is the user's choice, never a checkpoint's.
            self.config.get("trainer", {}).pop("default_root_dir", None)
        elif not fine_tuning:
            self.config["seed_everything"] = saved["seed_everything"]
            if "precision" in saved.get("trainer", {}):
                self.config["trainer"] = {"precision": saved["trainer"]["precision"]}
        return Value.of(self.config, self.path)

    def check_import(self, value: Value, key: str, path: str) -> None:
        """Refuse what the resolver is about to import on the checkpoint's word alone."""
        if value.origin != self.path:
            self.named.add(path)
        elif not self.trusted and path not in self.named and path not in _OURS:
            self._refuse({path: key} | self._unnamed(self.config))

    def check_code(self, resolved: dict[str, Any]) -> None:
        """Refuse envs, wrappers and encoders that only the checkpoint names, before the run imports them."""
        if not self.trusted and (unnamed := self._unnamed(resolved)):
            self._refuse(unnamed)

    def check_algorithm(self, algorithm: Any, resuming: bool) -> None:
        """An evaluation may use a subclass, which reads the same weights."""
        saved = self.config["model"]["class_path"].rpartition(".")[2]
        if saved not in [each.__name__ for each in ([algorithm] if resuming else algorithm.__mro__)]:
            raise ConfigError(
                f"{self.path} was trained by {saved}, so {algorithm.__name__} cannot take over its state. "
                f"Leave --model out, or start a new run from its weights with `fit --init_from {self.path}`."
            )

    def check_seed(self, seed: int) -> None:
        saved = self.config.get("seed_everything")
        if saved not in (None, seed):
            raise ConfigError(
                f"{self.path} has seed {saved}, and a resumed run continues its random streams. "
                f"Leave seed {seed} out, or start a new run with --init_from {self.path}."
            )

    def _unnamed(self, config: dict[str, Any]) -> dict[str, str]:
        return {name: key for name, key in _foreign(config).items() if name not in self.named}

    def _refuse(self, code: dict[str, str]) -> None:
        listing = ", ".join(f"{name} ({key})" for name, key in code.items())
        config = shlex.quote(str(Path(self.path).with_name("config.yaml")))
        raise CheckpointError(
            f"{self.path} names code that is not part of rl-lightning: {listing}. If you trust it, add "
            f"--trust_checkpoint, or name that code yourself, as `--config {config}` does."
        )


def _foreign(config: dict[str, Any]) -> dict[str, str]:
    """Each name of foreign code, with its key."""
    return {name: key for key, names in foreign_code(config).items() for name in names.split(", ")}


def _texts(value: Value) -> Iterator[str]:
    if isinstance(value.data, str):
        yield value.data
    elif isinstance(value.data, dict | list):
        for item in value.data.values() if isinstance(value.data, dict) else value.data:
            yield from _texts(item)
