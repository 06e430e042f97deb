"""Gymnasium's normalising wrappers, whose statistics are part of what a policy has learned."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import wrappers

from rl_lightning.envs.answers import as_numbers, read_step
from rl_lightning.envs.layers import stacks
from rl_lightning.envs.wrappers import REPEATED_INFOS
from rl_lightning.errors import ConfigError

# The `mean`, `var` and `count` of each `NormalizeObservation`, from the outside in.
Statistics = list[dict[str, Any]]

_OBSERVATIONS = wrappers.NormalizeObservation | wrappers.vector.NormalizeObservation
_REWARDS = wrappers.NormalizeReward | wrappers.vector.NormalizeReward
_RAW_REWARD = "unnormalized_reward"
_RUNNING = ("discounted_reward", "accumulated_reward", "_prev_dones")


class _Normalizer:
    """Gives such a wrapper the methods by which a resume restores an env's own state."""

    def __init__(self, layer: Any) -> None:
        self._own, self._moments = vars(layer), vars(vars(layer).get("obs_rms") or layer.return_rms)

    def state_dict(self) -> list[Any]:
        return [self._moments, {name: self._own[name] for name in _RUNNING if name in self._own}]

    def load_state_dict(self, state: list[Any]) -> None:
        self._moments.update(state[0])
        self._own.update({name: state[1][name] for name in _RUNNING if name in state[1]})


def normalizers(env: Any) -> list[_Normalizer]:
    found = {id(layer): layer for stack in stacks(env) for layer in stack}
    return [_Normalizer(layer) for layer in found.values() if isinstance(layer, _OBSERVATIONS | _REWARDS)]


def read_statistics(env: Any) -> list[Statistics]:
    """For each env that this one steps."""
    return [[vars(layer.obs_rms) for layer in stack if isinstance(layer, _OBSERVATIONS)] for stack in stacks(env)]


def pooled(everyones: Sequence[Statistics]) -> Statistics:
    """The statistics of all that several envs have seen."""
    statistics = []
    for copies in zip(*everyones, strict=True):
        counts, means, variances = (np.array([each[name] for each in copies]) for name in ("count", "mean", "var"))
        mean = np.average(means, 0, counts)
        variance = np.average(variances + np.square(means - mean), 0, counts)
        statistics.append({"mean": mean, "var": variance, "count": float(counts.mean())})
    return statistics


def write_statistics(env: Any, statistics: Statistics, frozen: bool) -> None:
    for stack in stacks(env):
        found = [each for each in stack if isinstance(each, _OBSERVATIONS)]
        if frozen and len(found) < len(statistics):
            raise ConfigError("The policy was trained under NormalizeObservation, which this env lacks. Wrap it too.")
        for layer, own in zip(found, statistics, strict=False):
            layer.obs_rms.mean, layer.obs_rms.var, layer.obs_rms.count = own["mean"], own["var"], own["count"]
            layer.update_running_mean = not frozen


def note_raw_rewards(env: Any) -> bool:
    """Have `info` carry what the innermost `NormalizeReward` is given. Returns whether there is one."""
    scalers = [[layer for layer in stack if isinstance(layer, _REWARDS)] for stack in stacks(env)]
    for inner in [each[-1].env for each in scalers if each]:
        if getattr(vars(inner).get("step"), "func", None) is not _noting_reward:
            vars(inner)["step"] = partial(_noting_reward, inner.step)
    return any(scalers)


def _noting_reward(step: Callable[[Any], Any], action: Any) -> Any:
    observation, reward, terminated, truncated, info = read_step(step(action))
    raw = np.float64(as_numbers("step()'s reward", reward))
    return observation, reward, terminated, truncated, {**info, _RAW_REWARD: raw}


def raw_reward(info: Mapping[str, Any], otherwise: Any) -> Any:
    infos = info.get(REPEATED_INFOS, [info])
    return sum(each[_RAW_REWARD] for each in infos) if _RAW_REWARD in infos[0] else otherwise
