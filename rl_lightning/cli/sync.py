"""`sync`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rl_lightning.cli import COMMANDS
from rl_lightning.errors import ConfigError, RLLightningError
from rl_lightning.runtime.tracking.outbox import describe
from rl_lightning.runtime.tracking.spool import Spool
from rl_lightning.runtime.tracking.store import Store
from rl_lightning.runtime.tracking.writer import RunWriter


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


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("rl-lightning sync", description=COMMANDS["sync"])
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN_FOLDER")
    parser.add_argument("--tracking_uri", help="default: MLFLOW_TRACKING_URI, or else mlflow.db here")
    options = parser.parse_args(arguments)
    store = Store(options.tracking_uri)
    for folder in options.folders:
        send_folder(folder, store)
