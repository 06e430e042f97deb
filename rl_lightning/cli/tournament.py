"""`test --rivals`."""

from pathlib import Path
from typing import TYPE_CHECKING

from rl_lightning.cli.parsing import print_text
from rl_lightning.errors import ConfigError
from rl_lightning.runtime.checkpoint import write_atomically
from rl_lightning.runtime.folder import numbered
from rl_lightning.runtime.seating import by_name
from rl_lightning.runtime.trainer import local_path
from rl_lightning.studies.tournament import play

if TYPE_CHECKING:
    from rl_lightning.cli.training import TrainingCLI


def run(command: "TrainingCLI") -> None:
    start, config, data = command.plan.start, command.plan.config, command.datamodule
    for key in ("video", "resources", "data.game.opponents", "data.game.frozen"):
        if (given := command.plan.merger.given.get(key)) and given.data and not given.origin:
            raise ConfigError(f"--{key} would do nothing in a tournament. Leave it out, or test without --rivals.")
    players = by_name([Path(start.ckpt_path) if start.ckpt_path else str(start.policy), *(start.rivals or ())])
    if start.ckpt_path:
        # The flags may have changed its model, or named its code.
        command.model.load_weights(start.ckpt_path)
        players[next(iter(players))] = command.model.policy
    result = play(players, data, config["seed_everything"], start.trust_checkpoint)
    print_text(f"{result}\n")
    folder = local_path("run_dir", config["run_dir"] or Path(start.ckpt_path or "").parent)
    path = next(path for path in numbered(folder / "tournament", ".csv") if not path.exists())
    write_atomically(path, lambda file: file.write(result.csv().encode()))
    print_text(f"The table is in {path}\n")
