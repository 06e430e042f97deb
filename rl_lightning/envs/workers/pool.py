"""Envs spread over worker processes, behind the same interface as envs in this one."""

import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_lightning.envs.base import Envs, Step, check_copy
from rl_lightning.envs.masks import MASKS_COME_AND_GO
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.workers.handover import Handover, environment
from rl_lightning.envs.workers.pickling import dump_for_worker, dump_plain
from rl_lightning.envs.workers.processes import Crew, Worker
from rl_lightning.envs.workers.serving import NO_VECTOR_ENVS, STEP, Unsendable
from rl_lightning.envs.workers.shared import Board
from rl_lightning.errors import ConfigError, EnvError

if TYPE_CHECKING:
    from rl_lightning.envs.making import EnvRecipe

# Overlap may cost a decision for each worker in place of one for all, which a worker's quicker step does not repay.
MIN_OVERLAPPED_SECONDS = 0.001


class WorkerPool(Envs):
    """Each worker holds an `EnvGroup` of consecutive envs, so results do not depend on how many there are.

    A step and a restart also come in halves, for one worker at a time.

    Args:
        recipe: Makes one single env.
        num_envs: How many envs there are in all.
        num_workers: How many processes share them.
        drop: Observation entries to leave out.
        timeout: The seconds that one call into one env may take.
        visible_devices: Each worker's CUDA_VISIBLE_DEVICES. By default they see what this process sees.
    """

    def __init__(
        self,
        recipe: "EnvRecipe",
        num_envs: int,
        num_workers: int,
        drop: Sequence[str] = (),
        timeout: float = 300.0,
        visible_devices: Sequence[str] | None = None,
    ) -> None:
        self.num_envs = num_envs
        if os.name != "posix":
            raise ConfigError("Env workers need Linux, macOS or WSL. Set --data.num_env_workers 0.")
        if recipe.native_vector:
            raise ConfigError(NO_VECTOR_ENVS)
        if num_workers > num_envs:
            raise ConfigError(
                f"num_env_workers is {num_workers}, but num_envs is {num_envs}: each worker needs an env. "
                f"Set --data.num_envs to at least {num_workers}, or use fewer workers."
            )
        self._arguments = Handover.of(recipe), num_workers, drop, timeout, visible_devices
        self._start()

    def _start(self) -> None:
        num_envs, (handover, num_workers, drop, timeout, visible_devices) = self.num_envs, self._arguments
        self._masked: bool | None = None
        self._crew = Crew(timeout)
        self.workers = self._crew.workers
        weakref.finalize(self, self._crew.close)
        try:
            bounds = [num_envs * place // num_workers for place in range(num_workers + 1)]
            for place, (start, stop) in enumerate(pairwise(bounds)):
                self._crew.hire(range(start, stop), environment(visible_devices[place] if visible_devices else None))
            made = self._ask({each: ("make", handover, each.share, drop) for each in self.workers})
            self.spaces, self.identity = made[0]
            for worker, (spaces, _) in zip(self.workers, made, strict=True):
                check_copy(self.spaces, spaces, 0, worker.share.start)
            self._board = Board(self._crew.board_file.fileno(), self.spaces, num_envs)
            self._ask_all("attach", self.spaces, num_envs)
        except BaseException:
            self.close()
            raise

    def restart(self, indices: Sequence[int], seeds: Sequence[int]) -> Columns:
        seed_of = dict(zip(map(int, indices), map(int, seeds), strict=True))
        shares = {worker: own for worker in self.workers if (own := [i for i in seed_of if i in worker.share])}
        for worker, own in shares.items():
            self.begin_restart(worker, own, [seed_of[index] for index in own])
        for worker, own in shares.items():
            self.finish_restart(worker, own, {})
        return {name: column[list(indices)] for name, column in self._observation().items()}

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> Step:
        for worker in self.workers:
            self.begin_step(worker, actions, active)
        step = self.blank_step()
        for worker in self.workers:
            self.finish_step(worker, step)
        return step

    def begin_restart(self, worker: Worker, indices: list[int], seeds: list[int]) -> None:
        self._require_open()
        worker.send(dump_plain(("restart", [index - worker.share.start for index in indices], seeds)))

    def finish_restart(self, worker: Worker, indices: list[int], into: Columns) -> None:
        """Wait for the worker, and write those envs' rows of any observation columns [env, ...] in `into`."""
        masked = worker.receive()
        if self._masked is None:
            self._masked = masked
        elif masked != self._masked:
            raise EnvError(f"Env {indices[0]}: {MASKS_COME_AND_GO}")
        for name in into.keys() & self._board.observation:
            into[name][indices] = self._board.observation[name][indices]

    def begin_step(self, worker: Worker, actions: np.ndarray, active: np.ndarray | None = None) -> None:
        """Send the worker its rows of `actions` [env, size]."""
        self._require_open()
        board, rows = self._board, worker.rows
        board.action[rows], board.active[rows] = actions[rows], True if active is None else active[rows]
        worker.send(STEP)

    def blank_step(self) -> Step:
        count = self.num_envs
        observation = {name: np.empty(view.shape, view.dtype) for name, view in self._observation().items()}
        return Step(observation, np.empty(count), np.empty(count, bool), np.empty(count, bool), [{}] * count)

    def finish_step(self, worker: Worker, into: Step) -> None:
        """Wait for the worker, and write its rows of a `blank_step`."""
        try:
            infos = worker.receive()
        except Unsendable:
            (infos,) = self._ask({worker: ("sendable_infos",)})
        board, rows = self._board, worker.rows
        for name, column in into.observation.items():
            column[rows] = board.observation[name][rows]
        into.reward[rows] = board.reward[rows]
        into.terminated[rows], into.truncated[rows] = board.terminated[rows], board.truncated[rows]
        if infos:
            into.infos[rows] = infos  # type: ignore[index]

    @property
    def seconds_per_step(self) -> float:
        """What the slowest worker's envs take, without its messages."""
        return max(worker.progress.seconds_per_step for worker in self.workers)

    @property
    def is_worth_overlapping(self) -> bool:
        return len(self.workers) > 1 and self.seconds_per_step >= MIN_OVERLAPPED_SECONDS

    def answered(self, busy: Collection[Worker], wait: bool) -> list[Worker]:
        """Those for which finishing takes no wait."""
        return self._crew.answered(busy, wait)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[bool, list[Any]]:
        were_methods, results = zip(*self._ask_all("call", name, args, kwargs), strict=True)
        return any(were_methods), list(chain.from_iterable(results))

    def apply(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        shares = {w: {i - w.share.start: arguments[i] for i in w.share if i in arguments} for w in self.workers}
        return list(chain.from_iterable(self._ask({w: ("apply", function, own) for w, own in shares.items() if own})))

    def revive(self) -> bool:
        if is_needed := any(worker.is_lost for worker in self.workers):
            self.close()
            self._start()
        return is_needed

    def close(self) -> None:
        self._crew.close()

    def _observation(self) -> Columns:
        """Views that the workers' next answer overwrites."""
        return {name: view for name, view in self._board.observation.items() if self._masked or name != "action_mask"}

    def _ask_all(self, *request: Any) -> list[Any]:
        return self._ask(dict.fromkeys(self.workers, request))

    def _ask(self, requests: Mapping[Worker, tuple[Any, ...]]) -> list[Any]:
        """Have workers run a `Server` method each, all at once. The lowest env's error is the one raised."""
        self._require_open()
        try:
            payloads = [dump_for_worker(request) for request in requests.values()]
        except Exception as error:
            raise ConfigError(f"A value cannot be sent to the env workers: {error}. Pass plain data.") from error
        for worker, payload in zip(requests, payloads, strict=True):
            worker.send(payload)
        try:
            return [worker.receive() for worker in requests]
        except Unsendable as error:
            raise ConfigError(f"A result cannot be sent from an env worker: {error}. Return plain data.") from None

    def _require_open(self) -> None:
        if self._crew.is_closed:
            raise EnvError("The env workers are closed")
