"""Lightning's two strategies, made to apply a request for resources before they start anything."""

import atexit
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.strategies.launchers.launcher import _Launcher

from rl_lightning.errors import RankError
from rl_lightning.runtime.datamodule import EnvDataModule
from rl_lightning.runtime.hooks import find_callback
from rl_lightning.runtime.keeper import RunKeeper
from rl_lightning.runtime.lifeline import GRACE_SECONDS, RESUME, is_lost_contact

# Checks a request against a run, and holds what it asks for while the run lasts.
Reserve = Callable[[Trainer, EnvDataModule], AbstractContextManager[None]]

_PARENT = "RL_LIGHTNING_PARENT_PID"
_WEIGHTS_WORTH_THREADS = 256 * 256
_POLL_SECONDS = 0.5
_EXIT_SECONDS = 30.0


class OneRank(SingleDeviceStrategy):
    def __init__(self, reserve: Reserve) -> None:
        super().__init__()
        # The Trainer fills this in from its `accelerator` and `devices`.
        self.parallel_devices: list[torch.device] = []
        self._launcher = _Runner(reserve)

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else super().root_device

    @root_device.setter
    def root_device(self, device: torch.device) -> None:
        self.parallel_devices = [device]


class ManyRanks(DDPStrategy):
    """DDP without its wrapper, whose buckets would hold a second copy of the gradients that `Update` averages."""

    def __init__(self, reserve: Reserve) -> None:
        super().__init__()
        self._reserve = reserve

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        scripts = _SubprocessScriptLauncher(self.cluster_environment, self.num_processes, self.num_nodes)
        self._launcher = _RankRunner(self._reserve, scripts)

    def setup_distributed(self) -> None:
        # Each rank would announce itself.
        level = logging.root.manager.disable
        logging.disable(max(level, logging.INFO))
        try:
            super().setup_distributed()
        finally:
            logging.disable(level)

    def configure_ddp(self) -> None:
        assert self.lightning_module is not None
        if isinstance(self.lightning_module.trainer.datamodule, EnvDataModule):  # type: ignore[attr-defined]
            _sync_module_states(self.lightning_module)
        else:
            super().configure_ddp()


class _Runner(_Launcher):
    """A launcher is the one place that sees a fit's arguments before any process or hook has started."""

    def __init__(self, reserve: Reserve) -> None:
        self._reserve = reserve

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        data = next((each for each in (*args, trainer.datamodule) if isinstance(each, EnvDataModule)), None)
        if data is None:
            return self._run(function, *args)
        data.trainer = trainer
        if (keeper := find_callback(trainer, RunKeeper)) and trainer.state.fn == "fit":
            if TorchElasticEnvironment.detect():
                # The ranks meet early, since none can tell alone whether torchrun has restarted them.
                trainer.strategy.setup_environment()
            model, *loaders, ckpt_path, weights_only = args
            args = (model, *loaders, keeper.starting_point(trainer, model, data, ckpt_path), weights_only)
        with self._reserve(trainer, data):
            return self._run(function, *args)

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def limit_threads(self, model: torch.nn.Module, acting_threads: int | None) -> None:
        """Give a small network one thread, until the run ends. More only wait for each other on a busy machine.

        Only convolutions take long enough to be worth the cores of the workers, which are idle during an update.
        """
        if "OMP_NUM_THREADS" not in os.environ and all(each.ndim < 4 for each in model.parameters()):
            is_small = all(each.numel() < _WEIGHTS_WORTH_THREADS for each in model.parameters())
            torch.set_num_threads(1 if is_small else min(torch.get_num_threads(), acting_threads or sys.maxsize))

    def kill(self, signum: Any) -> None:
        """Ranks learn of each other's signals between rounds."""


class _RankRunner(_Runner):
    """Lightning's own would SIGKILL rank 0 when another rank exits, before it has said why or closed its logs."""

    def __init__(self, reserve: Reserve, scripts: _SubprocessScriptLauncher) -> None:
        super().__init__(reserve)
        self._scripts = scripts

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        scripts = self._scripts
        scripts.cluster_environment.validate_settings(scripts.num_processes, scripts.num_nodes)
        if not scripts.cluster_environment.creates_processes_externally:
            os.environ[_PARENT] = str(os.getpid())
            scripts._call_children_scripts()
            del os.environ[_PARENT]
            atexit.register(_end_children, scripts.procs)
            threading.Thread(target=_watch_children_start, args=(scripts.procs,), daemon=True).start()
        elif parent := os.environ.pop(_PARENT, None):
            threading.Thread(target=_end_with_parent, args=(int(parent),), daemon=True).start()
        try:
            return function(*args)
        except RuntimeError as error:
            if is_lost_contact(error) and not isinstance(error, RankError):
                # The lifeline then says which rank, and why.
                raise RankError(f"Lost contact with another rank. {RESUME}") from error
            raise


def _watch_children_start(children: list[subprocess.Popen[bytes]]) -> None:
    """Until the ranks have met, nothing else would notice that one has gone."""
    while not dist.is_initialized():
        for rank, child in enumerate(children, 1):
            if child.poll() is not None and not dist.is_initialized():
                print(f"Local rank {rank} exited with code {child.returncode} before it joined.", file=sys.stderr)
                for each in children:
                    each.kill()
                os._exit(1)
        time.sleep(_POLL_SECONDS)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def _end_children(children: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + (_EXIT_SECONDS if dist.is_initialized() else 0)
    if dist.is_initialized() and dist.get_backend() == "gloo":
        # This fails any collective in which a rank still waits for this one.
        dist.destroy_process_group()
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(deadline - time.monotonic())
        child.kill()
        child.wait()
