"""`fit`, `validate` and `test`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer, seed_everything
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from rl_lightning import ALGORITHMS
from rl_lightning.cli import COMMANDS
from rl_lightning.cli.arguments import Arguments
from rl_lightning.cli.classes import parameters
from rl_lightning.cli.options import USAGE
from rl_lightning.cli.plan import Plan, Start, run_parameters
from rl_lightning.cli.recipes import build
from rl_lightning.runtime.datamodule import EnvDataModule
from rl_lightning.runtime.trainer import make_trainer
from rl_lightning.yaml_text import write_yaml

_BANNER_LOGGERS = ("fabric.utilities.rank_zero", "pytorch.utilities.rank_zero", "pytorch.accelerators.cuda")
_BANNERS = (
    "GPU available",
    "TPU available",
    "LOCAL_RANK",
    "💡 Tip",
    "You are using a CUDA device",
    "Restoring states from",
    "Restored all states from",
    "Loaded model weights from",
)


@contextmanager
def without_banners() -> Iterator[None]:
    """Hide the lines that Lightning prints on every run, so that what it does print deserves reading."""

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_BANNERS)

    loggers = [logging.getLogger(f"lightning.{name}") for name in _BANNER_LOGGERS]
    for logger in loggers:
        logger.addFilter(is_news)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_news)


class TrainingCLI(LightningCLI):
    """LightningCLI's keys, help and hooks over our own merge of flags, files and checkpoints (see `Plan`)."""

    def __init__(self, command: str, arguments: Arguments) -> None:
        self.command = command
        self.arguments = arguments
        self.plan = Plan(command, arguments.layers)
        super().__init__(run=False, auto_configure_optimizers=False, load_from_checkpoint_support=False)

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = self.parser_class(
            prog=f"rl-lightning {self.command}",
            usage=USAGE,
            description=f"{COMMANDS[self.command]} Configs and flags apply from left to right.",
            **kwargs,
        )
        parser.add_argument("-c", "--config", help="A preset's name or a YAML file. May be given several times.")
        parser.add_argument("--print_config", action="store_true", help="Print the resolved config and exit.")
        return parser

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--seed_everything", type=int, default=0, help="The run's seed; true draws one.")

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # Only the help reads them, and parsing this many docstrings would slow every start.
        if self.arguments.help is None:
            return
        topic = self.arguments.help
        if asked := [call for call in self.plan.calls if topic and call.key.rstrip(".0123456789") == topic]:
            parser.add_class_arguments(asked[-1].function, topic, fail_untyped=False)
            return
        if self.plan.model:
            parser.add_class_arguments(self.plan.model.function, "model", fail_untyped=False)
        else:
            choices = f"One of {', '.join(ALGORITHMS)}, or an import path."
            parser.add_argument("--model", help=f"{choices} With --help, lists the algorithm's arguments.")
        parser.add_class_arguments(Start)
        parser.add_function_arguments(make_trainer, skip={*parameters(make_trainer).keys() - run_parameters()})
        parser.add_lightning_class_args(EnvDataModule, "data")
        parser.add_lightning_class_args(Trainer, "trainer")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        if self.arguments.help is not None:
            parser.print_help()
            parser.exit()
        for note in self.plan.notes:
            print(note, file=sys.stderr)
        if self.arguments.print_config:
            print(write_yaml(self.plan.places() | self.plan.config()), end="")
            parser.exit()
        self.plan.check_complete()
        self.config = parser.parse_object({"seed_everything": self.plan.seed})

    def _set_seed(self) -> None:
        seed_everything(self.plan.seed, workers=True, verbose=False)

    def instantiate_classes(self) -> None:
        self.model = build(self.plan.model)
        self.datamodule = build(self.plan.data)
        if self.plan.start.init_from:
            self.model.load_weights(self.plan.start.init_from)
        self.trainer = self.instantiate_trainer()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        return self.plan.run.make(config=self.plan.config(), **build(self.plan.trainer.arguments), **kwargs)

    def run(self) -> None:
        run = getattr(self.trainer, self.command)
        run(self.model, datamodule=self.datamodule, ckpt_path=self.plan.start.ckpt_path)
