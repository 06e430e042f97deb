"""Records a policy's episodes as a Minari dataset."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from rl_lightning import checks, randomness
from rl_lightning.data.collector import Collector, concatenate, select
from rl_lightning.data.demonstrations.recording import require
from rl_lightning.envs import trees
from rl_lightning.envs.base import Envs
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError, EnvError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy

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

    def initial_memory(self, count: int) -> Tensors:
        return self.policy.initial_memory(count)

    def forward(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        action, memory = self.policy(observation, memory, deterministic)
        noise = self.noise * torch.randn_like(action)
        noise[:, : len(self.spaces.action.sizes)] = 0
        return action + noise, memory


def collect(
    data: "EnvDataModule",
    policy: Policy | Literal["scripted"],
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
        policy: A policy, or `scripted` for the env's own `scripted_action()`. The dataset says which it was.
        output: The dataset's folder. It appears once it is complete.
        episodes: How many.
        noise: The deviation of noise on continuous actions, as a share of half their range.
        deterministic: Take the best actions, rather than explore as in training.
        seed: Seeds the envs and the noise.
    """
    minari, output = require("minari"), Path(output).expanduser()
    episodes, noise = checks.count("episodes", episodes), checks.number("noise", noise, 0)
    if output.exists():
        raise ConfigError(f"{output} exists already. Choose a new folder, so that nothing is overwritten.")
    if not data.has_env:
        raise ConfigError("Collecting needs an env. Add --data.env.")
    require("h5py")
    label = "scripted" if isinstance(policy, str) else type(policy).__name__
    with closing(data.open_envs()) as envs, randomness.forked(torch.device("cpu")), _folder(output) as folder:
        if isinstance(policy, str):
            checks.one_of("policy", policy, ["scripted"])
            policy = _Script(envs)
        elif difference := policy.spaces.difference(envs.spaces):
            raise ConfigError(
                f"The policy and the env differ in their {difference}. Use the env that it was built for."
            )
        randomness.seed_globals(seed)
        spaces = envs.spaces.observation.space, envs.spaces.action.space
        storage = minari.dataset.minari_storage.MinariStorage.new(folder / "data", *spaces, jpeg_encoding=False)
        name = re.sub(r"[^\w-]", "_", re.sub(r"-v\d+$", "", output.name), flags=re.ASCII)
        storage.update_metadata(
            {
                "dataset_id": name + (output.name[len(name) :] or "-v0"),
                "algorithm_name": label,
                "description": f"Episodes of a {label} policy with action noise {noise:g}, recorded by rl-lightning.",
                "minari_version": minari.__version__,
            }
        )
        collector = Collector(envs, lambda env, episode: randomness.episode_seed(seed, "train", -1, env, episode))
        collector.attach(_Shaken(policy, noise))
        returns = []
        for rows in _play(collector, episodes, deterministic, data.eval_max_steps):
            storage.update_episodes([minari.data_collector.EpisodeBuffer(**_as_recorded(rows, envs.spaces))])
            returns.append(float(rows["reward"].sum()))
    return returns


@contextmanager
def _folder(output: Path) -> Iterator[Path]:
    """A hidden folder that takes the name of `output` if all goes well. Minari fails on a relative path."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent)
    except OSError as error:
        raise ConfigError(f"Cannot write to {output}: {error.strerror}. Choose another folder.") from None
    with scratch:
        folder = Path(scratch.name, "dataset").resolve()
        folder.mkdir()
        yield folder
        folder.rename(output)


def _play(collector: Collector, episodes: int, deterministic: bool, max_steps: int) -> Iterator[Columns]:
    """Each episode's rows. Every env plays its share, so that short episodes are not favoured."""
    count = collector.envs.num_envs
    left = [len(range(env, episodes, count)) for env in range(count)]
    open_rows: list[list[Columns]] = [[] for _ in left]
    collector.reset()
    while any(left):
        rows = collector.collect(1, deterministic=deterministic)
        for index, env in enumerate(rows["env"].tolist()):
            if left[env]:
                open_rows[env].append(select(rows, np.array([index])))
                if not rows["valid"][index]:
                    yield concatenate(open_rows[env])
                    left[env], open_rows[env] = left[env] - 1, []
                elif len(open_rows[env]) > max_steps:
                    raise ConfigError(f"An episode has not ended after {max_steps:,} steps. Give the env a time limit.")


def _as_recorded(rows: Columns, spaces: Spaces) -> dict[str, Any]:
    return {
        "observations": spaces.observation.decode_batch(rows),
        "actions": spaces.action.decode_batch(rows["action"][:-1]),
        "rewards": rows["reward"][:-1],
        "terminations": rows["terminated"][:-1],
        "truncations": rows["truncated"][:-1],
        "infos": {"action_mask": rows["action_mask"]} if "action_mask" in rows else {},
    }
