"""The base class of every algorithm."""

import copy
import io
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from os import PathLike, fspath
from typing import Any, Literal, NoReturn, Self

import torch
from lightning import LightningModule
from torch.optim import Optimizer

from rl_lightning import checks, randomness, room
from rl_lightning.algorithms import arguments, memory
from rl_lightning.algorithms.overrides import refuse_unheld_weights, refuse_unused_overrides
from rl_lightning.algorithms.pretrained import PretrainedImages
from rl_lightning.algorithms.schedules import Schedule, Shape, check_shape, remaining
from rl_lightning.data.demonstrations.held_out import HeldOutEpisodes
from rl_lightning.data.demonstrations.splitting import Uses
from rl_lightning.data.evaluation import Episode
from rl_lightning.data.layout import Experience, Rollouts
from rl_lightning.data.rounds import Round
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.networks import weighing
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.targets import set_target_modes
from rl_lightning.networks.text import TextEncoder
from rl_lightning.optim.update import Loss, Update
from rl_lightning.policies.base import Policy
from rl_lightning.policies.chunks import with_delay
from rl_lightning.runtime import persistence, weights
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from rl_lightning.runtime.config import outermost_argument_names
from rl_lightning.runtime.coordinator import RunCoordinator
from rl_lightning.sb3_names import refuse_arguments
from rl_lightning.tracing.lookout import look_again, undisturbed

DEFAULT_GAMMA = 0.99

# The hooks that no callback can stand in for, each with the coordinator's step and whether that comes first.
_SHARED_HOOKS = {
    "configure_model": ("build", True),
    "on_load_checkpoint": ("restore", False),
    "on_save_checkpoint": ("save", True),
}

Owner = torch.nn.Module | torch.nn.Parameter


def _trainable(owners: tuple[Owner, ...]) -> list[torch.nn.Parameter]:
    groups = [owner.parameters() if isinstance(owner, torch.nn.Module) else [owner] for owner in owners]
    return [parameter for group in groups for parameter in group if parameter.requires_grad]


def _shared_hook(cls: type["Algorithm"], name: str, step: str, is_first: bool) -> Callable[..., None]:
    """`cls`'s hook, and the coordinator's step exactly once, whether or not any override calls `super()`."""
    written = vars(cls).get(name)

    def own(self: Any, *args: Any, **kwargs: Any) -> None:
        (written.__get__(self) if written else getattr(super(cls, self), name))(*args, **kwargs)

    def hook(self: Any, *args: Any, **kwargs: Any) -> None:
        parts = [own, getattr(RunCoordinator.of(self.trainer), step)] if type(self) is cls else [own]
        for part in reversed(parts) if is_first else parts:
            part(self, *args, **kwargs)

    hook.own = own  # type: ignore[attr-defined]
    return hook


class Algorithm(LightningModule, ABC):
    """Declares what it learns from, and offers a policy. It never steps an env and never owns a buffer.

    A subclass writes `build`, `experience` and `loss`. It may also write `learn`, `losses` and
    `configure_optimizers`. Its constructor's arguments are saved and logged for it. Lightning's hooks are all its own,
    and need no `super()`; `RunCoordinator` runs the fit.

    Args:
        lr: Learning rate.
        lr_schedule: How the learning rate falls to zero over `total_steps`.
        lr_warmup_steps: Steps over which the learning rate first rises from zero.
        weight_decay: Each update shrinks the weights by this times the learning rate. RMSprop adds it to the gradient.
        gamma: Discount per step.
        max_grad_norm: Scale gradients down to this norm.
        compile: Compile the update. `auto` does so for long runs, and otherwise replays a small one in NumPy.
        pretrained: The image model to start from: a folder, or a hub id such as `microsoft/resnet-18` or
            `facebook/dinov2-small`. Also a file of ResNet-18 weights, or `timm/resnet18.a1_in1k`.
        pretrained_lr_scale: The image model's share of the learning rate. 0 freezes it. By default 0, or 0.1 for
            Diffusion Policy and ACT, which give plain ResNet-18 weights 1.
        text_encoder: Reads tasks and other text, so that new wording works: a folder, or a hub id such as
            `sentence-transformers/all-MiniLM-L6-v2`. By default the policy takes only texts that it has learned from.

    Attributes:
        policy: What acts. It exists once the model has met an env or a checkpoint.
        steps: The steps that the model's run has taken.
        episodes: A row for each episode of the latest validation or test.
        is_blank: The weights come from no checkpoint and no earlier run.
        origin: Where the weights came from, if not from this run alone.
        trained_on: The episodes of each set of demonstrations that the weights have seen.
        episode_uses: Which episodes have trained, validated or been kept to test them, known by their content.
        bound_arguments: Those that give the weights their meaning without changing their shapes.
        live_arguments: The arguments whose attribute may be set during a fit. A change to any other is refused.
        image_model, text_model: What `pretrained` and `text_encoder` name, if anything.
        tunes_pretrained: That image model learns by default, and is not frozen.
        adapts_lr: `learn` moves the optimisers' rates itself, so no schedule does.
        eval_delay: The steps by which a `ChunkPolicy`'s predictions are late in validation and test.
        held_out_loss_ranks: A lower `val/loss` means a better policy, and so may choose `best.ckpt`.
        is_continuous: It takes only continuous actions, so with no env, recorded whole numbers are amounts.
        plays_games: It makes a `Lineup` for a game's spaces, and learns from each side's rollouts.
        run_parts: The submodules that belong to one run, and that weights from a checkpoint leave as they are.
    """

    policy: Policy
    bound_arguments: tuple[str, ...] = ()
    live_arguments = frozenset({"lr", "lr_schedule", "lr_warmup_steps", "gamma", "max_grad_norm"})
    adapts_lr = False
    tunes_pretrained = False
    eval_delay = 0
    held_out_loss_ranks = True
    is_continuous = False
    plays_games = False
    run_parts: tuple[str, ...] = ()
    __signature__ = arguments.WholeSignature()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, step in _SHARED_HOOKS.items():
            setattr(cls, name, _shared_hook(cls, name, *step))

    def __init__(
        self,
        *,
        lr: float = 3e-4,
        lr_schedule: Shape = "constant",
        lr_warmup_steps: int = 0,
        weight_decay: float = 0.0,
        gamma: float = DEFAULT_GAMMA,
        max_grad_norm: float | None = None,
        compile: bool | Literal["auto"] = "auto",
        pretrained: str | None = None,
        pretrained_lr_scale: float | None = None,
        text_encoder: str | None = None,
        **unknown: NoReturn,
    ) -> None:
        refuse_arguments(type(self), unknown)
        super().__init__()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Attribute '(encoder|activation)' is an instance of `nn.Module`")
            self.save_hyperparameters(logger=False)
        # Lightning drops from `hparams` what it cannot pickle, and its CLI adds names of its own.
        self.arguments = {name: value for name, value in self.hparams.items() if not name.startswith("_")}
        self.argument_names = outermost_argument_names(self)
        self.usual_arguments: dict[str, Any] = {}
        self.automatic_optimization = False
        self.lr = checks.positive("lr", lr)
        self.lr_schedule = check_shape("lr_schedule", lr_schedule)
        self.lr_warmup_steps = checks.count("lr_warmup_steps", lr_warmup_steps, 0)
        self.weight_decay = checks.number("weight_decay", weight_decay, 0)
        self.gamma = checks.fraction("gamma", gamma)
        self.max_grad_norm = None if max_grad_norm is None else checks.positive("max_grad_norm", max_grad_norm)
        self.compile_update = checks.one_of("compile", compile, ("auto", True, False))
        if pretrained_lr_scale is not None and not pretrained:
            raise ConfigError("pretrained_lr_scale would do nothing without pretrained. Leave it out.")
        self.image_model = (
            PretrainedImages(fspath(pretrained), pretrained_lr_scale, self.tunes_pretrained) if pretrained else None
        )
        self.text_model = text_encoder and fspath(text_encoder)
        self._precompute: Callable[[Tensors], Tensors] | None = None
        self.steps = 0
        self.updates: dict[str, Update] = {}
        self.episodes: list[Episode] = []
        self.held_out: list[Episode] = []
        self.is_blank = True
        self.origin: dict[str, Any] = {}
        self.trained_on: dict[str, list[int]] = {}
        self.episode_uses: Uses = {}

    def __setattr__(self, name: str, value: Any) -> None:
        """An env, a buffer or a logger may hold the model, and those run between any two rounds."""
        super().__setattr__(name, value)
        if not torch.compiler.is_compiling():
            look_again()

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
        """What `val/loss` averages over held-out demonstrations: a mean, or [batch]. By default, the first loss."""
        return next(iter(self.losses().values()))(batch)[0]

    def adapt_spaces(self, spaces: Spaces) -> Spaces:
        """The spaces to `build` for, if the algorithm stacks or normalises observations in a way of its own."""
        return spaces

    def initialize(self, demonstrations: Iterable[Tensors]) -> None:
        """Gets any demonstrations, less their images, as a run starts or resumes with new ones. See `is_blank`."""

    def illustrate(self) -> None:
        """Called after each validation, to log pictures."""

    def configure_optimizers(self) -> Any:
        """An optimiser, or a list with one for each of `losses`. By default Adam, over all the weights."""
        return self.adam(self)

    def clipped_apart(self) -> list[torch.nn.Parameter]:
        """Weights whose gradient is held to `max_grad_norm` apart from the rest of their optimiser's."""
        return []

    def transform_batch(self, batch: Tensors) -> Tensors:
        """Change each batch or rollout before `learn` reads it, as for a reward bonus or an augmentation."""
        return batch

    def learn(self, round: Round) -> None:
        """Make the round's updates. By default it calls each of `self.updates` on each batch."""
        for batch in round:
            for update in self.updates.values():
                update(batch)

    def updates_per_batch(self, rows: int) -> int:
        """How often `learn` updates per batch in rounds of `rows` steps."""
        return 1

    def compiling_pays(self, rows: int) -> bool:
        """Whether `auto` should compile a long run, whose rounds have `rows` steps."""
        return True

    def idle_arguments(self) -> dict[str, str]:
        """The arguments that do nothing in the built model, each with the reason. A new run refuses them."""
        return {}

    def advice(self) -> str:
        """What to try first when the run is no better than at step 0, if the algorithm has a suspicion."""
        return ""

    def batch_bytes(self, experience: Experience, num_envs: int) -> int:
        """The least that the networks hold for a batch."""
        rows = num_envs if isinstance(experience, Rollouts) else experience.batch_size
        return rows * (weighing.input_bytes(self.policy.spaces) + weighing.activation_bytes(self))

    def memory_needs(self, experience: Experience, num_envs: int) -> list[room.Need]:
        """What training will take on the model's device, beside the weights."""
        return memory.training_needs(self, self.batch_bytes(experience, num_envs))

    def default_to(self, **usual: Any) -> None:
        """Settle the arguments whose default depends on the spaces. Those that were None are saved as they now are."""
        self.usual_arguments |= usual
        for name, value in usual.items():
            if self.arguments.get(name, value) is None:
                self.arguments[name] = self.hparams[name] = value
                # Unless it was set by hand since.
                vars(self)[name] = value if vars(self)[name] in (0, "constant") else vars(self)[name]

    def adam(self, *owners: Owner, **settings: Any) -> Optimizer:
        """Fused Adam at `self.lr`, over the trainable parameters of the given modules."""
        if self.weight_decay and "weight_decay" not in settings:
            settings |= {"weight_decay": self.weight_decay, "decoupled_weight_decay": True}
        return torch.optim.Adam(_trainable(owners), **{"lr": self.lr, "fused": True, **settings})

    def rmsprop(self, *owners: Owner) -> Optimizer:
        return torch.optim.RMSprop(
            _trainable(owners), self.lr, alpha=0.99, eps=1e-5, weight_decay=self.weight_decay, foreach=True
        )

    # What the Trainer and the coordinator call.

    def build_for(self, spaces: Spaces) -> None:
        """`build`, unless the networks cannot fit."""
        if spaces.sides and not self.plays_games:
            team = "" if spaces.takes_turns else ", or leave out game and team_reward to train them as one team"
            raise ConfigError(f"{type(self).__name__} cannot learn a game, whose agents play apart. Use PPO{team}.")
        if self.text_model and not any(entry.kind == "text" for entry in spaces.observation.entries):
            raise ConfigError(
                "text_encoder would do nothing, since no text is observed. Leave it out, or have a dataset's only "
                "task observed with --data.demo_columns '{task: task}'."
            )
        memory.build_if_it_fits(self, spaces)
        self.policy.may_replay = self.compile_update is not False
        # Refuses a delay that is too long now, rather than at the first validation.
        with_delay(self.policy, self.eval_delay)

    def load_pretrained(self) -> None:
        """For a new model. A checkpoint holds all of this itself."""
        if self.image_model:
            self.image_model.load(self)
        if self.text_model:
            self.policy.texts.use(TextEncoder.fetch(self.text_model))

    def refuse_idle_arguments(self, buffer: Any = None) -> None:
        arguments.refuse_idle_arguments(self, buffer)

    def refuse_dead_code(self, optimizers: list[Optimizer]) -> None:
        refuse_unused_overrides(self)
        refuse_unheld_weights(self, optimizers)

    def prepare_to_train(self) -> None:
        # Only now, because Lightning warns of any module that starts a fit without dropout and batch statistics.
        set_target_modes(self)
        self._precompute = self.image_model.precompute(self) if self.image_model else None
        self._schedules = list(self.schedules().values())

    def schedules(self) -> dict[str, Schedule]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Schedule)}

    def follow_schedules(self, progress: float) -> float:
        """Move every `Schedule`, and return the share of the learning rate that applies now."""
        for schedule in self._schedules:
            schedule.move_to(progress)
        return self.lr_share(progress)

    def lr_share(self, progress: float) -> float:
        return remaining(self.lr_schedule, progress) * min(1, (self.steps + 1) / (self.lr_warmup_steps + 1))

    @property
    def has_changed_arguments(self) -> bool:
        return any(
            vars(self).get(name, given) != given
            for name, given in self.arguments.items()
            if name in self.live_arguments
        )

    @property
    def transforms_batches(self) -> bool:
        return getattr(self.transform_batch, "__func__", None) is not Algorithm.transform_batch

    def training_step(self, round: Round) -> None:
        is_overridden = type(self).training_step is not Algorithm.training_step
        coordinator, transforms = RunCoordinator.of(self.trainer), self.transforms_batches
        with undisturbed() if coordinator.runs_only_our_code() else nullcontext():
            for each in coordinator.rounds(self, round, alone=is_overridden):
                if transforms:
                    each.transform(self.transform_batch)
                if self._precompute:
                    each.transform(self._precompute)
                self.learn(each)

    def validation_step(self, episodes: list[Episode] | HeldOutEpisodes) -> None:
        if isinstance(episodes, HeldOutEpisodes):
            self.held_out += episodes.score(self.held_out_loss, self.device)
        else:
            self.episodes += episodes

    def test_step(self, episodes: list[Episode] | HeldOutEpisodes) -> None:
        Algorithm.validation_step(self, episodes)

    def call_own_hook(self, name: str, *args: Any) -> None:
        """What a subclass does in one of the shared hooks, without the coordinator's step."""
        getattr(type(self), name).own(self, *args)

    # Loading.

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
            map_location: Where to put the model: a device, or a dict or function as `torch.load` takes them.
            trust: Import and run the code that the checkpoint names, such as a user's encoder.
            overrides: Constructor arguments that replace the saved ones.
        """
        checkpoint = read_checkpoint(checkpoint_path)
        model = persistence.instantiate(cls, checkpoint, trust, overrides)
        model._take_weights(checkpoint)
        # Every checkpoint is read to the CPU, so torch is asked where it would put a tensor from there.
        torch.save(torch.zeros(1, device="cpu"), probe := io.BytesIO())
        return model.to(torch.load(io.BytesIO(probe.getvalue()), map_location, weights_only=True).device)

    @staticmethod
    def policy_in(checkpoint: dict[str, Any], trust: bool, mend: str) -> Policy:
        """The policy of any algorithm's checkpoint, which is left as it is. `mend` says how to trust it."""
        with randomness.forked(torch.device("cpu")):
            model = persistence.instantiate(Algorithm, checkpoint, trust, {}, mend)  # type: ignore[type-abstract]
            model._take_weights(copy.deepcopy(checkpoint))
        return model.policy

    def load_weights(self, ckpt_path: str | PathLike[str]) -> None:
        """Take a checkpoint's networks and observation statistics, to fine-tune them in a new run."""
        self._take_weights(read_checkpoint(ckpt_path))

    def _take_weights(self, checkpoint: dict[str, Any]) -> None:
        if self.image_model:
            self.image_model.recall(checkpoint)
        with randomness.forked(torch.device("cpu")):
            self.build_for(Spaces.rebuild(checkpoint[KEY]["spaces"]))
            self.call_own_hook("configure_model")
        # A model that 0.1.0 logged to MLflow has none of the keys that a subclass saved.
        if "global_step" in checkpoint:
            self.call_own_hook("on_load_checkpoint", checkpoint)
        weights.load_for_new_run(self, checkpoint)
        persistence.restore_history(self, checkpoint)
        self.policy.reward_unit.look_again()
