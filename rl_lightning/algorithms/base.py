"""The base class of every algorithm."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from os import PathLike
from typing import Any, Literal, Self, cast

import torch
from lightning import LightningModule
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.optim import Optimizer

from rl_lightning import checks, randomness, ranks
from rl_lightning.algorithms.schedules import Schedule, Shape, check_shape, remaining
from rl_lightning.data.demonstrations.held_out import HeldOutEpisode
from rl_lightning.data.evaluation import Episode, summarize
from rl_lightning.data.layout import Experience
from rl_lightning.data.rounds import Round
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.memory import keep_freed_memory
from rl_lightning.networks.encoders import Tensors
from rl_lightning.optim.compiling import has_compiler
from rl_lightning.optim.update import Loss, Update
from rl_lightning.policies.base import Policy
from rl_lightning.runtime import persistence
from rl_lightning.runtime.checkpoint import KEY, AtomicCheckpointIO, read_checkpoint
from rl_lightning.runtime.clock import show_steps
from rl_lightning.runtime.config import describe_hparams, outermost_argument_names, run_config
from rl_lightning.runtime.datamodule import EnvDataModule
from rl_lightning.runtime.hooks import step_hooks, watches_rounds
from rl_lightning.runtime.rounds import Rounds
from rl_lightning.runtime.strategies import limit_threads

# Compiling takes up to a minute, and saves about a millisecond an update.
MIN_UPDATES_TO_COMPILE = 20_000
DEFAULT_GAMMA = 0.99

Owner = torch.nn.Module | torch.nn.Parameter


def _trainable(owners: tuple[Owner, ...]) -> list[torch.nn.Parameter]:
    groups = [owner.parameters() if isinstance(owner, torch.nn.Module) else [owner] for owner in owners]
    return [parameter for group in groups for parameter in group if parameter.requires_grad]


class Algorithm(LightningModule, ABC):
    """Declares what it learns from, and offers a policy. It never steps an env and never owns a buffer.

    A subclass writes `build`, `experience` and `loss`. It may also write `learn`, `losses` and
    `configure_optimizers`. Its constructor's arguments are saved and logged for it.

    Args:
        lr: Learning rate.
        lr_schedule: How the learning rate falls to zero over `total_steps`.
        lr_warmup_steps: Steps over which it first rises from zero.
        gamma: Discount per step.
        max_grad_norm: Scale gradients down to this norm.
        compile: Compile the update. `auto` replays a small one in NumPy, and compiles others for long runs.

    Attributes:
        policy: What acts. It exists once the model has met an env or a checkpoint.
        steps: The steps that the model's run has taken.
        episodes: A row for each episode of the latest validation or test.
        is_blank: The weights come from no checkpoint and no earlier run.
        trained_on: The episodes of each set of demonstrations that the weights have seen.
        bound_arguments: Those that give the weights their meaning without changing their shapes.
    """

    policy: Policy
    bound_arguments: tuple[str, ...] = ()

    def __init__(
        self,
        *,
        lr: float = 3e-4,
        lr_schedule: Shape = "constant",
        lr_warmup_steps: int = 0,
        gamma: float = DEFAULT_GAMMA,
        max_grad_norm: float | None = None,
        compile: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Attribute 'encoder' is an instance of `nn.Module`")
            self.save_hyperparameters(logger=False)
        self.argument_names = outermost_argument_names(self)
        self.automatic_optimization = False
        self.lr = checks.positive("lr", lr)
        self.lr_schedule = check_shape("lr_schedule", lr_schedule)
        self.lr_warmup_steps = checks.count("lr_warmup_steps", lr_warmup_steps, 0)
        self.gamma = checks.fraction("gamma", gamma)
        self.max_grad_norm = None if max_grad_norm is None else checks.positive("max_grad_norm", max_grad_norm)
        self.compile_update = checks.one_of("compile", compile, ("auto", True, False))
        self.steps = 0
        self.updates: dict[str, Update] = {}
        self.episodes: list[Episode] = []
        self._held_out: list[Episode] = []
        self._resumed: dict[str, Any] = {}
        self.is_blank = True
        self.trained_on: dict[str, list[int]] = {}

    # What an algorithm writes.

    @abstractmethod
    def build(self, spaces: Spaces) -> None:
        """Make the networks and set `self.policy`. Raise `ConfigError` for spaces that cannot work."""

    @abstractmethod
    def experience(self) -> Experience:
        """What the DataModule is to feed it."""

    def loss(self, batch: Tensors) -> tuple[torch.Tensor, Tensors]:
        """The loss, and metrics under the names that they are logged by. See `Update` for the rules."""
        raise NotImplementedError

    def losses(self) -> dict[str, Loss]:
        """A named loss for each optimiser, in their order. `self.updates` has the same names."""
        return {"total": self.loss}

    def held_out_loss(self, batch: Tensors) -> torch.Tensor:
        """What `val/loss` averages over held-out demonstrations. By default, the first loss."""
        return next(iter(self.losses().values()))(batch)[0]

    def adapt_spaces(self, spaces: Spaces) -> Spaces:
        """The spaces to `build` for, if the algorithm stacks or normalises observations in a way of its own."""
        return spaces

    def initialize(self, demonstrations: Iterable[Tensors]) -> None:
        """Called as a new run starts, with any demonstrations less their images. See `is_blank`."""

    def configure_optimizers(self) -> Any:
        return self.adam(self)

    def learn(self, round: Round) -> None:
        for batch in round:
            for update in self.updates.values():
                update(batch)

    def updates_per_batch(self, rows: int) -> int:
        """How often `learn` updates per batch in rounds of `rows` steps. It tells `auto` whether compiling pays."""
        return 1

    def adam(self, *owners: Owner, **settings: Any) -> Optimizer:
        """Fused Adam at `self.lr`, over the trainable parameters of the given modules."""
        return torch.optim.Adam(_trainable(owners), **{"lr": self.lr, "fused": True, **settings})

    def rmsprop(self, *owners: Owner) -> Optimizer:
        return torch.optim.RMSprop(_trainable(owners), self.lr, alpha=0.99, eps=1e-5, foreach=True)

    # Setting up.

    @property
    def _data(self) -> EnvDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, EnvDataModule):
            raise ConfigError(f"{type(self).__name__} learns from an env. Pass the Trainer an EnvDataModule.")
        return data

    def configure_model(self) -> None:
        # Lightning makes its device the default here. On the CPU, a seed gives the same weights for any device.
        with torch.device("cpu"):
            self._meet_data()

    def _meet_data(self) -> None:
        data, fitting = self._data, self.trainer.state.fn == "fit"
        if hasattr(self, "policy"):
            persistence.check_spaces(self.policy.spaces, self.adapt_spaces(data.spaces), training=fitting)
        else:
            self.build(self.adapt_spaces(data.spaces))
        limit_threads(self.trainer, self)
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        if fitting:
            self._resumed = {}
            data.connect(self.policy, self.experience(), self.gamma)
            self._is_started = False

    def start_run(self) -> None:
        """Once in a fit, after any checkpoint has been read. Whoever needs it done first may call it."""
        if not (self._is_started or self._resumed):
            self.initialize(self._data.feed.demonstrations())
        if (demonstrations := self._data.demonstrations).path:
            seen = {*self.trained_on.get(demonstrations.name, ()), *demonstrations.split["train"]}
            self.trained_on[demonstrations.name] = sorted(seen)
        self._is_started, self.is_blank = True, False

    def on_fit_start(self) -> None:
        self.start_run()
        if self.trainer.lr_scheduler_configs:
            raise ConfigError("A scheduler from configure_optimizers would never be stepped. Use lr_schedule.")
        optimizers, losses = self.trainer.optimizers, self.losses()
        if len(optimizers) != len(losses):
            raise ConfigError(f"There are {len(optimizers)} optimisers for the losses {list(losses)}. Give one each.")
        if self._data.clock.steps and not self._resumed:
            # The model is being fitted a second time, and goes on from where it stopped.
            for optimizer, update in zip(optimizers, self.updates.values(), strict=True):
                optimizer.load_state_dict(optimizer.state_dict() | {"state": update.optimizer.state_dict()["state"]})
        compiled, auto, hooks = self._should_compile(), self.compile_update == "auto", step_hooks(self.trainer)
        self.updates = {
            name: Update(name, loss, optimizer, self.max_grad_norm, compiled, auto, hooks, self if auto else None)
            for (name, loss), optimizer in zip(losses.items(), optimizers, strict=True)
        }
        self._threads = torch.get_num_threads()
        # Noted before a checkpoint overwrites them, because what the user asks for now wins.
        self._optimizer_settings = [dict(group) for optimizer in optimizers for group in optimizer.param_groups]

    def _should_compile(self) -> bool:
        if self.compile_update != "auto":
            if self.compile_update and not has_compiler():
                raise ConfigError("compile=true needs a C++ compiler, and none was found. Install g++, or use auto.")
            return bool(self.compile_update)
        feed, clock = self._data.feed, self._data.clock
        per_batch = self.updates_per_batch(feed.round_steps(clock.total_steps) // self.trainer.world_size)
        updates = feed.count_batches(clock.steps + clock.steps_left) * per_batch
        pays = updates >= MIN_UPDATES_TO_COMPILE and not self.trainer.fast_dev_run  # type: ignore[attr-defined]
        # A resumed run keeps its mode, since the two round differently.
        return bool(self._resumed.get("compiled", pays)) and has_compiler()

    def on_train_start(self) -> None:
        keep_freed_memory()
        self._groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        for group, settings in zip(self._groups, self._optimizer_settings, strict=True):
            group.update(settings)
        self._schedules = [module for module in self.modules() if isinstance(module, Schedule)]
        self.steps = self._data.clock.steps
        self._follow_schedules(self._data.clock.progress)
        self._is_watched = watches_rounds(self.trainer) or type(self).training_step is not Algorithm.training_step
        config = run_config(self)
        parameters = {f"model.{name}": value for name, value in describe_hparams(self).items()}
        parameters["model"] = type(self).__name__
        for logger in self.loggers:
            logger.log_hyperparams(config | parameters)
            logger.log_metrics({"train/lr": self._groups[0]["lr"]}, step=self.steps)
        if self._resumed.get("random"):
            randomness.restore_global_state(self._resumed["random"], self.device)
        elif self.trainer.world_size > 1:
            randomness.seed_globals(randomness.derive_seed(self._data.run_seed, "rank", self.global_rank, self.steps))
        self._last_point = self.steps, time.perf_counter()

    # Training.

    def training_step(self, round: Round) -> None:
        clock, rounds = self._data.clock, cast(Rounds, self.trainer.train_dataloader)
        for each in [round] if self._is_watched else rounds.starting_with(round):
            self.steps = each.end
            self.learn(each)
            for update in self.updates.values():
                update.check_finite(self.steps)
            if clock.log_due:
                self._log_training_curves()
            self._follow_schedules(clock.progress)

    def _follow_schedules(self, progress: float) -> None:
        share = remaining(self.lr_schedule, progress) * min(1, (self.steps + 1) / (self.lr_warmup_steps + 1))
        for group, settings in zip(self._groups, self._optimizer_settings, strict=True):
            group["lr"] = settings["lr"] * share
        for schedule in self._schedules:
            schedule.move_to(progress)

    def _log_training_curves(self) -> None:
        (steps, moment), self._last_point = self._last_point, (self.steps, time.perf_counter())
        episodes = self._data.training_episodes
        metrics = {f"train/{name}": mean for name, mean in (episodes.pop_means() if episodes else {}).items()}
        for update in self.updates.values():
            metrics |= update.pop_means()
        metrics["train/lr"] = self._groups[0]["lr"]
        metrics["speed/steps_per_second"] = (self.steps - steps) / (self._last_point[1] - moment)
        # `self.log` costs more per key than a small update does.
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in self.loggers:
            logger.log_metrics(metrics, step=self.steps)

    # Evaluating.

    def on_validation_epoch_start(self) -> None:
        self.episodes, self._held_out = [], []
        if self.trainer.state.fn != "fit":
            show_steps(self.trainer, self.steps)

    def validation_step(self, episodes: list[Episode] | HeldOutEpisode) -> None:
        if isinstance(episodes, HeldOutEpisode):
            self._held_out += episodes.score(self.held_out_loss, self.device)
        else:
            self.episodes += episodes

    def on_validation_epoch_end(self) -> None:
        self._report("val")
        # The speed curve is about training.
        self._last_point = self.steps, time.perf_counter()

    def on_test_epoch_start(self) -> None:
        Algorithm.on_validation_epoch_start(self)

    def test_step(self, episodes: list[Episode] | HeldOutEpisode) -> None:
        Algorithm.validation_step(self, episodes)

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def _report(self, stage: str) -> None:
        played, held_out = (
            sorted((episode for share in shares for episode in share), key=lambda episode: episode["episode"])
            for shares in zip(*ranks.gather((self.episodes, self._held_out)), strict=True)
        )
        self.episodes = played or held_out
        metrics = {f"{stage}/{name}": mean for name, mean in (summarize(played) | summarize(held_out)).items()}
        # The ranks already agree, but Lightning warns unless it reduces. A maximum does not round.
        self.log_dict(metrics, sync_dist=True, reduce_fx="max")

    # Saving and loading.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        persistence.save(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._resumed = persistence.restore(self, checkpoint)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | PathLike[str],
        map_location: Any = "cpu",
        *,
        trust: bool = False,
        **overrides: Any,
    ) -> Self:
        """The saved model with its weights. Fitting it starts a new run.

        Args:
            checkpoint_path: Any checkpoint of a run.
            map_location: The device to put the model on.
            trust: Import and run the code that the checkpoint names, such as a user's encoder.
            overrides: Constructor arguments that replace the saved ones.
        """
        checkpoint = read_checkpoint(checkpoint_path)
        model = persistence.instantiate(cls, checkpoint, trust, overrides)
        model._take_weights(checkpoint)
        return model.to(map_location or "cpu")

    def load_weights(self, ckpt_path: str | PathLike[str]) -> None:
        """Take a checkpoint's networks and observation statistics, to fine-tune them in a new run."""
        self._take_weights(read_checkpoint(ckpt_path))

    def _take_weights(self, checkpoint: dict[str, Any]) -> None:
        with randomness.forked(torch.device("cpu")):
            self.build(Spaces.rebuild(checkpoint[KEY]["spaces"]))
        persistence.check_weights(self, checkpoint)
        self.load_state_dict(checkpoint["state_dict"])
        persistence.restore_history(self, checkpoint)
