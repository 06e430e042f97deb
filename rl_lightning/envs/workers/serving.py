"""A worker's side: hold some envs, and do what the parent asks until it hangs up."""

import faulthandler
import os
import signal
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym

from rl_lightning.envs.answers import blame
from rl_lightning.envs.group import EnvGroup
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.simulators import is_batched
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.texts import forget_texts, held_texts
from rl_lightning.envs.workers.channel import Channel
from rl_lightning.envs.workers.handover import Handover
from rl_lightning.envs.workers.pickling import Failure, dump_for_parent, load_in_worker, sendable
from rl_lightning.envs.workers.shared import Board, Progress
from rl_lightning.errors import ConfigError, RLLightningError

# A step with nothing to report is an empty message each way.
STEP = NOTHING = b""
# Makes a worker write down its stack, even from C code that holds the GIL.
STACK_SIGNAL = "SIGVTALRM"
NO_VECTOR_ENVS = (
    "Env workers step single envs, but this is a vector env, which steps its own copies. "
    "Make single envs, or set --data.num_env_workers 0."
)


class _Tracked(list[Any]):
    """A list with an item per env, which notes whose item was taken last."""

    def __init__(self, items: Sequence[Any], progress: Progress, first_index: int) -> None:
        super().__init__(items)
        self._progress, self._first_index = progress, first_index

    def __getitem__(self, index: Any) -> Any:
        self._progress.enter(self._first_index + index)
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


class Server:
    """The requests that a worker answers, one method each. Arrays go through the board."""

    def __init__(self, progress: Progress, board_file: int) -> None:
        self._progress, self._board_file = progress, board_file
        self._envs: list[gym.Env] = []
        self._infos: Sequence[Any] = ()

    def make(self, handover: Handover, share: range, drop: Sequence[str]) -> tuple[Spaces, Any]:
        recipe = handover.accept()
        self._progress.enter(share.start)
        isolation = recipe.isolation(handover.seed, share.start)
        for index in share:
            self._progress.enter(index)
            try:
                env = isolation.make(recipe.make)
            except RLLightningError:
                raise
            except Exception as error:
                raise blame(f"Making env {index}", error)  # noqa: B904
            if is_batched(env):
                env.close()
                raise ConfigError(NO_VECTOR_ENVS)
            self._envs.append(env)
        self._group = EnvGroup(self._envs, isolation, drop, share.start)
        # A wrapper would be one more layer for `call` to find.
        self._group.envs = _Tracked(self._envs, self._progress, share.start)
        self._rows = slice(share.start, share.stop)
        return self._group.spaces, self._group.identity

    def attach(self, spaces: Spaces, num_envs: int) -> None:
        # Env 0's spaces hold for all, as they do in one group.
        self._group.spaces = spaces
        self._board = Board(self._board_file, spaces, num_envs, self._rows)

    def restart(self, indices: list[int], seeds: list[int]) -> bool:
        """Returns whether the observations have masks."""
        forget_texts()
        start, columns = time.perf_counter_ns(), self._group.restart(indices, seeds)
        self._progress.spend(time.perf_counter_ns() - start, steps=0)
        return self._post(columns, indices)

    def step(self) -> Sequence[Any] | None:
        """Returns the infos, if any has an entry."""
        forget_texts()
        start, board = time.perf_counter_ns(), self._board
        step = self._group.step(board.action, None if board.active.all() else board.active)
        self._progress.spend(time.perf_counter_ns() - start, steps=1)
        self._post(step.observation)
        board.reward[:], board.terminated[:], board.truncated[:] = (
            step.reward,
            step.terminated,
            step.truncated,
        )
        self._infos = step.infos
        return step.infos if any(step.infos) else None

    def sendable_infos(self) -> list[Any]:
        return [sendable(info) for info in self._infos]

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[bool, list[Any]]:
        return self._group.call(name, *args, **kwargs)

    def apply(self, function: Callable[..., Any], arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        return self._group.apply(function, arguments)

    def _post(self, columns: Columns, rows: slice | list[int] = slice(None)) -> bool:
        for name, column in columns.items():
            self._board.observation[name][rows] = column
        return "action_mask" in columns

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _answer(server: Server, request: bytes, warned: list[Any]) -> bytes:
    """The pickled result, failure, warnings and texts. A result that cannot be pickled fails as `Unsendable`."""
    result = failure = None
    try:
        name, *arguments = ("step",) if request == STEP else load_in_worker(request)
        result = getattr(server, name)(*arguments)
    except Exception as error:
        failure = Failure.of(error)
    texts = held_texts()
    if result is None and failure is None and not warned and not texts:
        return NOTHING
    messages = [(str(each.message), each.category, each.filename, each.lineno) for each in warned]
    warned.clear()
    try:
        return dump_for_parent((result, failure, messages, texts))
    except Exception as error:
        return dump_for_parent((None, Failure(Unsendable(str(error)), None), messages, texts))


class Unsendable(Exception):
    """A result did not survive pickling."""


def _leave_signals_to_parent() -> None:
    """Schedulers signal every process of a job, and the parent needs its workers in order to save."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        # SIG_IGN would pass to the programs that an env starts, which it then could not terminate.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    # Outside the terminal's foreground group, printing can otherwise stop a process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)


def serve(connection: int, progress_file: int, stack_file: int, board_file: int) -> None:
    """A worker's whole life. The arguments are inherited file descriptors."""
    _leave_signals_to_parent()
    for descriptor in (connection, progress_file, stack_file, board_file):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stack_file)
    faulthandler.register(signal.Signals[STACK_SIGNAL], stack_file)
    with suppress(AttributeError, OSError):
        # On waking, a worker must not push the parent off its core before that has woken the others.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    link = socket.socket(fileno=connection)
    link.setblocking(True)
    channel, progress = Channel(link), Progress(progress_file)
    server = Server(progress, board_file)
    try:
        with suppress(ConnectionError), warnings.catch_warnings(record=True) as warned:
            while True:
                number, request = channel.receive()
                reply = _answer(server, request, warned)
                progress.leave()
                channel.send(number, reply)
    finally:
        server.close()
