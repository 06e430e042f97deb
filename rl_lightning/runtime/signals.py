"""Ctrl-C, SIGTERM and SLURM's warning: put off until the round is over, and then answered by all ranks together.

Lightning runs collectives and saves inside its handlers. The first hangs the other ranks, and the second saves half a
round.
"""

import os
import shlex
import signal
import sys
from typing import Any, NoReturn

from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.exceptions import SIGTERMException

from rl_lightning.runtime import cluster
from rl_lightning.runtime.artifacts import trackers
from rl_lightning.runtime.config import run_config
from rl_lightning.runtime.folder import BEST, CONFIG
from rl_lightning.runtime.hooks import find_callback
from rl_lightning.runtime.keeper import RunKeeper
from rl_lightning.runtime.trust import foreign_code


class StopSignals(_SignalConnector):
    """Notes the first signal of a fit. A second Ctrl-C stops at once.

    Attributes:
        reasons: The signals that it listens for. Where ranks got different ones, the earliest here counts.
        keeper: What saves the run. Without one, Lightning answers as it always does, but between rounds.
    """

    def register_signal_handlers(self) -> None:
        self.received, self._requeue = 0, cluster.requeue_signal(self.trainer)
        self.keeper = find_callback(self.trainer, RunKeeper)
        self.reasons = list(dict.fromkeys(filter(None, (signal.SIGINT, self._requeue, signal.SIGTERM))))
        self._speaks = self.trainer.local_rank == 0 and sys.stderr.isatty()
        super().register_signal_handlers()
        for number in self.reasons if self.keeper and self.trainer.state.fn == "fit" else ():
            self._register_signal(number, self._note)

    def _note(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT or (self.trainer.state.fn != "fit" and number == signal.SIGTERM):
            raise SystemExit(128 + number)
        self.received = self.received or number
        if number == signal.SIGINT and self._speaks:
            # Not through `print`, whose buffer the interrupted code may be holding.
            os.write(2, b"\nFinishing the round, then saving. Press Ctrl-C again to stop without saving.\n")

    _sigterm_notifier_fn = _slurm_sigusr_handler_fn = _note  # type: ignore[assignment]

    def answer(self, reason: signal.Signals) -> None:
        """Every rank calls it after the same round."""
        if self.keeper:
            self._stop(self.keeper, reason)
        if reason != self._requeue:
            self.received_sigterm = True
            raise SIGTERMException
        if not self.trainer.should_stop:
            # Lightning's own save and requeue, whose checkpoint it finds again when the job restarts.
            super()._slurm_sigusr_handler_fn(reason, None)  # type: ignore[arg-type]
            self._exit(reason)

    def _stop(self, keeper: RunKeeper, reason: signal.Signals) -> NoReturn:
        trainer = self.trainer
        keeper.save_last(trainer)
        keeper.log_artifact(trainer, BEST)
        for tracker in trackers(trainer):
            # Before the job is requeued or another rank exits, either of which may end this process.
            tracker.finalize("killed")
        requeues = reason == self._requeue and trainer.is_global_zero
        advice = trainer.strategy.broadcast(cluster.requeue() if requeues else _how_to_resume(trainer, keeper))
        trainer.print(f"\n{reason.name}: saved at step {trainer.global_step:,}. {advice}", flush=True)
        self._exit(reason)

    def _exit(self, reason: signal.Signals) -> NoReturn:
        # A launcher ends every rank once one has exited.
        self.trainer.strategy.barrier()
        raise SystemExit(128 + reason)


def _how_to_resume(trainer: Any, keeper: Any) -> str:
    config, last = run_config(trainer.lightning_module), keeper.last_model_path
    if "env" not in config["data"] or "__main__" in str(foreign_code(config)):
        return f"Resume with trainer.fit(model, data, ckpt_path={last!r})"
    named = ["--config", str(keeper.run_dir / CONFIG)] if foreign_code(config) else []
    return f"Resume with:\n  {shlex.join(['rl-lightning', 'fit', *named, '--ckpt_path', last])}"
