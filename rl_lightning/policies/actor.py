"""A policy at work in a batch of envs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.isolation import outside_lightning
from rl_lightning.envs.observations import Columns
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy, acting
from rl_lightning.tracing import Traced
from rl_lightning.tracing.recorder import TracedFunction

_MEMORY = "memory."


@contextmanager
def _on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Actor:
    """Keeps the policy's memory, and replays a small policy in NumPy. Call `decide` within `with actor`.

    That block also undoes Lightning's modes: envs expect none, and the recorder does not know inference mode.
    `dtype` is torch's default within it. `seconds` is the time that its decisions have taken.
    """

    def __init__(
        self, policy: Policy, num_envs: int, dtype: torch.dtype | None = None, most_threads: int | None = None
    ) -> None:
        self._most_threads = most_threads
        self._policy, self.memory = policy, policy.initial_memory(num_envs)
        self._traced = {mode: Traced(partial(self._run_flat, mode), policy) for mode in (False, True)}
        self._replays: dict[bool, TracedFunction | None] = {}
        self._dtype, self._modes, self._is_acting = dtype, list[Any](), False
        self.seconds = 0.0

    def __enter__(self) -> None:
        self._enter(outside_lightning(self._dtype))
        if self._most_threads and self._most_threads < torch.get_num_threads():
            self._enter(_on_threads(self._most_threads))
        self._replays = {} if self._policy.may_replay and self._policy.like.is_cpu else dict.fromkeys(self._traced)
        if self.memory:
            self.memory = self._policy.as_tensors(self.memory)

    def __exit__(self, *_: object) -> None:
        self._is_acting = False
        while self._modes:
            self._modes.pop().__exit__(None, None, None)

    def _enter(self, mode: AbstractContextManager[Any]) -> None:
        # An ExitStack costs too much for a round of a few quick steps.
        mode.__enter__()
        self._modes.append(mode)

    def decide(self, observation: Columns, deterministic: bool, random: bool) -> np.ndarray:
        """Action vectors [env, size] for raw columns [env, ...] that include `first`."""
        start, before = perf_counter(), self.seconds
        observation = self._policy.texts.read(observation)
        if random or not (replay := self.replay_for(observation, deterministic)):
            action = self.decide_on_device(observation, deterministic, random).cpu().numpy()
        elif self.memory:
            action = (outputs := replay.function(self._with_memory(observation)))["action"]
            self.memory = {name: torch.from_numpy(outputs[_MEMORY + name]) for name in self.memory}
        else:
            action = replay.function(observation)["action"]
        self.seconds = before + perf_counter() - start
        return action

    def replay_for(self, observation: Columns, deterministic: bool = False) -> TracedFunction | None:
        """What decides on such columns in this block, if it is not torch."""
        if deterministic not in self._replays:
            self._replays[deterministic] = self._traced[deterministic].replay(self._with_memory(observation))
        return self._replays[deterministic]

    def decide_on_device(self, observation: Columns | Tensors, deterministic: bool, random: bool) -> Tensor:
        """The same, left on the policy's device."""
        start = perf_counter()
        if not self._is_acting:
            self._is_acting = True
            self._enter(acting(self._policy.modules()))
        # Only for the decision, since an env may need gradients. The public wrapper takes 3% of a small one.
        with torch._C._InferenceMode(True):
            action, self.memory = self._run(self._policy.as_tensors(observation), self.memory, deterministic, random)
        self.seconds += perf_counter() - start
        return action

    def _run(self, seen: Tensors, memory: Tensors, deterministic: bool, random: bool) -> tuple[Tensor, Tensors]:
        policy = self._policy
        action, memory = policy.wander(seen, memory) if random else policy.forward(seen, memory, deterministic)
        return action.float(), memory

    def _with_memory(self, observation: Columns) -> Columns:
        return observation | {_MEMORY + name: value.numpy() for name, value in self.memory.items()}

    def _run_flat(self, deterministic: bool, inputs: Tensors) -> Tensors:
        with torch.no_grad(), acting(self._policy.modules()):
            inputs = self._policy.as_tensors(inputs)
            memory = {name: inputs.pop(_MEMORY + name) for name in self.memory}
            action, memory = self._run(inputs, memory, deterministic, random=False)
        return {"action": action} | {_MEMORY + name: value for name, value in memory.items()}
