"""`collect`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rl_lightning.cli.options import Command
from rl_lightning.data.demonstrations.collecting import collect
from rl_lightning.data.demonstrations.writer import Stopped
from rl_lightning.errors import ConfigError


@dataclass
class Recording:
    """What to record. The policy is --ckpt_path's or --policy, and the env the checkpoint's, --config's or --data's.

    Args:
        output: A new folder for the Minari dataset.
        episodes: How many to record.
        scripted: Record the env's own `scripted_action()`, and no checkpoint's policy.
        noise: The deviation of noise on continuous actions, as a share of half their range.
        deterministic: Take the best actions, rather than explore as in training.
    """

    output: str | None = None
    episodes: int = 100
    scripted: bool = False
    noise: float = 0.0
    deterministic: bool = True


def run(argv: Sequence[str]) -> None:
    command = Command("collect", Recording, argv)
    options, plan = command.options, command.plan
    if sum(map(bool, (options.scripted, plan.start.ckpt_path, plan.start.policy))) != 1:
        raise ConfigError("collect records one policy. Give either --ckpt_path RUN/best.ckpt, --policy or --scripted.")
    if not options.output:
        raise ConfigError("Add --output, a new folder for the dataset.")
    data, policy = command.build("data"), plan.start.policy or "scripted"
    if plan.start.ckpt_path:
        model = command.build("model")
        model.load_weights(plan.start.ckpt_path)
        policy = model.policy
    settings = {"noise": options.noise, "deterministic": options.deterministic, "seed": plan.config["seed_everything"]}
    try:
        returns = collect(data, policy, options.output, options.episodes, **settings)
    except Stopped as stop:
        print(stop, file=sys.stderr)
        raise SystemExit(stop.exit_code) from None
    print(f"{len(returns):,} episodes with a mean return of {fmean(returns):.5g} are in {options.output}")
