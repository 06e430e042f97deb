"""From a command's layers, and any checkpoint that they name, to the one config that the parser gets."""

import inspect
import os
import secrets
from dataclasses import asdict
from typing import Any

from jsonargparse import ArgumentParser

from rl_lightning import ALGORITHMS
from rl_lightning.checks import count
from rl_lightning.cli.merging import Merger, entries
from rl_lightning.cli.parsing import link_targets, schema_of, without_text
from rl_lightning.cli.saved import SavedRun, Start
from rl_lightning.cli.values import Saved, Value
from rl_lightning.errors import ConfigError
from rl_lightning.masking import refuse_masked
from rl_lightning.runtime.trainer import make_trainer
from rl_lightning.yaml_text import read_scalar

MAX_SEED = 2**32 - 1
# The arguments of `make_trainer` that are top-level keys.
RUN_KEYS = [name for name in inspect.signature(make_trainer).parameters if not name.startswith(("config", "trainer"))]

# The commands that may run with no model.
MODEL_FREE = ("check", "collect", "estimate")

_EXAMPLES = {"model": f"one of {', '.join(ALGORITHMS)}", "data.env": "such as CartPole-v1"}


class Plan:
    """A merged command line. `layers` start with the parser's defaults, and a checkpoint's config goes over those.

    Args:
        subclass_keys: The top-level keys that a subclass of the CLI added.

    Attributes:
        config: Plain data, before any link is applied.
    """

    def __init__(self, command: str, parser: ArgumentParser, layers: list[Value], subclass_keys: set[str]) -> None:
        self._command, self._linked, schema = command, link_targets(parser), schema_of(parser)
        self.start = start = Start(**Merger().section({key: schema[key] for key in asdict(Start())}, entries(layers)))
        if start.init_from and (start.ckpt_path or command not in ("fit", "sweep")):
            raise ConfigError(
                "--init_from starts a new run: use it with fit or sweep, and without --ckpt_path, which continues one."
            )
        has_checkpoint = start.ckpt_path or start.init_from
        if start.policy and (has_checkpoint or command not in ("test", "collect", "estimate")):
            raise ConfigError(
                "--policy stands in for a checkpoint, with test, estimate or collect. "
                "To take a run's env and seed, add --config RUN/config.yaml."
            )
        if start.rivals and command != "test":
            raise ConfigError("--rivals is for test. To validate against them, use --data.game.opponents.")
        named = {str(each.data) for each in entries(layers).get("ckpt_path", ()) if each.data and not each.origin}
        if command == "test" and len(named) > 1:
            raise ConfigError("--ckpt_path takes one checkpoint. To play others against it, add --rivals '[B, C]'.")
        self.saved = saved = SavedRun(start, command, layers, subclass_keys) if has_checkpoint else None
        self._merge(schema, layers)
        if saved and saved.cannot_learn_as_before(self.merger.classes["model"]):
            saved.forget_demonstrations()
            self._merge(schema, layers)
        merger = self.merger
        merger.check_unknown(command)
        for key in self._linked & {key for key, value in merger.given.items() if not value.origin}:
            raise ConfigError(f"{key} is computed from other arguments. Set those, and leave --{key} out.")
        if saved:
            saved.check(self.config, merger.classes["model"])

    def _merge(self, schema: dict[str, Any], layers: list[Value]) -> None:
        saved, policy = self.saved, self.start.policy
        self.merger = Merger(saved.check_import) if saved else Merger()
        given = entries([layers[0], Saved.of(saved.config, saved.path), *layers[1:]] if saved else layers)
        if policy and self._command == "test":
            given["model"] = [Value.of({"class_path": "rl_lightning.Baseline", "init_args": {"policy": policy}})]
        seed = _seed(given.pop("seed_everything")[-1])
        self.config: dict[str, Any] = {"seed_everything": seed, **self.merger.section(schema, given)}

    def run_config(self) -> dict[str, Any]:
        """Enough to start the run afresh, so with no folder and no checkpoint."""
        keys = ("seed_everything", *RUN_KEYS, "model", "data", "trainer")
        return without_text({key: self.config[key] for key in keys if key != "run_dir"})

    def check_complete(self) -> None:
        if self._command in ("validate", "test", "export") and not (self.start.ckpt_path or self.start.policy):
            baseline = ", or --policy random for a baseline" * (self._command == "test")
            raise ConfigError(f"{self._command} needs a trained policy. Add --ckpt_path RUN/best.ckpt{baseline}.")
        if self._command != "export":
            refuse_masked({key: value for key, value in self.config.items() if key != "tags"})
        if self._command == "estimate" and not self.config["data"].get("demonstrations"):
            raise ConfigError("estimate needs logs that did not train the policy. Add --data.demonstrations PATH.")
        data, saved = self.config["data"], self.saved.config["data"] if self.saved else self.config["data"]
        # Demonstrations need no env, unless the checkpoint's run had one that it could not record.
        played = "eval_env" if saved.get("env", "lost") is None else "env"
        envs = [played] * (played not in saved) if data.get("demonstrations") else ["env"]
        missing = ["model"] * (not self.config["model"] and self._command not in MODEL_FREE)
        if self._command not in ("export", "estimate"):
            missing += [f"data.{key}" for key in envs if key in data and not data[key]]
        missing += self.merger.missing
        if missing := [key for key in missing if key not in self._linked]:
            flags = " and ".join(f"--{key} ({_EXAMPLES[key]})" if key in _EXAMPLES else f"--{key}" for key in missing)
            if self.saved:
                raise ConfigError(f"Add {flags}, which {self.saved.path} does not record.")
            raise ConfigError(f"Add {flags}, or start from a preset, as in `--config ppo/cartpole`.")


def _seed(value: Value) -> int:
    if value.data is True and value.text:
        # Ranks that re-run the command line find the first one's draw in the environment.
        return int(os.environ.get("PL_GLOBAL_SEED", secrets.randbelow(MAX_SEED)))
    try:
        return count("seed_everything", read_scalar(value.text) if value.text else value.plain(), 0, MAX_SEED)
    except ConfigError as error:
        raise value.error(str(error)) from None
