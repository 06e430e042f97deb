"""The commands that take `fit`'s flags beside options of their own."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from rl_lightning.cli.parsing import instantiate, show_help, without_text
from rl_lightning.cli.saved import Start
from rl_lightning.cli.training import TrainingCLI


class Command(TrainingCLI):
    """Parses a command line, and builds only what is asked for.

    Attributes:
        options: The command's own top-level keys, as an instance of the dataclass that it gave.
    """

    def __init__(self, command: str, options: type, args: Sequence[str]) -> None:
        self.command, self._options = command, options
        super().__init__(args=list(args), run=False)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(self._options, instantiate=False)
        super().add_core_arguments_to_parser(parser)

    def show_help(self, key: str) -> None:
        show_help(self.command, {self._options: None, Start: None})

    def instantiate_classes(self) -> None:
        values = {each.name: self.plan.config[each.name] for each in fields(self._options)}
        self.options: Any = self._options(**without_text(values))

    def build(self, key: str) -> Any:
        return instantiate(self.parser, Namespace({key: self.config[key]}), self.plan.merger, groups=key == "data")[key]
