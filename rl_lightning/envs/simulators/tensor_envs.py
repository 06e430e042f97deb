"""A batch of envs that take and return torch tensors: Isaac Lab, mjlab, ManiSkill, and any that behaves like one."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rl_lightning.envs.answers import FINAL_KEYS, RESET, STEP, blame, read_reset, read_step
from rl_lightning.envs.base import Step, check_arrival, check_rewards
from rl_lightning.envs.batched import BatchedEnvs
from rl_lightning.envs.infos import BatchedInfos
from rl_lightning.envs.isolation import Isolation
from rl_lightning.envs.layers import declared_autoreset, found
from rl_lightning.envs.masks import MASKS_COME_AND_GO, given_mask
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.simulators.finals import WrapperWatch, final_in
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.tensor_codecs import TensorActions, TensorObservations
from rl_lightning.envs.terms import Terms
from rl_lightning.errors import ConfigError, EnvError
from rl_lightning.transfers import fetch, send

Tensors = dict[str, Tensor]

_SUBJECT = "The simulator"
_GIVE_FINALS = "Put them into info['final_obs'], with a row for every env"
_UNWRAPPED = "A wrapper changes the observations but not the final ones in the info"
_WRAP_FINALS = "Change those too, or make the change in the env"


class DeviceStep(NamedTuple):
    """A step that the host has not read.

    Attributes:
        arrival: What each env arrived at. Without `has_finals`, an ended one has its observation from before the step,
            so that a time-out bootstraps from the last value that is known.
        outcome: `reward`, `terminated` and `truncated`, each [env].
        info: The numbers [env] in the info, by dotted key. Where an episode ended, they are its last.
    """

    arrival: Tensors
    outcome: Tensors
    info: Tensors
    has_finals: bool


class TensorEnvs(BatchedEnvs):
    """`step_on_device` waits for nothing. `reset` and `step` answer in arrays, as every `Envs` does.

    Attributes:
        current: What the envs go on from.
    """

    device: torch.device
    terms: Terms

    def __init__(self, env: Any, isolation: Isolation, drop: Sequence[str] = ()) -> None:
        super().__init__(env, isolation)
        self.device = torch.empty(0, device=found(env, "device")).device
        seen, actions = (_as_gymnasium(found(env, f"single_{name}_space")) for name in ("observation", "action"))
        self.spaces = replace(Spaces.of(seen, actions, drop), is_simulator=True)
        self._decode = TensorActions(self.spaces.action, self.device)
        self._columns = TensorObservations(self.spaces.observation, self.num_envs, self.device)
        self._config, self._is_maniskill = found(env, "cfg"), found(env, "elapsed_steps") is not None
        isolation.always_swap("torch")
        self._watch = WrapperWatch(env)
        self._reset_arguments = self._partial_reset()
        # Isaac Lab has one simulation in a process.
        self.is_singular = found(env, "episode_length_buf") is not None and hasattr(self._config, "sim")
        self.is_singular &= self._reset_arguments is None
        self.current: Tensors = {}
        self.terms, self._needs_finals, self._last_log = Terms(), "", dict[str, Any]()

    def _partial_reset(self) -> Callable[[Tensor], dict[str, Any]] | None:
        """From the flags [env] of the ended envs to `reset`'s arguments, unless they reset within their step."""
        env, mode = self.env, declared_autoreset(self.env)
        if hasattr(self._config, "auto_reset") and "env_ids" in inspect.signature(env.reset).parameters:
            # mjlab keeps its final observations only in this mode.
            self._config.auto_reset = False
            return lambda over: {"env_ids": over.nonzero()[:, 0]}
        if self._is_maniskill and not found(env, "auto_reset"):
            # ManiSkill, without its vector wrapper.
            return lambda over: {"options": {"env_idx": over.nonzero()[:, 0]}}
        if mode is AutoresetMode.DISABLED:
            return lambda over: {"options": {"reset_mask": over.clone()}}
        resets_itself = found(env, "episode_length_buf") is not None and getattr(self._config, "auto_reset", True)
        if mode is AutoresetMode.SAME_STEP or (mode is None and resets_itself):
            return None
        raise ConfigError(
            "A batch of tensor envs must say how it resets. Set metadata['autoreset_mode'] to SAME_STEP if step() "
            "restarts the ended envs, or to DISABLED if reset(options={'reset_mask': ended}) does."
        )

    def require_final_observations(self, user: str) -> None:
        self._needs_finals = user
        if self._reset_arguments is None and not getattr(self._config, "compute_final_obs", True):
            raise self._no_finals()

    def _no_finals(self) -> ConfigError:
        mend = "Set cfg.compute_final_obs = True" if hasattr(self._config, "compute_final_obs") else _GIVE_FINALS
        return ConfigError(
            f"{self._needs_finals} needs the observations on which episodes time out, and the simulator resets without "
            f"giving them. {mend}, or learn with PPO or A2C."
        )

    def reset(self, seeds: Sequence[int]) -> Columns:
        try:
            observation, info = read_reset(self._isolation.reset(0, self.env, seeds[0]))
            self.current = {}
            self.current = self._read(observation, info)
        except (Exception, SystemExit) as error:
            raise blame(_SUBJECT, error, RESET)  # noqa: B904
        self._last_log = dict(_log_in(info))
        check_arrival(self.spaces, columns := fetch(self.current), None)
        return columns

    def restart(self, indices: Sequence[int], seeds: Sequence[int]) -> Columns:
        return {name: column[np.asarray(indices)] for name, column in fetch(self.current).items()}

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> Step:
        step = self.step_on_device(send(actions, self.device))
        arrival = fetch(step.arrival)
        read = self.on_host(step, fetch(step.outcome), fetch(step.info))
        check_arrival(self.spaces, arrival, read.terminated | read.truncated)
        return read._replace(observation=arrival)

    def on_host(self, step: DeviceStep, outcome: Columns, info: Columns) -> Step:
        """The step, checked, once its `outcome` and any of its `info` have been fetched. It has no observation."""
        reward, terminated, truncated = (
            outcome["reward"].astype(np.float64),
            outcome["terminated"],
            outcome["truncated"],
        )
        check_rewards(reward)
        if self._needs_finals and not step.has_finals and (truncated & ~terminated).any():
            raise self._no_finals()
        return Step({}, reward, terminated, truncated, BatchedInfos(_nested(info), self.num_envs))

    def step_on_device(self, actions: Tensor) -> DeviceStep:
        """Apply action vectors [env, size], and restart the envs whose episode that ends."""
        try:
            self._isolation.begin_step()
            return self._isolation.run(0, self._step, self._decode(actions))
        except (Exception, SystemExit) as error:
            raise blame(_SUBJECT, error, STEP)  # noqa: B904

    def _step(self, action: Any) -> DeviceStep:
        observation, reward, terminated, truncated, info = read_step(self.env.step(action))
        reward = self._columns.read("The reward", reward, torch.float32)
        terminated = self._columns.read("terminated", terminated, torch.bool)
        truncated = self._columns.read("truncated", truncated, torch.bool)
        over = terminated | truncated
        if getattr(self._config, "is_finite_horizon", False):
            terminated, truncated = over, torch.zeros_like(over)
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
        before, numbers = self.current, dict(self._numbers_in(info))
        arrival = self.current = self._read(observation, info)
        self._note_terms(info, over)
        if self._reset_arguments:
            # These simulators look for ended envs on the host themselves, so this adds nothing to their waits.
            if over.any():
                observation, info = read_reset(self.env.reset(**self._reset_arguments(over)))
                self.current = _where(over, self._read(observation, info), arrival)
                self._note_terms(info, over)
            return DeviceStep(arrival, outcome, numbers, True)
        final, final_info = final_in(info), info.get("final_info") or {}
        ended = dict(self._numbers_in(final_info))
        # ManiSkill's is the step's own for every env. Any other may be stale, and only the flags tell.
        numbers = numbers | ended if self._is_maniskill else _where(over, ended, numbers)
        has_finals = final is not None and not self._watch.missed(observation, final)
        if final is not None and not has_finals:
            if self._needs_finals:
                raise EnvError(f"{_UNWRAPPED}, which {self._needs_finals.lower()} needs. {_WRAP_FINALS}")
            warnings.warn(f"{_UNWRAPPED}, so time-outs bootstrap from the step before. {_WRAP_FINALS}.", stacklevel=1)
        last = self._read(final, final_info, is_final=True) if has_finals else before
        return DeviceStep(_where(over, last, arrival), outcome, numbers, has_finals)

    def _read(self, observation: Any, info: Mapping[str, Any], is_final: bool = False) -> Tensors:
        columns, size = self._columns(observation, copy=not is_final), self.spaces.action.mask_size
        mask = given_mask(observation, info) if size else None
        if mask is not None:
            columns["action_mask"] = self._columns.read("The action mask", mask, torch.bool, (size,))
        elif is_final and "action_mask" in self.current:
            columns["action_mask"] = torch.ones_like(self.current["action_mask"])
        if self.current and columns.keys() != self.current.keys():
            raise EnvError(MASKS_COME_AND_GO)
        return columns

    def _numbers_in(self, info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for key, value in info.items():
            if key in (*FINAL_KEYS, "final_info", "log") or str(key).startswith("_"):
                continue
            if isinstance(value, Mapping):
                yield from self._numbers_in(value, f"{prefix}{key}.")
            elif isinstance(value, Tensor) and value.shape == (self.num_envs,):
                yield f"{prefix}{key}", send(value.detach(), self.device).to(torch.float32, copy=True)

    def _note_terms(self, info: Mapping[str, Any], over: Tensor) -> None:
        """Most terms are means over the episodes that just ended, and so weigh as many.

        Isaac Lab leaves the same values in place until the next one ends. Those weigh nothing more.
        """
        groups: dict[tuple[bool, bool], dict[str, Any]] = {}
        for name, value in (log := dict(_log_in(info))).items():
            groups.setdefault((isinstance(value, Tensor), value is not self._last_log.get(name)), {})[name] = value
        self._last_log = log
        for (are_tensors, are_new), terms in groups.items():
            if are_tensors:
                values = torch.stack([send(each.detach().reshape(()), self.device).float() for each in terms.values()])
            else:
                values = send(np.array(list(terms.values()), np.float32), self.device)
            weight = over.sum().clamp(min=int(are_new))
            self.terms.add(list(terms), torch.where(weight > 0, values * weight, 0), weight)


def _log_in(info: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The figures that are for the whole batch."""
    for key in ("log", "episode"):
        for name, value in info[key].items() if isinstance(info.get(key), Mapping) else ():
            is_one = isinstance(value, Tensor) and (value.ndim == 0 or (key == "log" and value.numel() == 1))
            if is_one or isinstance(value, Real):
                yield str(name), value


def _where(flags: Tensor, chosen: Tensors, others: Tensors) -> Tensors:
    if flags.is_cpu and chosen.keys() <= others.keys():
        # Finding the few rows costs no wait here, and less than a pass over them all.
        rows = flags.nonzero()[:, 0]
        return others | {name: others[name].index_copy(0, rows, column[rows]) for name, column in chosen.items()}
    return others | {
        name: torch.where(flags.view(-1, *[1] * (column.ndim - 1)), column, others.get(name, 0))
        for name, column in chosen.items()
    }


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *outer, name = key.split(".")
        place = nested
        for part in outer:
            place = place.setdefault(part, {})
        place[name] = value
    return nested


def _as_gymnasium(space: Any) -> gym.Space:
    """mjlab has space classes of its own."""
    if isinstance(space, gym.Space):
        return space
    if hasattr(space, "spaces"):
        return gym.spaces.Dict([(key, _as_gymnasium(child)) for key, child in space.spaces.items()])
    low, high = (np.full(space.shape, bound, np.float32) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=space.dtype)
