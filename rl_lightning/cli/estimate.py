"""`estimate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rl_lightning.cli.options import Command
from rl_lightning.cli.parsing import print_text
from rl_lightning.errors import ConfigError
from rl_lightning.estimation.report import Settings, estimate_for


@dataclass
class Estimating(Settings):
    """The policy is --ckpt_path's or --policy. The logs are --data.demonstrations, or else the checkpoint's own.

    Episodes that trained the policy are left out.
    """


def run(argv: Sequence[str]) -> None:
    command = Command("estimate", Estimating, argv)
    start = command.plan.start
    if not (start.ckpt_path or start.policy):
        raise ConfigError("estimate needs a policy. Add --ckpt_path RUN/best.ckpt, or --policy.")
    subject = start.policy
    if start.ckpt_path:
        subject = command.build("model")
        subject.load_weights(start.ckpt_path)
    path = Path(start.ckpt_path) if start.ckpt_path else None
    result = estimate_for(subject, path, command.build("data"), command.options, command.config["seed_everything"])
    print_text(f"{result}\n")
