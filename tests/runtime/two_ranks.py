"""Runs a function on real ranks that are forked from one server, so that torch is imported only once."""

import multiprocessing
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload([__name__, "tests.support", "rl_lightning.runtime.trainer", "torch._dynamo", "pytest"])


def on_ranks(function, count=2, variables=lambda rank: {"LOCAL_RANK": rank}, seconds=240):
    """What `function(rank)` returned or raised on each rank. A rank that did neither gives its exit code."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_network_port()}
    with TemporaryDirectory() as folder:
        outcomes = [Path(folder, str(rank)) for rank in range(count)]
        processes = [
            _SERVER.Process(
                target=_run,
                args=(cloudpickle.dumps(function), rank, {**os.environ, **meeting, **variables(rank)}, outcome),
            )
            for rank, outcome in enumerate(outcomes)
        ]
        deadline = time.monotonic() + seconds
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
                assert not process.is_alive(), "a rank hangs"
        finally:
            for process in processes:
                process.kill()
        return [
            torch.load(outcome, weights_only=False) if outcome.exists() else process.exitcode
            for outcome, process in zip(outcomes, processes, strict=True)
        ]


def results(function, **arguments):
    """As `on_ranks`, where no rank may fail."""
    outcomes = on_ranks(function, **arguments)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def _run(function, rank, variables, path):
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        outcome = cloudpickle.loads(function)(rank)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        outcome = error
    torch.save(outcome, path)
