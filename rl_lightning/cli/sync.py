"""`sync`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rl_lightning.cli.arguments import read_arguments
from rl_lightning.cli.parsing import read_options
from rl_lightning.errors import ConfigError, RLLightningError
from rl_lightning.runtime.tracking.spool import Spool
from rl_lightning.runtime.tracking.store import Store, describe
from rl_lightning.runtime.tracking.writer import RunWriter


@dataclass
class Sending:
    """What to send, as in `rl-lightning sync RUN_FOLDER ...`.

    Args:
        folders: The runs' folders.
        tracking_uri: The store. By default MLFLOW_TRACKING_URI, or else mlflow.db here.
    """

    folders: list[str]
    tracking_uri: str | None = None


def send_folder(folder: Path, store: Store) -> None:
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Give the folder of a run.")
    spools = Spool.all_under(folder)
    if not spools:
        print(f"{folder}: nothing is waiting.")
    for spool in spools:
        if store.is_default and spool.label.endswith("server"):
            raise ConfigError(f"{folder} was meant for a server. Set MLFLOW_TRACKING_URI or --tracking_uri.")
        writer = RunWriter(store)
        try:
            writer.send(spool)
        except Exception as error:
            cause = describe(error)
            raise RLLightningError(f"MLflow at {store} did not take {folder} ({cause}). Try again.") from error
        spool.remove_if_empty()
        print(f"{folder}: sent to run {writer.run_id} at {store}.")


def run(argv: Sequence[str]) -> None:
    options = read_options("sync", Sending, read_arguments(argv, positional="folders"))
    for folder in options.folders:
        send_folder(Path(folder), Store(options.tracking_uri))
