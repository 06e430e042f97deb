"""`check`."""

from collections.abc import Sequence
from dataclasses import dataclass

from rl_lightning.cli.options import Command
from rl_lightning.cli.parsing import print_text
from rl_lightning.inspection.report import check


@dataclass
class Checking:
    """Name the env or the demonstrations as for `fit`: with --data.env, --data.demonstrations or --config.

    The env takes random actions for a few seconds. The exit code is 1 if a fault is found.
    """


def run(argv: Sequence[str]) -> None:
    report = check(Command("check", Checking, argv).build("data"))
    print_text(f"{report}\n")
    if report.faults:
        raise SystemExit(1)
