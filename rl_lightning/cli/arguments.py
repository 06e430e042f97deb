"""Turns a command line into layers of config, in the order given."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rl_lightning.cli.presets import find_config
from rl_lightning.cli.values import Value
from rl_lightning.cli.yaml_io import MAX_DEPTH, read_config, read_yaml
from rl_lightning.errors import ConfigError
from rl_lightning.yaml_text import read_scalar

SECTIONS = ("model", "data", "trainer")


@dataclass
class Arguments:
    """A command line, read but not yet checked.

    Attributes:
        layers: One for each flag and each `--config`.
        help: The key whose class to describe, as in `--model.help SAC`, or "" for the whole command.
    """

    layers: list[Value] = field(default_factory=list)
    help: str | None = None
    print_config: bool = False


def read_arguments(argv: Sequence[str], positional: str | None = None) -> Arguments:
    """Words that follow no flag are listed under the key `positional`, if there is one."""
    arguments = Arguments()
    words = deque({"-h": "--help", "-c": "--config"}.get(word, word) for word in argv)
    while words:
        word = words.popleft()
        if positional and not word.startswith("--"):
            arguments.layers.append(Value.of(word).under(f"{positional}+"))
            continue
        if not word.startswith("--"):
            raise ConfigError(
                f"Unexpected {word!r}. A value follows its flag, as in `--config ppo/cartpole` or "
                "`--model.lr 3e-4`, and one with spaces needs quotes."
            )
        key, equals, attached = word[2:].partition("=")
        text = attached if equals else words.popleft() if words and not words[0].startswith("--") else None
        if key == "help":
            arguments.help = ""
        elif key.endswith(".help"):
            arguments.help = key.removesuffix(".help")
            arguments.layers.append((_read_flag(text) if text else Value({})).under(arguments.help))
        elif key in SECTIONS and text and text.endswith((".yaml", ".yml", ".json")):
            arguments.layers.append(read_config(Path(text).expanduser(), text).under(key))
        elif key == "print_config":
            if text is not None:
                raise ConfigError(f"--print_config takes no value. Remove {text!r}.")
            arguments.print_config = True
        elif key == "config":
            if not text:
                raise ConfigError("--config needs a preset's name, such as ppo/cartpole, or a YAML file.")
            arguments.layers.append(read_config(find_config(text), text))
        elif key.count(".") >= MAX_DEPTH:
            raise ConfigError(f"--{key[:40]}... is nested more than {MAX_DEPTH} levels deep.")
        else:
            arguments.layers.append(_read_flag(text).under(key))
    return arguments


def _read_flag(text: str | None) -> Value:
    """A bare flag is true. Lists, mappings and quoted text are YAML; `a: b` and `#1` are just text."""
    if text is None:
        return Value(True)
    if text.startswith(("[", "{", '"', "'")):
        # What is no YAML may still be a name, as in `--name "[draft] one"`: the argument's type decides.
        with suppress(ConfigError):
            if value := read_yaml(text, "The command line"):
                return Value(value.data, text=text if value.text is None else value.text)
    return Value(read_scalar(text), text=text)
