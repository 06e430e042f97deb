"""--help and --print_config, for the commands that have options of their own."""

from jsonargparse import ArgumentParser

from rl_lightning.cli import COMMANDS
from rl_lightning.cli.arguments import Arguments
from rl_lightning.cli.plan import Plan, Start
from rl_lightning.yaml_text import write_yaml

USAGE = "%(prog)s [--config PRESET_OR_FILE] [--KEY VALUE ...]"


def print_options(command: str, options: type, from_checkpoint: bool = False) -> None:
    parser = ArgumentParser(prog=f"rl-lightning {command}", usage=USAGE, description=COMMANDS[command])
    parser.add_class_arguments(options)
    if from_checkpoint:
        parser.add_class_arguments(Start, skip={"init_from"})
    parser.print_help()


def describe_command(plan: Plan, arguments: Arguments) -> bool:
    """For a command with options of its own: answer --help or --print_config, and say whether one was asked."""
    if arguments.help is not None:
        print_options(plan.command, type(plan.options), from_checkpoint=plan.command != "sweep")
    elif arguments.print_config:
        print(write_yaml(vars(plan.options) | plan.places() | plan.config()), end="")
    return arguments.help is not None or arguments.print_config
