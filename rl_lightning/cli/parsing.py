"""Between a merged config and jsonargparse: what the parser takes, and its failures as one line."""

import re
import traceback
from argparse import SUPPRESS
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NoReturn, TypeVar

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace

from rl_lightning.cli import COMMANDS
from rl_lightning.cli.arguments import Arguments
from rl_lightning.cli.merging import Merger, Schema, Text, entries
from rl_lightning.cli.values import Value
from rl_lightning.errors import ConfigError, RLLightningError, first_line
from rl_lightning.naming import parameters
from rl_lightning.runtime.progress import encodable
from rl_lightning.yaml_text import write_yaml

T = TypeVar("T")
USAGE = "%(prog)s [--config PRESET_OR_FILE] [--KEY VALUE ...]"


def schema_of(parser: ArgumentParser) -> Schema:
    schema: Schema = {}
    # A link stands in the place of its target.
    for action in (getattr(each, "target", (None, each))[1] for each in parser._actions):
        if action.default is not SUPPRESS and action.dest != "config":
            *sections, name = action.dest.split(".")
            section = reduce(lambda outer, inner: outer.setdefault(inner, {}), sections, schema)
            section[name] = getattr(action, "_typehint", Any)
    return schema


def defaults_of(parser: ArgumentParser) -> dict[str, Any]:
    """With those of `set_defaults`, of default config files and of the environment."""
    return yaml.safe_load(parser.dump(parser._parse_defaults_and_environ(), skip_validation=True, skip_unset=False))


def link_targets(parser: ArgumentParser) -> set[str]:
    links = parser._links_group._group_actions if hasattr(parser, "_links_group") else []
    return {link.target[0].replace(".init_args", "") for link in links}


def without_defaults(cls: type, arguments: dict[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
    defaults = {name: each.default for name, each in parameters(cls).items() if name not in keep}
    return {name: value for name, value in arguments.items() if name not in defaults or value != defaults[name]}


def without_text(data: Any) -> Any:
    """With each `Text` as a `str` again."""
    if type(data) is dict:
        return {key: without_text(item) for key, item in data.items()}
    return list(map(without_text, data)) if type(data) is list else str(data) if isinstance(data, Text) else data


def instantiate(parser: ArgumentParser, config: Namespace, merger: Merger, groups: bool = True) -> Namespace:
    failures: list[Exception] = []

    def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if cls is merger.classes.get("model"):
            # The parser fills in the defaults of base classes, which would override those of a subclass.
            given = [key.removeprefix("model.") for key in merger.given]
            kwargs = without_defaults(cls, kwargs, keep=given)
        try:
            return cls(*args, **without_text(kwargs))
        except Exception as error:
            failures.append(error)
            raise

    with one_line_errors(merger):
        try:
            return parser.instantiate(config, groups, instantiators=[(construct, object, True)])
        except Exception as error:
            # The parser buries a constructor's error among the members of a union.
            raise next(iter(failures), error) from None


@contextmanager
def one_line_errors(merger: Merger) -> Iterator[None]:
    """For parsing and building. A constructor's complaint gets the line that set its argument."""
    try:
        yield
    except ConfigError as error:
        # Range checks open with the argument's name.
        named = [value for key, value in merger.given.items() if f".{key}".endswith(f".{str(error).split()[0]}")]
        raise next((value for value in named if value.origin), Value(None)).error(str(error)) from None
    except ArgumentError as error:
        keys = ".".join(re.findall(r'key "([^"]+)"', str(error)))
        # For a union, it has a line for each member, between an opening and the whole value.
        reasons = re.findall(r"^[ -]*(?![ -]|Does not validate|Given value|.*NoneType)(.*[^:\n])$", str(error), re.M)
        raise ConfigError(f"{keys}{': ' * bool(keys)}{' '.join(reasons[:2])}") from None
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        # Lightning refuses arguments with built-in exceptions, which from any other code would be bugs.
        if frame.f_globals["__name__"].startswith("lightning.") and not isinstance(error, RLLightningError):
            raise ConfigError(f"trainer: {first_line(error)}.") from None
        raise


def print_text(text: str) -> None:
    print(encodable(text), end="")


def show_help(command: str, classes: dict[type, str | None]) -> NoReturn:
    """Describe the arguments of classes, each under its key."""
    parser = ArgumentParser(prog=f"rl-lightning {command}", usage=USAGE, description=COMMANDS.get(command))
    for cls, key in classes.items():
        parser.add_class_arguments(cls, key, fail_untyped=False)
    print_text(parser.format_help())
    raise SystemExit(0)


def show_config(config: dict[str, Any]) -> NoReturn:
    print(write_yaml(without_text(config)), end="")
    raise SystemExit(0)


def read_options(command: str, options: type[T], arguments: Arguments) -> T:
    """For a command whose only keys are the fields of a dataclass."""
    if arguments.help is not None:
        show_help(command, {options: None})
    parser, merger = ArgumentParser(exit_on_error=False), Merger()
    parser.add_class_arguments(options)
    merged = merger.section(schema_of(parser), entries(arguments.layers))
    merger.check_unknown(command)
    with one_line_errors(merger):
        values = parser.parse_object(merged).as_dict()
    if arguments.print_config:
        show_config(values)
    return options(**values)
