"""Records a policy's episodes as a Minari dataset."""

from collections.abc import Callable
from contextlib import closing, suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning import checks, randomness
from rl_lightning.data.collector import Collector
from rl_lightning.data.columns import concatenate, select
from rl_lightning.data.demonstrations.recording import require
from rl_lightning.data.demonstrations.writer import DatasetWriter
from rl_lightning.data.overlap import Decision
from rl_lightning.envs import trees
from rl_lightning.envs.base import Envs, Step
from rl_lightning.envs.observations import Columns
from rl_lightning.errors import ConfigError, EnvError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy
from rl_lightning.policies.baselines import PolicySpec, name_of_policy, policy_for, resolve_policy

if TYPE_CHECKING:
    from rl_lightning.runtime.datamodule import EnvDataModule


class _Script(Policy):
    """Asks each env for its `scripted_action()`."""

    def __init__(self, envs: Envs) -> None:
        super().__init__(envs.spaces)
        self._envs = envs

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        try:
            actions = self._envs.call("scripted_action")[1]
        except (AttributeError, ConfigError, EnvError) as error:
            raise ConfigError(
                f"A scripted recording calls the env's scripted_action(), which failed: {error}"
            ) from None
        paths = [path for path, _ in trees.leaves(self.spaces.action.space)]
        leaves = [np.stack([trees.at(action, path) for action in actions]) for path in paths]
        return torch.from_numpy(self.spaces.action.encode(leaves)), memory


class _Shaken(Policy):
    """Another policy, with Gaussian noise on its continuous actions."""

    def __init__(self, policy: Policy, noise: float) -> None:
        super().__init__(policy.spaces)
        self.policy, self.noise, self.like = policy, noise, policy.like
        self.env_setup, self.texts, self.targets = policy.env_setup, policy.texts, policy.targets

    def initial_memory(self, count: int) -> Tensors:
        return self.policy.initial_memory(count)

    def forward(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        action, memory = self.policy(observation, memory, deterministic)
        noise = self.noise * torch.randn_like(action)
        noise[:, : len(self.spaces.action.sizes)] = 0
        return action + noise, memory


class _Finished(Exception):
    pass


class _Recorder(Collector):
    """Hands on each episode's rows as it ends: before its env is reset, which may fail.

    Every env plays its share, so that short episodes are not favoured.
    """

    def __init__(self, envs: Envs, seed: int, episodes: int, max_steps: int, write: Callable[[Columns], None]) -> None:
        super().__init__(envs, lambda env, episode: randomness.episode_seed(seed, "train", -1, env, episode))
        self._max_steps, self._write = max_steps, write
        self._left = np.array([len(range(env, episodes, envs.num_envs)) for env in range(envs.num_envs)])
        self._open: list[list[Columns]] = [[] for _ in self._left]
        self._is_playing = self._left > 0

    def step(self, *args: Any, **kwargs: Any) -> tuple[Decision, Step]:
        seen = self.observation
        (chosen, sent), step = super().step(*args, **kwargs)
        outcome = {"action": sent, "reward": step.reward.astype(np.float32)}
        outcome |= {"terminated": step.terminated, "truncated": step.truncated}
        over = step.terminated | step.truncated
        for env in np.flatnonzero(self._is_playing).tolist():
            rows, own = self._open[env], np.array([env])
            rows.append(select(seen | outcome, own))
            if over[env]:
                final = select(step.observation, own) | {name: np.zeros_like(rows[-1][name]) for name in outcome}
                self._write(concatenate([*rows, final]))
                self._left[env], self._open[env] = self._left[env] - 1, []
        if not self._left.any():
            raise _Finished
        if max(map(len, self._open)) > self._max_steps:
            raise ConfigError(f"An episode has not ended after {self._max_steps:,} steps. Give the env a time limit.")
        self._is_playing = (self._left > 0) & ~(over & self.envs.restarts_on_step)
        return (chosen, sent), step


def collect(
    data: "EnvDataModule",
    policy: PolicySpec,
    output: str | PathLike[str],
    episodes: int = 100,
    *,
    noise: float = 0.0,
    deterministic: bool = True,
    seed: int = 0,
) -> list[float]:
    """Write whole episodes to a new folder, and return their returns. No validation or test uses their seeds.

    Args:
        data: Its env, wrappers, `num_envs` and workers are used.
        policy: A policy, `random`, any callable from observation to action, or `scripted` for the env's own
            `scripted_action()`. The dataset says which it was.
        output: The dataset's folder. If the recording ends early, it holds the episodes that were whole.
        episodes: How many.
        noise: The deviation of noise on continuous actions, as a share of half their range.
        deterministic: Take the best actions, rather than explore as in training.
        seed: Seeds the envs and the noise.
    """
    output = Path(output).expanduser()
    episodes, noise = checks.count("episodes", episodes), checks.number("noise", noise, 0)
    if output.exists():
        raise ConfigError(f"{output} exists already. Choose a new folder, so that nothing is overwritten.")
    if not data.has_env:
        raise ConfigError("Collecting needs an env. Add --data.env.")
    require("minari")
    require("h5py")
    is_scripted = isinstance(policy, str) and policy == "scripted"
    resolved, label = None if is_scripted else resolve_policy(policy), name_of_policy(policy)
    with closing(data.open_envs()) as envs, randomness.forked(torch.device("cpu")):
        if envs.spaces.sides:
            raise ConfigError(
                "collect cannot record a game, since a dataset has one reward for each step and its agents each have "
                "their own. rollout gives a game's episodes in Python."
            )
        envs.require_final_observations("A dataset")
        player = _Script(envs) if is_scripted else policy_for(envs.spaces, resolved)
        if noise and len(player.spaces.env_action.unbounded) > len(envs.spaces.action.unbounded):
            raise ConfigError("noise is a share of the policy's range, and it learned without bounds. Leave noise out.")
        randomness.seed_globals(seed)
        description = f"Episodes of a {label} policy with action noise {noise:g}, recorded by rl-lightning."
        with DatasetWriter(output, envs.spaces, {"algorithm_name": label, "description": description}) as writer:
            recorder = _Recorder(envs, seed, episodes, data.eval_max_steps, writer.add)
            recorder.attach(_Shaken(player, noise))
            recorder.reset()
            with suppress(_Finished):
                while True:
                    recorder.collect(1, deterministic=deterministic)
    return writer.returns
