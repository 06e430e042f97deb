"""The one owner of a run's lifecycle: attach, build, restore, train and close, in that order."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from itertools import product
from time import perf_counter
from typing import Any, Self

import torch
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.call import _call_strategy_hook

from rl_lightning import randomness, ranks
from rl_lightning.data.rounds import Round
from rl_lightning.errors import ConfigError, NonFiniteError, Stopped
from rl_lightning.memory import keep_freed_memory
from rl_lightning.optim.optimization import Compiling, Optimization, should_compile
from rl_lightning.runtime import ending, gpus, identity, persistence
from rl_lightning.runtime.briefing import Briefing
from rl_lightning.runtime.changes import ChangeGuard, change_again, changed_arguments
from rl_lightning.runtime.checkpoint import KEY, AtomicCheckpointIO
from rl_lightning.runtime.clock import StepClock, lift_epoch_limits, show_steps
from rl_lightning.runtime.diagnosis import Diagnosis
from rl_lightning.runtime.hooks import episode_hooks, find_callback, step_hooks, watches_rounds
from rl_lightning.runtime.lifeline import Lifeline
from rl_lightning.runtime.lockstep import keep_in_step
from rl_lightning.runtime.metrics import Curves, report_episodes
from rl_lightning.runtime.signals import heed_signals
from rl_lightning.runtime.support import refuse_unsupported_callbacks, refuse_unsupported_options
from rl_lightning.runtime.timing import Timing
from rl_lightning.tracing.guard import Watch

log = logging.getLogger(__name__)


class RunCoordinator(Callback):
    """The first of a Trainer's callbacks, which an `EnvDataModule` puts there. It saves no state of its own.

    No callback can stand in for `configure_model`, `on_load_checkpoint` or `on_save_checkpoint`, so `Algorithm` calls
    `build`, `restore` and `save` from those, whatever a subclass does in them.

    Attributes:
        clock, diagnosis, timing: The latest fit's.
        time_spent: What it has to say of its time, once it has ended.
    """

    clock: StepClock
    diagnosis: Diagnosis
    timing: Timing
    needs_every_round = False

    def __init__(self) -> None:
        self._lifeline: Lifeline | None = None
        self.time_spent: list[str] = []
        self._opened = ExitStack()
        self._is_training = self._has_ended_early = self._is_torn = False

    @classmethod
    def of(cls, trainer: Any) -> Self:
        if (coordinator := find_callback(trainer, cls)) is None:
            raise ConfigError("An algorithm learns from an env. Pass the Trainer an EnvDataModule.")
        return coordinator

    # 1. Attach. It is the only moment before Lightning checks and fixes its own limits.

    @classmethod
    def attach(cls, trainer: Any, data: Any) -> None:
        if trainer.state.fn == "predict":
            raise ConfigError("There is no dataset to predict on. Use `test`, or load_policy(...).act(observation).")
        if trainer.state.fn == "fit":
            refuse_unsupported_options(trainer, data.total_steps)
            lift_epoch_limits(trainer)
        keep_in_step(trainer)
        others = [callback for callback in trainer.callbacks if not isinstance(callback, cls)]
        trainer.callbacks = [find_callback(trainer, cls) or cls(), *others]

    # 2. Build: the envs before other callbacks are set up, and then the networks and the feed.

    def setup(self, trainer: Any, model: Any, stage: str) -> None:
        data = trainer.datamodule
        persistence.callback_settings(trainer)
        self._lifeline = Lifeline() if ranks.world_size() > 1 else None
        self._opened.callback(data.supply.close)
        if stage == "fit":
            self.clock = StepClock(trainer, data.total_steps, data.validation_interval)
            self._opened.callback(self.clock.release)
        data.supply.open(stage, validates=stage == "fit" and self.clock.validates)
        if stage == "fit":
            self.clock.validate_every(data.validation_interval)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()

    def within(self, context: AbstractContextManager[Any]) -> None:
        """Enter it until this stage closes, however it ends."""
        self._opened.enter_context(context)

    def build(self, model: Any) -> None:
        trainer, data = model.trainer, model.trainer.datamodule
        spaces, is_fit = model.adapt_spaces(data.spaces), trainer.state.fn == "fit"
        if hasattr(model, "policy"):
            persistence.check_spaces(model.policy.spaces, spaces, training=is_fit)
        else:
            # Lightning makes its device the default here. On the CPU, a seed gives the same weights for any device.
            with torch.device("cpu"):
                model.build_for(spaces)
        if hasattr(trainer.strategy.launcher, "limit_threads"):
            trainer.strategy.launcher.limit_threads(model, data.acting_threads)
        if is_fit:
            self._resumed: dict[str, Any] = {}
            self._threads, self._device = torch.get_num_threads(), trainer.strategy.root_device
            data.supply.connect(model)
            refuse_unsupported_callbacks(trainer, data.supply.feed.round_steps(data.total_steps))

    # 3. Restore a checkpoint, or begin a new run.

    def restore(self, model: Any, checkpoint: dict[str, Any]) -> None:
        if run := persistence.restore(model, checkpoint):
            self._resumed = run
            model.trainer.datamodule.supply.restore(run.pop("data"))
            change_again(model, run["changed"])
            self.clock.validation_due = self.clock.validates and run["owes_validation"]

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        data, last_fit = trainer.datamodule, list(model.updates.values())
        if trainer.lr_scheduler_configs:
            raise ConfigError("A scheduler from configure_optimizers would never be stepped. Use lr_schedule.")
        data.seating.seat(model, data.supply.feed)
        if model.is_blank:
            model.refuse_idle_arguments(data.buffer)
            model.load_pretrained()
        if not self._resumed:
            model.refuse_dead_code(trainer.optimizers)
        self._refuse_idling(trainer)
        if trainer.is_global_zero:
            _warn_of_waste(trainer)
        learns_more = data.demonstrations.path and data.demonstrations.note_use(model.trained_on, model.episode_uses)
        if learns_more or not self._resumed:
            model.initialize(data.supply.feed.demonstrations())
        model.steps, model.is_blank = self.clock.steps, False
        self._optimization = Optimization(model, trainer.optimizers, self._compiles(trainer), step_hooks(trainer))
        if model.steps and not self._resumed:
            # The model is being fitted a second time, and goes on from where it stopped.
            for optimizer, update in zip(trainer.optimizers, last_fit, strict=True):
                optimizer.load_state_dict(update.optimizer.state_dict())
        self._guard, self.diagnosis = ChangeGuard(trainer), Diagnosis(model, self._resumed.get("diagnosis", {}))

    def _refuse_idling(self, trainer: Any) -> None:
        """A budget of 0 is a dry run."""
        total = self.clock.total_steps
        if total and not trainer.fast_dev_run and (cause := trainer.datamodule.supply.feed.why_no_update(total)):
            with ranks.together():
                raise ConfigError(f"A run with total_steps {total:,} makes no update: {cause}.")

    def _compiles(self, trainer: Any) -> Compiling:
        model, supply, clock = trainer.lightning_module, trainer.datamodule.supply, self.clock
        updates = self._count_updates(trainer) if model.compiling_pays(self._round_rows(trainer)) else 0
        rounds = supply.feed.count_rounds(0, clock.steps + clock.steps_left)
        num_envs = supply.collector.envs.num_envs if supply.collector else 1
        round_bytes = updates / max(1, rounds) * model.batch_bytes(model.experience(), num_envs)
        return should_compile(model.compile_update, updates, round_bytes, self._resumed)

    def _count_updates(self, trainer: Any) -> int:
        feed, clock = trainer.datamodule.supply.feed, self.clock
        batches = 0 if trainer.fast_dev_run else feed.count_batches(clock.steps + clock.steps_left)
        return batches * trainer.lightning_module.updates_per_batch(self._round_rows(trainer))

    def _round_rows(self, trainer: Any) -> int:
        return trainer.datamodule.supply.feed.round_steps(self.clock.total_steps) // trainer.world_size

    # 4. Train, evaluate and save.

    def on_train_start(self, trainer: Any, model: Any) -> None:
        keep_freed_memory()
        self._learned, self._has_ended_early, self._is_torn = model.steps, False, False
        collector = trainer.datamodule.supply.collector
        self._checked, self._checks_late = model.steps, bool(collector and collector.envs.device)
        model.prepare_to_train()
        self._optimization.configure()
        self._follow_schedules(model)
        self._curves, self._is_watched = Curves(model), watches_rounds(trainer)
        self._episode_log = collector and collector.episodes.log
        is_plain = model.compile_update and trainer.precision == "32-true" and not self._episode_log
        self._as_made = Watch(model) if is_plain else None
        self._briefing, self.timing = Briefing(model, self._count_updates(trainer)), Timing(model)
        if trainer.world_size > 1:
            seed = randomness.derive_seed(trainer.datamodule.supply.run_seed, "rank", trainer.global_rank, model.steps)
            randomness.seed_globals(seed)

    def before_first_round(self) -> None:
        """Every hook that starts a fit has run, so none can move the generators that a resumed run goes on with."""
        self._optimization.accept_freezing()
        self._is_training = True
        if state := self._resumed.pop("random", None):
            randomness.restore_global_state(state, self._device)
        # One that failed is not tried again, so that the run can go on.
        if not self._resumed.get("has_ended_early"):
            self.clock.validate_untrained()

    def runs_only_our_code(self) -> bool:
        """Whether the next `training_step` is that of a built-in algorithm as it was made, and calls no hook."""
        return bool(self._as_made and not self._optimization.calls_hooks and self._as_made.is_replayable())

    def rounds(self, model: Any, first: Round, alone: bool) -> Iterator[Round]:
        """The rounds of one `training_step`, which learns from each. Short ones share it, unless anyone could tell."""
        self._guard.check()
        self._optimization.check_weights()
        self._optimization.follow(self._lr_share)
        for round in [first] if alone or self._is_watched else model.trainer.train_dataloader.starting_with(first):
            # A module's own `__setattr__` takes as long as a small layer.
            vars(model)["steps"] = round.end
            start = perf_counter()
            yield round
            if not self._checks_late or self.clock.needs_trainer:
                self.check_losses(model)
            self._learned = model.steps
            self.timing.seconds["updates"] += perf_counter() - start
            if self._episode_log:
                for episode, hook in product(self._episode_log.pop_finished(), episode_hooks(model.trainer)):
                    hook(episode)
            if self.clock.log_due:
                self.diagnosis.see_training(self._curves.log())
                if not self.clock.validation_due:
                    self.diagnosis.examine(self.clock.progress)
            self._follow_schedules(model)

    def check_losses(self, model: Any) -> None:
        """It waits for the device. A tensor env's collector does too, so there it is left until something is due."""
        try:
            for update in model.updates.values():
                update.check_finite(model.steps)
        except NonFiniteError:
            self._learned = min(self._learned, self._checked)
            raise
        self._checked = model.steps

    def _follow_schedules(self, model: Any) -> None:
        self._lr_share = model.follow_schedules(self.clock.progress)
        self._optimization.follow(self._lr_share)

    def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
        if model.steps != self.clock.steps:
            raise ConfigError("training_step must call super().training_step(round). Make your updates in `learn`.")
        self._briefing.follow()

    def on_train_end(self, trainer: Any, model: Any) -> None:
        identity.end(model)
        self.time_spent = self.timing.lines()
        self._briefing.follow(is_last=True)
        self._briefing.note(self.diagnosis.findings)

    def on_validation_start(self, trainer: Any, model: Any) -> None:
        model.episodes, model.held_out, self._evaluating_since = [], [], perf_counter()
        model.policy.texts.unknown.clear()
        if trainer.state.fn != "fit":
            show_steps(trainer, model.steps)
        else:
            self.check_losses(model)
            trainer.datamodule.supply.share_env_setup()

    def on_validation_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        with ranks.together():
            heed_signals(trainer)

    def on_test_start(self, trainer: Any, model: Any) -> None:
        self.on_validation_start(trainer, model)

    def on_validation_epoch_end(self, trainer: Any, model: Any) -> None:
        report_episodes(model, "val")

    def on_test_epoch_end(self, trainer: Any, model: Any) -> None:
        report_episodes(model, "test")
        model.policy.texts.warn_of_unknown("The test")

    def on_validation_end(self, trainer: Any, model: Any) -> None:
        if not trainer.sanity_checking:
            model.illustrate()
        if trainer.state.fn == "fit":
            self.diagnosis.see_validation(model.episodes)
            self.diagnosis.examine(self.clock.progress)
            self._curves.restart_stopwatch()
            self.timing.seconds["validation"] += perf_counter() - self._evaluating_since

    def save(self, model: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_training:
            self.check_losses(model)
        model.trainer.datamodule.supply.share_env_setup()
        persistence.save(model, checkpoint)
        if checkpoint.get("optimizer_states") and (data := model.trainer.datamodule.supply.snapshot()):
            own = {"data": data, "random": self._resumed.get("random") or randomness.global_state(self._device)}
            checkpoint[KEY]["run"] = {
                "ranks": ranks.gather_on_first(own),
                "compiled": any(update.compiled for update in model.updates.values()),
                "even_small": any(update.even_small for update in model.updates.values()),
                "threads": self._threads,
                "arithmetic": gpus.arithmetic(self._device),
                "changed": changed_arguments(model),
                "callbacks": persistence.callback_settings(model.trainer),
                "owes_validation": self._has_ended_early and self.clock.validation_due,
                "has_ended_early": self._has_ended_early,
                "is_torn": self._is_torn,
                "diagnosis": self.diagnosis.state_dict(),
            }

    # 5. Close: the ranks, the envs and the Trainer's settings.

    def on_fit_end(self, trainer: Any, model: Any) -> None:
        self.check_losses(model)
        self._is_training = False
        trainer.datamodule.supply.share_env_setup()
        self._refuse_idling(trainer)

    def teardown(self, trainer: Any, model: Any, stage: str) -> None:
        trainer.datamodule.supply.keep_run()
        self._close(None)

    def on_exception(self, trainer: Any, model: Any, exception: BaseException) -> None:
        def close(*_: Any) -> None:
            trainer.callbacks.pop()
            with suppress(Exception):
                self._close(exception)

        # After the other callbacks, which may still need the envs, as to stop a robot.
        trainer.callbacks.append(LambdaCallback(on_exception=close))
        was_training, self._is_training = self._is_training, False
        try:
            if was_training and ending.can_save(trainer, exception):
                self._save_what_is_sound(trainer, model, exception)
        except (Exception, Stopped) as failure:
            exception.add_note(f"The run could not be saved: {failure}")
        ending.record_cause(trainer, exception)

    def _save_what_is_sound(self, trainer: Any, model: Any, error: BaseException) -> None:
        rounds, self._is_watched = trainer.train_dataloader, True
        if model.steps < self.clock.steps:
            # A hook failed between collecting a round and learning from it.
            with suppress(Exception):
                _call_strategy_hook(trainer, "training_step", rounds.latest)
        if self._checks_late:
            self.check_losses(model)
        self._has_ended_early, self._is_torn = True, rounds.is_torn or self._learned < self.clock.steps
        if not self._is_torn:
            trainer.datamodule.supply.keep_run()
        if not (self._is_torn and isinstance(error, NonFiniteError)):
            ending.save_and_advise(trainer, error, not self._is_torn, self._learned)

    def _close(self, error: BaseException | None) -> None:
        lifeline, self._lifeline = self._lifeline, None
        with self._opened:
            if lifeline:
                lifeline.close(error)


def _warn_of_waste(trainer: Any) -> None:
    data, spaces = trainer.datamodule, trainer.lightning_module.policy.spaces
    if trainer.max_steps > 0 and data.supply.feed.why_no_update(trainer.max_steps):
        log.warning(f"max_steps stops the run at step {trainer.max_steps:,}, before warmup_steps allows an update.")
    if doubt := data.demonstrations.untold_tasks(spaces, data.drop_observations):
        log.warning(doubt)
