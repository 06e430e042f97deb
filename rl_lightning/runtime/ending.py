"""The one way out of a fit that does not finish: save what is sound, end the MLflow run, and say how to go on."""

import shlex
import signal
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_lightning import ranks
from rl_lightning.errors import CheckpointError, RankError, Stopped
from rl_lightning.runtime import cluster
from rl_lightning.runtime.artifacts import trackers
from rl_lightning.runtime.config import run_config
from rl_lightning.runtime.folder import BEST, CONFIG, INTERRUPTED, LAST
from rl_lightning.runtime.hooks import find_callback
from rl_lightning.runtime.keeper import RunKeeper
from rl_lightning.runtime.progress import say
from rl_lightning.runtime.trust import foreign_code

ENDING_TAG = "rl_lightning.ending"


def can_save(trainer: Any, error: BaseException) -> bool:
    """Saving takes every rank, and a second Ctrl-C asks for none."""
    is_impatient = getattr(trainer._signal_connector, "is_impatient", False)
    return not is_impatient and (trainer.world_size == 1 or ranks.failed_together(error))


def record_cause(trainer: Any, error: BaseException) -> None:
    for tracker in trackers(trainer):
        tracker.end(_status(error), {ENDING_TAG: _cause(error)})


def _status(error: BaseException) -> str:
    return "killed" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"


def _cause(error: BaseException) -> str:
    if isinstance(error, Stopped):
        return signal.Signals(error.number).name
    return traceback.format_exception_only(error)[0].strip().removeprefix("rl_lightning.errors.")


def save_and_advise(trainer: Any, error: BaseException, is_between_rounds: bool, learned: int) -> None:
    """A state from the middle of a round never replaces `last.ckpt`, whose resume is exact.

    `learned` is the step at which the last whole round ended.
    """
    keeper = find_callback(trainer, RunKeeper)
    if keeper is None or keeper.run_dir is None:
        return
    step, last = trainer.global_step, keeper.run_dir / LAST
    if not is_between_rounds and keeper.saved_step >= learned:
        return
    try:
        trainer.save_checkpoint(path := last if is_between_rounds else last.with_name(INTERRUPTED), weights_only=False)
    except CheckpointError as failure:
        _rescue(trainer, failure, last, is_known=isinstance(error, CheckpointError))
        if isinstance(error, Stopped):
            error.code = 1
        return
    keeper.log_artifact(trainer, BEST)
    causes = ranks.gather(None if isinstance(error, RankError) else _cause(error))
    for tracker in trackers(trainer):
        # Before the job is requeued or another rank exits, either of which may end this process.
        tracker.end(_status(error), {ENDING_TAG: next(filter(None, causes))})
    advice = _how_to_resume(trainer, path)
    if not is_between_rounds:
        advice = f"A round was cut short, so only {last}, at step {keeper.saved_step:,}, resumes exactly. {advice}"
    elif isinstance(error, Stopped) and error.number == cluster.requeue_signal(trainer):
        advice = trainer.strategy.broadcast(cluster.requeue() if trainer.is_global_zero else "")
    if trainer.local_rank == 0 and (step or isinstance(error, Stopped)):
        say(f"\n{_cause(error) + ': saved' if isinstance(error, Stopped) else 'Saved'} at step {step:,}. {advice}")
    # A launcher ends every rank once one has exited.
    trainer.strategy.barrier()


def _rescue(trainer: Any, failure: CheckpointError, last: Path, is_known: bool) -> None:
    """The temporary folder is often on another disk."""
    if not is_known:
        say(str(failure))
    with suppress(OSError, CheckpointError):
        if trainer.world_size == 1:
            folder = Path(tempfile.mkdtemp(prefix="rl-lightning-"))
            try:
                trainer.save_checkpoint(folder / LAST, weights_only=False)
            except CheckpointError:
                folder.rmdir()
                raise
            say(f"Saved at step {trainer.global_step:,} in {folder / LAST}. Move it to {last}, and resume from there.")


def _how_to_resume(trainer: Any, path: Path) -> str:
    config = run_config(trainer.lightning_module)
    if "env" not in config["data"] or "__main__" in str(foreign_code(config)):
        return f"Resume with trainer.fit(model, data, ckpt_path={str(path)!r})"
    named = ["--config", str(path.with_name(CONFIG))] if foreign_code(config) else []
    return f"Resume with:\n  {shlex.join(['rl-lightning', 'fit', *named, '--ckpt_path', str(path)])}"
