"""The callback that keeps a run: its folder, its checkpoints, and an orderly stop."""

import csv
import math
import os
import shlex
import signal
import time
import uuid
from itertools import chain
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from rl_lightning import ranks
from rl_lightning.errors import CheckpointError, ConfigError, did_you_mean
from rl_lightning.runtime import cluster
from rl_lightning.runtime.artifacts import trackers
from rl_lightning.runtime.config import describe_data, describe_model, run_config
from rl_lightning.runtime.folder import BEST, CONFIG, LAST, RunFolder, home_of, numbered
from rl_lightning.runtime.signals import StopSignals
from rl_lightning.runtime.tracking.store import TESTED_TAG
from rl_lightning.runtime.trust import foreign_code


def choose_monitor(monitor: str | None, mode: str | None, has_env: bool) -> tuple[str, str]:
    """The metric that says how good a policy is, and whether its `max` or its `min` is best."""
    monitor = monitor or ("val/return" if has_env else "val/loss")
    return monitor, mode or ("min" if "loss" in monitor.split("/") else "max")


class RunKeeper(Checkpoint):
    """Writes `config.yaml`, `last.ckpt`, `best.ckpt` and the test's episodes. `make_trainer` documents the arguments.

    Lightning's ModelCheckpoint never saves by time under manual optimisation, and can end with a stale last.ckpt.

    Attributes:
        run_dir: The run's folder, once the fit has started.
    """

    def __init__(
        self,
        run_dir: Path | None,
        name: str | None,
        monitor: str | None,
        monitor_mode: str | None,
        every_steps: int | None,
        every_minutes: float,
        config_sections: dict[str, Any],
    ) -> None:
        self.run_dir, self.config_sections = run_dir, config_sections
        self._name, self._asked_for = name, (monitor, monitor_mode)
        self._monitor, self._mode = choose_monitor(monitor, monitor_mode, has_env=True)
        self._every_steps, self._every_seconds = every_steps, 60 * every_minutes
        self.needs_every_round = bool(every_steps)
        self._run_id = uuid.uuid4().hex
        self._best: dict[str, float] | None = None
        self._folder: RunFolder | None = None
        self._signals = StopSignals()
        self._job_mark: str | None = None

    @property
    def best_model_path(self) -> str:
        """Lightning reads this for `ckpt_path="best"`."""
        return str(self.run_dir / BEST) if self.run_dir and (self.run_dir / BEST).exists() else ""

    @property
    def last_model_path(self) -> str:
        return str(self.run_dir / LAST) if self.run_dir else ""

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id, "monitor": [self._monitor, self._mode], "best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._run_id = state_dict["run_id"]
        self._best = state_dict["best"] if state_dict["monitor"] == [self._monitor, self._mode] else None

    def starting_point(self, trainer: Trainer, model: LightningModule, data: Any, ckpt_path: Any) -> Any:
        """The checkpoint to fit from. A restarted job repeats its command, and must go on where it stopped."""
        seed = os.environ.get("PL_GLOBAL_SEED") if self.run_dir is None else None
        self._job_mark = cluster.job_mark((self._name, seed, describe_model(model), describe_data(data)))
        homes = list(Path(ckpt_path).parents)[:2] if ckpt_path else []
        places = [self.run_dir] if self.run_dir else chain(homes, Path(trainer.default_root_dir).glob("runs/*"))
        folder = cluster.earlier_attempt(self._job_mark, places)
        return str(folder / LAST) if folder else ckpt_path

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # What can still fail comes before the folder is made.
        self._check_monitor_early(trainer)
        pl_module.start_run()
        if trainer.datamodule.clock.steps == 0 and not trainer.ckpt_path:
            self._run_id, self._best = uuid.uuid4().hex, None
        if trainer.is_global_zero:
            self._folder = self._claim_folder(trainer, pl_module)
            self._folder.refuse_going_back(trainer.datamodule.clock.steps)
        self.run_dir, self._run_id = trainer.strategy.broadcast((self._folder and self._folder.path, self._run_id))
        assert self.run_dir is not None
        if not (self.run_dir / BEST).exists():
            self._best = None
        for tracker in trackers(trainer):
            tracker.run_name = tracker.run_name or self.run_dir.resolve().name
            tracker.spool_dir = self.run_dir

    def _claim_folder(self, trainer: Any, model: LightningModule) -> RunFolder:
        home = home_of(Path(trainer.ckpt_path), self._run_id) if trainer.ckpt_path else None
        if path := self.run_dir or home:
            return RunFolder(path, self._run_id, is_home=home is not None and home.resolve() == path.resolve())
        env = trainer.datamodule.arguments["env"] or Path(trainer.datamodule.demonstrations.path).stem
        env_name = env.rpartition(":")[2] if isinstance(env, str) else getattr(env, "__name__", "env")
        label = self._name or f"{type(model).__name__.lower().removesuffix('policy')}-{env_name}"
        root = Path(trainer.default_root_dir) / "runs"
        return RunFolder.create(
            root.relative_to(Path.cwd()) if root.is_relative_to(Path.cwd()) else root, label, self._run_id
        )

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._signals.listen(trainer)
        if self._folder:
            self._folder.write_config(run_config(pl_module))
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        self._log_artifact(trainer, CONFIG)
        if trainer.ckpt_path and not trainer.datamodule.clock.steps_left:
            limit = "data.total_steps" if trainer.datamodule.clock.progress == 1 else "trainer.max_steps"
            trainer.print(f"The run has already taken {trainer.global_step:,} steps. Raise {limit} to extend it.")

    def on_train_epoch_start(self, trainer: Any, pl_module: LightningModule) -> None:
        # A run can be resumed from its first moment, and a folder that cannot be written to fails now.
        if not trainer.strategy.broadcast(Path(self.last_model_path).exists()):
            self._save_last(trainer)
        if self._job_mark and trainer.is_global_zero:
            self._path(self._job_mark).touch()

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        if not trainer.datamodule.clock.validation_due:
            self._end_round(trainer)

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._keep_best(trainer)
            self._end_round(trainer)

    def _keep_best(self, trainer: Any) -> None:
        if self._monitor not in trainer.callback_metrics:
            self._save_last(trainer)
            raise self._unknown_monitor([name for name in trainer.callback_metrics if name.startswith("val")])
        score = float(trainer.callback_metrics[self._monitor])
        sign = 1 if self._mode == "max" else -1
        # A tie goes to the later policy, which has had longer to become reliable.
        is_best = not math.isnan(score) and (self._best is None or sign * score >= sign * self._best["score"])
        if trainer.strategy.broadcast(is_best):
            self._best = {"score": score, "step": trainer.global_step}
            trainer.save_checkpoint(self._path(BEST), weights_only=True)

    def _end_round(self, trainer: Any) -> None:
        """The ranks pool what they know, so that all of them save and stop together."""
        is_late = time.monotonic() - self._saved_at >= self._every_seconds
        reasons = self._signals.reasons
        late, *received = ranks.total([is_late, *(reason == self._signals.received for reason in reasons)])
        every = self._every_steps
        if late or any(received) or (every and trainer.global_step // every > self._saved_step // every):
            self._save_last(trainer)
        if any(received):
            self._stop(trainer, next(reason for reason, count in zip(reasons, received, strict=True) if count))

    def _save_last(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self._path(LAST), weights_only=False)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()

    def _stop(self, trainer: Any, reason: signal.Signals) -> None:
        self._log_artifact(trainer, BEST)
        for tracker in trackers(trainer):
            # Before the job is requeued or another rank exits, either of which may end this process.
            tracker.finalize("killed")
        requeues = reason == self._signals.requeue and trainer.is_global_zero
        advice = trainer.strategy.broadcast(cluster.requeue() if requeues else self._how_to_resume(trainer))
        trainer.print(f"\n{reason.name}: saved at step {trainer.global_step:,}. {advice}", flush=True)
        # A launcher ends every rank once one has exited.
        trainer.strategy.barrier()
        raise SystemExit(128 + reason)

    def _how_to_resume(self, trainer: Any) -> str:
        config = run_config(trainer.lightning_module)
        if "env" not in config["data"] or "__main__" in str(foreign_code(config)):
            return f"Resume with trainer.fit(model, data, ckpt_path={self.last_model_path!r})"
        named = ["--config", str(self._path(CONFIG))] if foreign_code(config) else []
        return f"Resume with:\n  {shlex.join(['rl-lightning', 'fit', *named, '--ckpt_path', self.last_model_path])}"

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.strategy.broadcast(self._best is not None):
            trainer.save_checkpoint(self._path(BEST), weights_only=True)
        self._save_last(trainer)
        self._log_artifact(trainer, BEST)

    def on_fit_end(self, trainer: Any, pl_module: LightningModule) -> None:
        best = self._best
        chosen = f"{self._monitor} {best['score']:.5g} at step {best['step']:,}" if best else "the final policy"
        lines = [
            f"Finished at step {trainer.global_step:,}. Results are in {self.run_dir}",
            f"  {BEST}: {chosen}",
        ]
        for tracker in trackers(trainer):
            store = tracker.store
            here = store.database is not None and store.database == Path("mlflow.db").resolve()
            command = "mlflow ui" if here else f"mlflow ui --backend-store-uri {shlex.quote(str(store))}"
            lines.append(
                f"  Curves: run {tracker.run_name!r} " + (f"in `{command}`" if store.database else f"at {store}")
            )
        trainer.print("\n".join(lines), flush=True)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        """Write a row per episode beside the tested checkpoint, and keep any earlier test's."""
        folder = self.run_dir or Path(trainer.ckpt_path or Path(trainer.default_root_dir) / BEST).parent
        if not trainer.is_global_zero:
            return
        path = next(path for path in numbered(folder / "test_episodes", ".csv") if not path.exists())
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with path.open("x", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, list(dict.fromkeys(name for row in pl_module.episodes for name in row)))
                writer.writeheader()
                writer.writerows(pl_module.episodes)
        except OSError as error:
            raise CheckpointError(f"Cannot write {path}: {error.strerror}. Give a run_dir to write to.") from None
        for tracker in trackers(trainer):
            tracker.log_artifact(path)
            tracker.set_tag(TESTED_TAG, Path(trainer.ckpt_path).name if trainer.ckpt_path else "final weights")
        trainer.print(f"A row for each episode is in {path}", flush=True)

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        self._monitor, self._mode = choose_monitor(*self._asked_for, getattr(trainer.datamodule, "has_env", True))
        if stage != "fit" and trainer.ckpt_path:
            for tracker in trackers(trainer):
                tracker.spool_dir = self.run_dir or Path(trainer.ckpt_path).parent

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        if self._folder:
            self._folder.release()
        self._folder = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._signals.received and isinstance(exception, SystemExit):
            for tracker in trackers(trainer):
                tracker.finalize("killed")
        self.teardown()

    def _path(self, name: str) -> Path:
        assert self.run_dir is not None
        return self.run_dir / name

    def _log_artifact(self, trainer: Trainer, name: str) -> None:
        if trainer.is_global_zero and self._path(name).exists():
            for tracker in trackers(trainer):
                tracker.log_artifact(self._path(name))

    def _check_monitor_early(self, trainer: Any) -> None:
        """Only users' own code can log a name that is not known in advance."""
        parts = [trainer.lightning_module, *trainer.callbacks]
        if all(type(part).__module__.startswith(("rl_lightning.", "lightning.")) for part in parts):
            data = trainer.datamodule
            played = ("return", "length", "success", *data.info_metrics) if data.has_env else ()
            held_out = ["val/loss"] if data.demonstrations.val_fraction or not data.has_env else []
            known = [f"val/{name}" for name in played] + held_out
            if self._monitor not in known and not self._monitor.startswith(("train/", "loss/")):
                raise self._unknown_monitor(known)

    def _unknown_monitor(self, known: list[str]) -> ConfigError:
        return ConfigError(
            f"monitor is {self._monitor!r}, but validation reports {', '.join(known)}."
            f"{did_you_mean(self._monitor, known) or ' Add figures from the env with info_metrics.'}"
        )
