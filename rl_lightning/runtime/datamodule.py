"""The DataModule: the arguments that say what a run learns from and is judged on, and the Trainer's loaders."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Literal, NoReturn

from lightning import LightningDataModule, Trainer

from rl_lightning import checks
from rl_lightning.data.buffers import ReplayBuffer
from rl_lightning.data.demonstrations.cameras import Augmentation
from rl_lightning.data.demonstrations.source import HELD_OUT_SHARE, Demonstrations
from rl_lightning.data.episodes import REDUCTIONS, Episodes
from rl_lightning.data.evaluation import Joined
from rl_lightning.envs.arguments import overlaid
from rl_lightning.envs.base import Envs
from rl_lightning.envs.games.settings import Game
from rl_lightning.envs.images import check_size
from rl_lightning.envs.layers import declared
from rl_lightning.envs.making import EnvRecipe
from rl_lightning.envs.relative import Relative
from rl_lightning.envs.spaces import Normalization, Spaces
from rl_lightning.envs.tasks import TASKS
from rl_lightning.errors import ConfigError
from rl_lightning.masking import refuse_masked
from rl_lightning.runtime.coordinator import RunCoordinator
from rl_lightning.runtime.evaluations import Evaluations
from rl_lightning.runtime.rounds import Rounds
from rl_lightning.runtime.seating import Seating
from rl_lightning.runtime.stage_envs import ENV_TIMEOUT, StageEnvs
from rl_lightning.runtime.supply import Supply
from rl_lightning.sb3_names import refuse_arguments

MAX_ENVS = 65_536
MAX_WORKERS = 512
MAX_FRAME_STACK = 256
MAX_EPISODES = 1_000_000
_VALIDATIONS_PER_RUN = 10
_EVAL_MAX_STEPS = 30_000


class EnvDataModule(LightningDataModule):
    """Feeds an algorithm from an environment or from demonstrations, and evaluates it on separate ones.

    Args:
        env: A built-in task, a Gymnasium id, a callable, or `module:name` for a callable or an id of that module.
            A callable returns an env, a vector env, a robot simulator or a PettingZoo env. `envpool/ID` is
            EnvPool's, and `openspiel/NAME` OpenSpiel's. Demonstrations need none.
        total_steps: The run's length: decisions, summed over envs and ranks. The last round is finished. An update
            on demonstrations alone counts as one.
        num_envs: Training envs per rank. By default one for each worker, or as many as a vector env has. A callable
            with an argument of this name is given it.
        num_env_workers: Processes to spread each rank's envs over. Results are the same for any number.
        env_timeout: Seconds that one call to an env may take before it is reported as hung. The default applies
            only to workers.
        env_kwargs: Passed to `gymnasium.make`, or to the callable.
        wrappers: Applied in order. Each is an import path, `{class_path, init_args}` or a callable.
        native_vector: Make the id's own vectorised implementation, rather than `num_envs` single envs.
        multi_agent: Whether Tuple spaces have an entry per agent. By default they do if the env has `n_agents`.
        team_reward: Whether a team earns the `sum` or the `mean` of its agents' rewards, or each agent its `own`.
            By default a game's agents earn their own, and others the sum, unless their rewards cancel.
        game: Sides, frozen players, opponents and a pool, for agents that take turns or have their own rewards.
        use_global_state: Record a team env's `state()`. Without it, the agents' observations stand in.
        atari: Standard Atari preprocessing: no-op starts, FIRE as a life begins, 4 frames a step, grey, 84×84. It
            also makes `frame_stack` default to 4 and `clip_rewards` to true.
        action_repeat: Apply each action this many times.
        frame_stack: Show the policy this many observations at once. Each is still stored once.
        image_size: Resize every image, of the env and of demonstrations, to this [height, width]. The policy then
            takes frames of any size.
        drop_observations: Dotted keys of observation entries to ignore.
        relative: Learn actions or observations as offsets from an observation key, or frames as differences.
        normalize_observations: Standardise vector observations by running statistics, kept with the policy. `auto`
            does so for the values that are far from unit scale. `{KEY: false}` exempts an entry from that.
            `unclipped` divides by the deviation plus 0.01, and cuts nothing.
        normalize_rewards: Learn from rewards scaled by the running deviation of the return. `auto` divides them by
            their typical size, and only if that is far from 1.
        clip_rewards: Learn from the sign of each reward. Reported returns are always raw.
        buffer: The replay buffer of an off-policy algorithm. Each has a default.
        replay_on_resume: On resume, bring envs back mid-episode by replaying their actions, for as long as they
            answer as they did.
        demonstrations: A Diffusion Policy zarr, a LeRobot dataset or its hub id, a Minari dataset, robomimic's HDF5,
            or a log as npz, HDF5, CSV, TSV or parquet. Or a list of them, each a path or a mapping of `path` and any
            of `weight`, `name`, `columns`, `episodes`, `task` and `fps`.
        offline_steps: Updates on demonstrations alone that an off-policy algorithm starts with.
        demo_ratio: The share of each later batch that is demonstrations. By default half, or none with
            `demo_prefill`.
        demo_prefill: Put the demonstrations into the replay buffer before the first step.
        demo_episodes: Use only some: a count of the first ones, a list of numbers, ranges such as `0-49,60`, or a
            name, such as robomimic's `train`.
        demo_columns: The recorded column for an observation key, `action` or `reward`, where the names differ.
            A list of columns is joined. With no env, the policy observes just the keys named here.
        demo_val_fraction: The share of episodes held out for `val/loss`. By default a tenth, or none with an env.
        demo_test_fraction: The share held out for `test/loss`. By default another tenth, or none with an env.
        demo_shift: Move each sample's images by up to this many pixels.
        demo_jitter: Change their brightness, contrast and colour by up to this share.
        demo_cache_gb: Memory for decoded images, per rank.
        num_workers: Processes per rank that prepare batches of demonstrations. By default 2 for images on Linux.
        eval_env: The env for validation and test, if it is not `env`. With demonstrations and no `env`, nothing is
            collected.
        eval_env_kwargs: Its arguments. Without `eval_env`, they are laid over `env_kwargs`, nested ones too.
        eval_wrappers: Its wrappers, if they are not `wrappers`.
        num_eval_envs: Evaluation envs per rank. By default no more than there are training envs.
        eval_deterministic: Evaluate the best action, rather than explore as in training. By default it does, except
            in a game that hides information.
        eval_max_steps: Cut an evaluation episode here, and mark it. The default gives way to an env's own limit.
        val_every: Steps between validations. By default a tenth of the run; 0 builds no second env.
        val_episodes: Episodes per validation, always with the same seeds.
        test_episodes: Episodes per test, with seeds that neither training nor validation uses.
        info_metrics: Keys of `info` to report, each with its reduction over an episode: sum, mean, min, max
            or last.
        seed: Seeds envs and sampling. By default, the run's seed.
    """

    spaces: Spaces

    def __init__(
        self,
        env: str | Callable[..., Any] | None = None,
        *,
        total_steps: int = 100_000,
        num_envs: int | None = None,
        num_env_workers: int = 0,
        env_timeout: float = ENV_TIMEOUT,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: list[Any] | None = None,
        native_vector: bool = False,
        multi_agent: bool | None = None,
        team_reward: Literal["sum", "mean", "own"] | None = None,
        game: Game | None = None,
        use_global_state: bool = True,
        atari: bool = False,
        action_repeat: int = 1,
        frame_stack: int | None = None,
        image_size: list[int] | None = None,
        drop_observations: list[str] | None = None,
        relative: Relative | None = None,
        normalize_observations: Normalization = "auto",
        normalize_rewards: bool | Literal["auto"] = "auto",
        clip_rewards: bool | None = None,
        buffer: ReplayBuffer | None = None,
        replay_on_resume: bool = True,
        # The command line's parser takes the first type that fits, and anything fits a PathLike.
        demonstrations: str | list[str | dict[str, Any] | PathLike[str]] | PathLike[str] | None = None,
        offline_steps: int = 0,
        demo_ratio: float | None = None,
        demo_prefill: bool = False,
        demo_episodes: int | str | list[int] | None = None,
        demo_columns: dict[str, bool | int | str | list[str]] | None = None,
        demo_val_fraction: float | None = None,
        demo_test_fraction: float | None = None,
        demo_shift: int = 0,
        demo_jitter: float = 0.0,
        demo_cache_gb: float = 2.0,
        num_workers: int | None = None,
        eval_env: str | Callable[..., Any] | None = None,
        eval_env_kwargs: dict[str, Any] | None = None,
        eval_wrappers: list[Any] | None = None,
        num_eval_envs: int | None = None,
        eval_deterministic: bool | None = None,
        eval_max_steps: int = _EVAL_MAX_STEPS,
        val_every: int | None = None,
        val_episodes: int = 10,
        test_episodes: int = 100,
        info_metrics: dict[str, str] | None = None,
        seed: int | None = None,
        **unknown: NoReturn,
    ) -> None:
        self.arguments = {key: value for key, value in locals().items() if key not in ("self", "__class__", "unknown")}
        refuse_arguments(type(self), unknown)
        super().__init__()
        refuse_masked(self.arguments, "data")
        if env is None and demonstrations is None:
            raise ConfigError("env is missing. Name one, such as CartPole-v1, or give demonstrations alone.")
        if env is None and eval_env is not None and env_kwargs:
            raise ConfigError("env_kwargs is for env, and there is only an eval_env. Use eval_env_kwargs.")
        for name, value in (("env", env), ("eval_env", eval_env)):
            if value is not None and not isinstance(value, str) and not callable(value):
                raise ConfigError(f"{name} must be an id or a callable that makes an env, such as `lambda: MyEnv()`.")
        self.total_steps = checks.count("total_steps", total_steps, 0)
        self.num_envs = _optional_count("num_envs", num_envs, 1, MAX_ENVS)
        self.num_env_workers = checks.count("num_env_workers", num_env_workers, 0, MAX_WORKERS)
        self.env_timeout = checks.positive("env_timeout", env_timeout)
        # Each worker's CUDA_VISIBLE_DEVICES, which `Resources` sets.
        self.worker_devices: list[str] | None = None
        self.acting_threads: int | None = None
        self.frame_stack = _optional_count("frame_stack", frame_stack, 1, MAX_FRAME_STACK) or (4 if atari else 1)
        self.image_size = check_size(image_size)
        self.drop_observations = drop_observations or []
        self.relative = Relative.of(relative)
        self.arguments["relative"] = self.relative.describe()
        self.game, self.seating = (game := Game.of(game)), Seating(game)
        self.arguments["game"] = self.seating.config
        by_key = normalize_observations if isinstance(normalize_observations, dict) else None
        for key, wanted in (by_key or {}).items():
            checks.one_of(f"normalize_observations.{key}", wanted, (True, False))
        self.normalize_observations = _mode("normalize_observations", normalize_observations, by_key, "unclipped")
        self.normalize_rewards = _mode("normalize_rewards", normalize_rewards)
        self.clip_rewards = atari if clip_rewards is None else clip_rewards
        self.buffer, self.replay_on_resume = buffer, replay_on_resume
        self.num_eval_envs = _optional_count("num_eval_envs", num_eval_envs, 1, MAX_ENVS)
        self.eval_deterministic = eval_deterministic
        self.eval_max_steps = checks.count("eval_max_steps", eval_max_steps)
        self.val_every = _optional_count("val_every", val_every, 0)
        self.val_episodes = checks.count("val_episodes", val_episodes, maximum=MAX_EPISODES)
        self.test_episodes = checks.count("test_episodes", test_episodes, maximum=MAX_EPISODES)
        self.info_metrics = info_metrics or {}
        for key, reduction in self.info_metrics.items():
            checks.one_of(f"info_metrics.{key}", reduction, REDUCTIONS)
            if key in ("return", "return_std", "length", "loss", "dataset", "episode", "seed"):
                raise ConfigError(f"info_metrics cannot use the name {key!r}, which is taken. Rename it in the env.")
        self.seed = _optional_count("seed", seed, 0)

        self.has_training_env, played = env is not None, eval_env if env is None else env
        self.has_env = played is not None
        usual_share = 0.0 if self.has_env or val_every == 0 else HELD_OUT_SHARE
        self.demonstrations = Demonstrations(
            task=played if isinstance(played, str) and played in TASKS else None,
            given=demonstrations,
            offline_steps=offline_steps,
            ratio=demo_ratio,
            prefill=demo_prefill,
            episodes=demo_episodes,
            columns=demo_columns or {},
            val_fraction=usual_share if demo_val_fraction is None else demo_val_fraction,
            test_fraction=0.0 if self.has_env and demo_test_fraction is None else demo_test_fraction,
            augmentation=Augmentation(demo_shift, demo_jitter),
            cache_gb=demo_cache_gb,
            num_workers=_optional_count("num_workers", num_workers, 0, MAX_WORKERS),
        )
        recipe = EnvRecipe(
            env=env or "",
            kwargs=env_kwargs or {},
            wrappers=wrappers or (),
            atari=atari,
            action_repeat=checks.count("action_repeat", action_repeat),
            native_vector=native_vector,
            multi_agent=multi_agent,
            team_reward=team_reward and checks.one_of("team_reward", team_reward, ("sum", "mean", "own")),
            is_game=bool(game.describe()),
            use_global_state=use_global_state,
            drop=self.drop_observations,
            image_size=self.image_size,
        )
        eval_recipe = replace(
            recipe,
            env=eval_env or recipe.env,
            kwargs=overlaid({} if eval_env else recipe.kwargs, eval_env_kwargs or {}),
            wrappers=recipe.wrappers if eval_wrappers is None else eval_wrappers,
        )
        self.stage_envs = StageEnvs(self, recipe if self.has_training_env else eval_recipe, eval_recipe)
        self.demonstrations.env_limit = self.stage_envs.recipe.time_limit
        self.supply, self.evaluations = Supply(self), Evaluations(self)

    @property
    def trainer(self) -> Any:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        self._trainer = trainer
        if trainer is not None:
            RunCoordinator.attach(trainer, self)

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Lightning's own would import and call whatever wrappers the file names."""
        raise ConfigError("Make the EnvDataModule yourself, and pass ckpt_path to the Trainer, which restores it.")

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of this rank's training envs, or read an attribute, and return each env's result."""
        return self.supply.journal.call(name, *args, **kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of this rank's training envs. A resumed run remembers it."""
        self.supply.journal.set_attr(name, value)

    def open_envs(self) -> Envs:
        """Envs like the training ones, for use outside a Trainer. The caller closes them."""
        return self.stage_envs.like_training()

    @property
    def training_episodes(self) -> Episodes | None:
        return collector.episodes if (collector := self.supply.collector) else None

    @property
    def recent_return(self) -> float | None:
        """The mean return of this rank's latest training episodes."""
        return self.training_episodes.recent_return if self.training_episodes else None

    @property
    def validation_interval(self) -> int:
        """Steps between validations, or 0 for none."""
        if not (self.has_env or self.demonstrations.val_fraction):
            return 0
        usual = max(1, self.stage_envs.fewest_steps_between, self.total_steps // _VALIDATIONS_PER_RUN)
        return usual if self.val_every is None else self.val_every

    def episode_limit(self, envs: Envs) -> int:
        own_limit = envs.ask(declared).time_limit + 1 if self.eval_max_steps == _EVAL_MAX_STEPS else 0
        return max(self.eval_max_steps, own_limit)

    # The spaces that a policy is built for.

    def observe_as(self, trained: Spaces | None, is_continuous: bool = False) -> None:
        """With no env, take `spaces` from the demonstrations. A trained policy keeps the columns that it observes."""
        if not self.has_env:
            recorded = self.demonstrations.spaces(self.drop_observations, self.image_size, trained, is_continuous)
            self.spaces = self.prepared(replace(recorded, from_logs=True), recorded.masked)

    def spaces_of(self, envs: Envs, seed: int = 0) -> Spaces:
        """It resets them, since only an observation tells whether they give masks."""
        return self.prepared(envs.spaces, masked="action_mask" in envs.reset([seed] * envs.num_envs))

    def prepared(self, spaces: Spaces, masked: bool) -> Spaces:
        """An env's or a dataset's spaces, as a policy is built for them."""
        spaces = replace(
            spaces,
            masked=masked,
            frame_stack=self.frame_stack,
            normalize_observations=self.normalize_observations,
            image_size=self.image_size,
        )
        if spaces.team and spaces.sides:
            spaces = replace(spaces, sides=self.game.sides_of(spaces.team))
        elif self.game.describe() or self.stage_envs.recipe.team_reward == "own":
            raise ConfigError("game and team_reward own are for several agents, and this env has one. Leave them out.")
        spaces.check_normalization()
        return spaces.relative_to(self.relative)

    # What the Trainer calls.

    def train_dataloader(self) -> Rounds:
        coordinator = RunCoordinator.of(self.trainer)
        check_losses = partial(coordinator.check_losses, self.trainer.lightning_module)
        return Rounds(self.supply.feed, coordinator.clock, coordinator.before_first_round, check_losses)

    def val_dataloader(self) -> Joined:
        return self.evaluations.loader("val", self.val_episodes)

    def test_dataloader(self) -> Joined:
        return self.evaluations.loader("test", self.test_episodes)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """A round puts each of its batches on the device as it is sampled."""
        return batch


def _mode(name: str, value: Any, by_key: dict[str, bool] | None = None, *others: str) -> Any:
    if by_key is not None:
        return {str(key): bool(wanted) for key, wanted in by_key.items()} or "auto"
    return value if isinstance(checks.one_of(name, value, ("auto", True, False, *others)), str) else bool(value)


def _optional_count(name: str, value: int | None, minimum: int, maximum: int | None = None) -> int | None:
    return None if value is None else checks.count(name, value, minimum, maximum)
