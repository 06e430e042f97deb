"""A few seconds of random actions in an env, collected as a run would collect them."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning import randomness
from rl_lightning.data.collector import Collector
from rl_lightning.envs.base import Envs, Step
from rl_lightning.envs.layers import Declared, declared
from rl_lightning.envs.observations import Columns
from rl_lightning.inspection.tally import Tally
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy
from rl_lightning.runtime.datamodule import EnvDataModule

# It ends once it has both so many steps and so many episodes, or else at either limit.
_STEPS, _EPISODES, _MOST_STEPS, _SECONDS = 1_000, 20, 20_000, 4.0
_LONGEST_ROUND = 64


class RandomPolicy(Policy):
    """Keeps the `seconds` that it takes, which are not the env's."""

    seconds = 0.0

    def wander(self, observation: Tensors, memory: Tensors) -> tuple[Tensor, Tensors]:
        start, action = time.perf_counter(), self.random_action(observation)
        self.seconds += time.perf_counter() - start
        return action, memory


class _InfoCollector(Collector):
    """Notes the keys of `info` that hold a number."""

    def __init__(self, envs: Envs, seed: int) -> None:
        super().__init__(envs, lambda env, episode: randomness.episode_seed(seed, "train", 0, env, episode))
        self.info_keys: set[str] = set()

    def step(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Step]:
        actions, step = super().step(*args, **kwargs)
        self.info_keys.update(_numeric_keys(step.infos[0]))
        return actions, step


def _numeric_keys(info: Mapping[Any, Any], prefix: str = "") -> Iterator[str]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _numeric_keys(value, f"{prefix}{key}.")
        elif isinstance(value, Real | np.bool_) and not str(key).startswith("_"):
            yield f"{prefix}{key}"


@dataclass
class Trial:
    """What the random actions met.

    Attributes:
        episodes: The means of the finished episodes' figures.
        returns: Those of the latest ones.
        counts: Of `steps`, of episodes that were `terminated` or `truncated`, and of `legal` and of all `choices`.
        first_rows: What the first rounds collected, to compare with another trial's.
    """

    tally: Tally
    declared: Declared
    identity: dict[str, Any]
    episodes: dict[str, float] = field(default_factory=dict)
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    info_keys: set[str] = field(default_factory=set)
    seconds: float = 0.0
    first_rows: list[Columns] = field(default_factory=list)

    def repeats(self, other: "Trial") -> bool:
        pairs = zip(self.first_rows, other.first_rows, strict=False)
        return all(np.array_equal(ours[name], theirs[name]) for ours, theirs in pairs for name in ours)


def run_trial(data: EnvDataModule, seed: int, is_repeat: bool = False) -> Trial:
    """The same seed takes the same actions. A repeat ends once it has its `first_rows`."""
    with closing(data.open_envs()) as envs, randomness.forked(torch.device("cpu")):
        randomness.seed_globals(seed)
        collector = _InfoCollector(envs, seed)
        collector.reset()
        policy = RandomPolicy(data.prepared(envs.spaces, masked="action_mask" in collector.observation))
        collector.attach(policy)
        if data.normalize_rewards != "auto" or collector.scales_rewards:
            policy.reward_unit.fix()
        trial = Trial(Tally(policy), envs.ask(declared), envs.identity)
        counts, ages, steps = trial.counts, np.zeros(envs.num_envs, int), 1
        while trial.seconds < _SECONDS and counts["steps"] < max(_MOST_STEPS, _STEPS * envs.num_envs):
            start, acting = time.perf_counter(), policy.seconds
            rows = collector.collect(steps, random=True)
            trial.seconds += time.perf_counter() - start - (policy.seconds - acting)
            if is_early := counts["steps"] < _STEPS // 2:
                trial.first_rows.append(rows)
            _count(trial, rows, ages)
            trial.tally.add(rows | {"reward": np.sign(rows["reward"])} if data.clip_rewards else rows)
            if (is_repeat and not is_early) or (counts["steps"] >= _STEPS and len(trial.lengths) >= _EPISODES):
                break
            # Slowly, so that a slow env does not overrun the time by much.
            steps = min(steps + 1, _LONGEST_ROUND)
        trial.episodes, trial.returns = collector.episodes.pop_means(), collector.episodes.recent
        trial.info_keys = collector.info_keys
        return trial


def _count(trial: Trial, rows: Columns, ages: np.ndarray) -> None:
    valid = rows["valid"]
    trial.counts.update(steps=int(valid.sum()), terminated=int(rows["terminated"].sum()))
    trial.counts.update(truncated=int((rows["truncated"] & ~rows["terminated"]).sum()))
    if "action_mask" in rows:
        trial.counts.update(legal=int(rows["action_mask"][valid].sum()), choices=rows["action_mask"][valid].size)
    for env, is_over in zip(rows["env"][valid], (rows["terminated"] | rows["truncated"])[valid], strict=True):
        ages[env] += 1
        if is_over:
            trial.lengths.append(int(ages[env]))
            ages[env] = 0
