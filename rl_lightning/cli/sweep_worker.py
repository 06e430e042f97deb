"""The process that trains, or resumes, and tests one seed of a sweep: `python -m … FOLDER FLAGS_AS_JSON`."""

import json
import os
import signal
import sys
import threading
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock
from lightning import Callback, Trainer

from rl_lightning.cli import running_command
from rl_lightning.cli.training import TrainingCLI
from rl_lightning.runtime.folder import BEST, CONFIG, LAST
from rl_lightning.studies.seed_run import SeedRun


class Scorekeeper(Callback):
    def __init__(self, run: SeedRun, monitor: str) -> None:
        self._run, self._monitor = run, monitor

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking and self._monitor in trainer.callback_metrics:
            self._run.add_validation(pl_module.steps, float(trainer.callback_metrics[self._monitor]))


def _stop_with_the_sweep() -> None:
    # Not through `sys.stdin`, whose lock a daemon thread must not hold at exit.
    while os.read(0, 1):
        pass
    # On Windows, `os.kill` would end the process with no handler run.
    signal.raise_signal(signal.SIGTERM)


def _train(run: SeedRun, flags: dict[str, Any], is_first: bool) -> None:
    monitor, tests, last = flags.pop("monitor"), flags.pop("test"), run.folder / LAST
    flags["run_dir"] = str(run.folder)
    if last.exists():
        flags |= {"ckpt_path": str(last), "init_from": None}
    elif is_first:
        # What a kill before the first checkpoint left.
        (run.folder / CONFIG).unlink(missing_ok=True)
    words = [f"--{key}={json.dumps(value, ensure_ascii=False)}" for key, value in flags.items()]
    args = ["--config", str(run.folder.parent / CONFIG), *words]
    cli: Any = TrainingCLI(args=args, run=False, trainer_defaults={"callbacks": Scorekeeper(run, monitor)})
    trainer = cli.trainer
    trainer.fit(cli.model, cli.datamodule, ckpt_path=flags.get("ckpt_path"))
    if not (cli.datamodule.validation_interval and trainer.limit_val_batches and trainer.global_step):
        trainer.validate(cli.model, cli.datamodule)
    if tests and (cli.datamodule.has_env or cli.datamodule.demonstrations.split["test"]):
        trainer.test(cli.model, cli.datamodule, ckpt_path=run.folder / BEST)
    if is_first:
        run.mark_done()


def main(folder: str, flags: str) -> None:
    # A data-parallel run's other ranks start here too.
    run, is_first = SeedRun(Path(folder)), os.environ.get("LOCAL_RANK", "0") == "0"
    if is_first:
        threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    # The process that a killed sweep left behind may still be saving.
    with FileLock(run.folder / ".worker") if is_first else nullcontext(), running_command():
        if not run.is_done:
            _train(run, json.loads(flags), is_first)


if __name__ == "__main__":
    main(*sys.argv[1:])
