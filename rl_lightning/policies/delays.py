"""Playing one chunk of actions while the next is on its way: in a thread, or after a set number of steps."""

import gc
import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from rl_lightning.networks.encoders import Tensors

# A prediction for some envs. It returns their new `chunk` [env, length, size], and the policy's other memory.
Job = Callable[[], Tensors]
# Each torch call lets go of the GIL, and at Python's usual 5 ms `act` could wait that long to get it back every time.
_SWITCH_SECONDS = 2e-4


def put(memory: Tensors, envs: Tensor, rows: Tensors) -> Tensors:
    """The memory, with these envs' rows replaced."""
    return memory | {name: memory[name].index_copy(0, envs, value) for name, value in rows.items()}


class Delay(ABC):
    """When predictions start, and which of their actions are played. A subclass says when they arrive.

    A chunk starts at its observation's step, so one that arrives d ≥ 1 steps later is played from action d on. If the
    queue runs out first, as at an episode's start, the step waits for it. Each env has one prediction at a time.

    Args:
        length: Actions in a chunk.
        period: Steps from one prediction's start to the next one's, if that leaves half of a chunk to play.
    """

    def __init__(self, length: int, period: int) -> None:
        # With half of a chunk in hand, the longest delay that can be kept up for ever causes no wait.
        self.length, self.longest = length, length // 2
        self._in_hand = max(length - period, self.longest)

    def memory_shapes(self, size: int) -> dict[str, tuple[int, ...]]:
        """`waited` counts the steps since the start of a prediction, while one is `pending`."""
        return {"chunk": (self.length, size), "queued": (), "pending": (), "waited": ()}

    def refill(self, memory: Tensors, job_for: Callable[[Tensor, Tensors], Job]) -> Tensors:
        """Take what has arrived, start what is due, and count a step. No queue is then empty."""
        memory = self._take(memory)
        if len(due := ((memory["pending"] == 0) & (memory["queued"] <= self._in_hand)).nonzero()[:, 0]):
            memory = self.start(due, job_for(due, memory), memory)
            memory = self._take(memory | {"pending": memory["pending"].index_fill(0, due, 1)})
        return memory | {"waited": memory["waited"] + memory["pending"]}

    def _take(self, memory: Tensors) -> Tensors:
        states = zip(*(memory[name].tolist() for name in ("pending", "queued", "waited")), strict=True)
        envs = [
            env
            for env, (pending, queued, waited) in enumerate(states)
            if pending and (not queued or (waited and self.is_in(env, waited)))
        ]
        if not envs:
            return memory
        index = torch.tensor(envs, device=memory["waited"].device)
        waited = memory["waited"][index]
        counts = {"queued": self.length - waited, "pending": 0 * waited, "waited": 0 * waited}
        return put(memory, index, self.collect(envs, memory) | counts)

    @abstractmethod
    def start(self, envs: Tensor, job: Job, memory: Tensors) -> Tensors:
        """Begin a prediction, which replaces any that these envs began in an earlier episode. Returns the memory."""

    @abstractmethod
    def is_in(self, env: int, waited: float) -> bool:
        """Whether an env's prediction has arrived."""

    @abstractmethod
    def collect(self, envs: list[int], memory: Tensors) -> Tensors:
        """These envs' rows of their predictions, once those are there."""


class FixedDelay(Delay):
    """Predicts at once, and holds the chunk back for `steps`."""

    def __init__(self, length: int, period: int, steps: int) -> None:
        super().__init__(length, period)
        self._steps = steps

    def memory_shapes(self, size: int) -> dict[str, tuple[int, ...]]:
        return super().memory_shapes(size) | {"next_chunk": (self.length, size)}

    def start(self, envs: Tensor, job: Job, memory: Tensors) -> Tensors:
        new = job()
        return put(memory, envs, {"next_chunk": new.pop("chunk"), **new})

    def is_in(self, env: int, waited: float) -> bool:
        return waited >= self._steps

    def collect(self, envs: list[int], memory: Tensors) -> Tensors:
        return {"chunk": memory["next_chunk"][envs]}


def _give_way() -> None:
    """Linux would let this thread take the core of the loop that wakes it, for a whole time slice."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Background(Delay):
    """Predicts in one thread of its own, within `running`. A failure is raised at each step of its episode."""

    def __init__(self, length: int, period: int, device: torch.device) -> None:
        super().__init__(length, period)
        self._thread = ThreadPoolExecutor(1, "rl-lightning-predict", _give_way)
        # Each env's latest prediction, and its row there.
        self._jobs: dict[int, tuple[Future[Tensors], int]] = {}
        # On a shared stream, fetching an action would wait for the prediction's kernels.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def running(self) -> Iterator[None]:
        # A full collection stops every thread for 0.1 s. After one, Python makes no other until the heap has grown.
        gc.collect()
        interval = sys.getswitchinterval()
        sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
        try:
            with self._thread:
                yield
        finally:
            sys.setswitchinterval(interval)

    def start(self, envs: Tensor, job: Job, memory: Tensors) -> Tensors:
        # Reading from the device also waits for the job's inputs.
        rows, future = enumerate(envs.tolist()), self._thread.submit(self._run, job)
        self._jobs |= {env: (future, row) for row, env in rows}
        return memory

    def _run(self, job: Job) -> Tensors:
        with torch.inference_mode():
            if self._stream is None:
                return job()
            with self._stream:
                result = job()
            self._stream.synchronize()
            return result

    def is_in(self, env: int, waited: float) -> bool:
        return self._jobs[env][0].done()

    def collect(self, envs: list[int], memory: Tensors) -> Tensors:
        jobs, waited = [self._jobs[env] for env in envs], memory["waited"].tolist()
        if any(waited[env] and not self.is_in(env, waited[env]) for env in envs):
            warnings.warn(
                "The actions ran out before the next chunk was predicted, so act waited for it. The longest delay "
                f"that it can hide is {self.longest}, in steps. Predict faster or further, or slow the loop.",
                stacklevel=1,
            )
        rows = [{name: value[row] for name, value in future.result().items()} for future, row in jobs]
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
