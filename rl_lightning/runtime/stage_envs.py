"""The envs that an `EnvDataModule` holds open while the Trainer fits, validates or tests."""

import logging
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rl_lightning import ranks
from rl_lightning.envs.base import Envs
from rl_lightning.envs.layers import bare_ids, declared
from rl_lightning.envs.making import EnvRecipe, start_envs
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.workers import WorkerPool
from rl_lightning.envs.wrappers import set_timeout
from rl_lightning.errors import ConfigError, RLLightningError, first_line

if TYPE_CHECKING:
    from rl_lightning.runtime.datamodule import EnvDataModule

log = logging.getLogger(__name__)

ENV_TIMEOUT = 300.0
# A validation that borrows the training envs cuts their episodes, and takes as long as one.
_EPISODES_BETWEEN_LOANS = 5


class StageEnvs:
    """It reads the numbers of envs and workers from `data` as it starts them, since `Resources` may change those.

    Attributes:
        training, evaluating: None unless they are open. They are the same where a simulator allows no second copy.
        fewest_steps_between: How many steps two validations should be apart at least.
    """

    def __init__(self, data: "EnvDataModule", recipe: EnvRecipe, eval_recipe: EnvRecipe) -> None:
        self._data, self.recipe, self.eval_recipe = data, recipe, eval_recipe
        self.training: Envs | None = None
        self.evaluating: Envs | None = None
        self.fewest_steps_between = 0
        self._closed_identities: dict[str, dict[str, Any]] = {}

    @property
    def identities(self) -> dict[str, dict[str, Any]]:
        """What the `train` and the `eval` envs are, as far as they are open."""
        opened = {"train": self.training, "eval": self.evaluating}
        return self._closed_identities | {role: envs.identity for role, envs in opened.items() if envs}

    def name(self, identity: dict[str, Any]) -> str:
        """The name that the env was asked for by, or else the one in its `identity`."""
        return self.recipe.env if isinstance(self.recipe.env, str) else identity["name"]

    @property
    def is_singular(self) -> bool:
        return self.evaluating is not None and (self.evaluating is self.training or self.evaluating.is_singular)

    def like_training(self) -> Envs:
        """For use outside a Trainer. The caller closes them."""
        return self._start(self.recipe, self._data.num_envs or self._data.num_env_workers or None)

    def like_evaluation(self, count: int | None = None) -> Envs:
        """Likewise, by default with one env."""
        return self._start(self.eval_recipe, count or (self._data.num_envs and 1))

    def _start(self, recipe: EnvRecipe, count: int | None) -> Envs:
        """With no `count` there is one env, or as many as a batch of them has by itself."""
        data = self._data
        if workers := min(data.num_env_workers, count or 1):
            devices = data.worker_devices and data.worker_devices[:workers]
            pool = WorkerPool(recipe, count or 1, workers, data.drop_observations, data.env_timeout, devices)
            pool.acting_threads = data.acting_threads
            return pool
        envs = start_envs(recipe, count, data.drop_observations)
        # A timer costs as much as a quick env's step.
        if data.env_timeout != ENV_TIMEOUT:
            envs.ask_all(set_timeout, data.env_timeout)
        return envs

    def open_training(self) -> Envs:
        trainer, wanted = self._data.trainer, self._data.num_envs
        self.recipe = replace(self.recipe, purpose=f"rank {trainer.global_rank}")
        envs = self.training = self.like_training()
        if wanted not in (None, envs.num_envs):
            raise ConfigError(
                f"num_envs is {wanted}, but the vector env has {envs.num_envs}. Leave it out, or "
                "give the env's callable a num_envs argument."
            )
        if envs.device and envs.device.type != "cpu" and envs.device != trainer.strategy.root_device:
            raise ConfigError(
                f"The env's tensors are on {envs.device}, but the model trains on {trainer.strategy.root_device}. Give "
                "the env the device 'cuda', which is each rank's own, and the run a GPU with --resources.num_gpus 1."
            )
        return envs

    def open_evaluation(self, stage: str, episodes: int) -> Envs:
        data, simulator = self._data, self.training if self.training and self.training.device else None
        most = simulator.num_envs if simulator else data.num_envs or data.num_env_workers
        count = data.num_eval_envs or min(most, math.ceil(episodes / data.trainer.world_size)) or None
        self.eval_recipe = replace(self.eval_recipe, purpose="test" if stage == "test" else "val")
        self.evaluating = self._second_or_same(simulator, count) if simulator else self._start(self.eval_recipe, count)
        # The ranks validate together, even if only one of them had no room for a second simulator.
        if simulator and ranks.total(self.evaluating is simulator):
            steps = simulator.ask(declared).time_limit * simulator.num_envs * data.trainer.world_size
            self.fewest_steps_between = _EPISODES_BETWEEN_LOANS * steps
        return self.evaluating

    def _second_or_same(self, simulator: Envs, count: int | None) -> Envs:
        is_alike = replace(self.eval_recipe, purpose=self.recipe.purpose) == self.recipe
        cause = "it allows one simulation in a process"
        if not simulator.is_singular:
            try:
                if (second := self._start(self.eval_recipe, count)).ask(bare_ids) != simulator.ask(bare_ids):
                    return second
                cause = "its callable returned the same one again"
            except Exception as error:
                if isinstance(error, RLLightningError) or not is_alike:
                    raise
                cause = f"making a second one failed ({type(error).__name__}: {first_line(error)})"
        if not is_alike:
            raise ConfigError(
                f"Validation cannot have a simulator of its own, since {cause}. Leave out eval_env, eval_env_kwargs "
                "and eval_wrappers, or set val_every to 0 and test afterwards."
            )
        log.warning(f"Validation borrows the training envs, since {cause}. Each one cuts their open episodes short.")
        return simulator

    def refuse_shared(self, training: Envs | None, evaluating: Envs | None) -> None:
        if training and evaluating and training is not evaluating and not self._data.num_env_workers:
            train, evaluation = (set().union(*envs.ask_all(bare_ids)) for envs in (training, evaluating))
            if train & evaluation:
                raise ConfigError(
                    "Training and validation were given the same env object, so each would break into the other's "
                    "episodes. Make a new env at each call, or set val_every to 0 and test afterwards."
                )

    def close_training(self) -> None:
        envs, self.training = self.training, None
        if envs:
            self._closed_identities = {"train": envs.identity}
            if envs is not self.evaluating:
                envs.close()

    def close(self) -> None:
        opened = dict.fromkeys((self.training, self.evaluating))
        self.training = self.evaluating = None
        self.fewest_steps_between = 0
        for envs in filter(None, opened):
            envs.close()


def check_evaluation_envs(trained: Spaces, envs: Envs) -> None:
    if difference := trained.difference(envs.spaces, acting=True):
        raise ConfigError(f"The training and evaluation envs differ in their {difference}. Make them agree.")
