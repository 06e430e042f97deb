"""Requests for devices. The GPUs are injected, so a learner that gets one is placed but cannot be trained."""

import itertools
import math
import os
import warnings
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy

from rl_lightning import A2C, ConfigError, EnvDataModule, ResourceError, Resources, make_trainer
from rl_lightning.cli import main
from rl_lightning.runtime import strategies
from tests.probes import Constant, Strict
from tests.runtime.two_ranks import results

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
WORKERS = 2


@pytest.fixture
def machine(monkeypatch):
    """Call it with a number of GPUs. It returns the memory caps that are set from then on."""
    caps = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *cap: caps.append(cap))
    monkeypatch.setattr(L.pytorch.accelerators.CUDAAccelerator, "is_available", lambda: torch.cuda.device_count() > 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    def install(count):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        return caps

    return install


def cartpole(workers=WORKERS, **arguments):
    defaults = {"env": "CartPole-v1", "num_envs": 2, "total_steps": 20, "val_every": 0}
    return EnvDataModule(num_env_workers=workers, **defaults | arguments)


def granted(trainer, data, look=lambda data: data.worker_devices):
    """What a fit would see on this rank, with no device touched and no process started."""
    launcher = strategies._Runner(trainer.strategy.launcher._reserve)
    return launcher.launch(lambda *_: look(data), A2C(), None, None, data, None, None, trainer=trainer)


@pytest.mark.parametrize("num_gpus", [None, 4])
def test_a_slurm_task_uses_the_one_gpu_that_it_is_shown(num_gpus, machine, monkeypatch):
    machine(1)
    job = {"NTASKS": 4, "NTASKS_PER_NODE": 4, "STEP_ID": 0, "GPUS_PER_TASK": 1, "PROCID": 3, "LOCALID": 3, "NODEID": 0}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    trainer = make_trainer(resources=Resources(num_gpus, num_gpus_per_worker=0), **QUIET)
    assert (trainer.world_size, trainer.num_devices, trainer.strategy.root_device) == (4, 4, torch.device("cuda", 0))
    assert granted(trainer, cartpole()) == ["", ""]


def test_srun_needs_no_count_of_tasks_per_node_but_an_even_spread(monkeypatch):
    job = {"NTASKS": 4, "NNODES": 2, "STEP_ID": 0, "STEP_TASKS_PER_NODE": "2(x2)", "NTASKS_PER_NODE": 8}
    job |= dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0)
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert make_trainer(**QUIET).num_devices == 2
    monkeypatch.delenv("SLURM_NTASKS_PER_NODE")
    assert make_trainer(**QUIET).world_size == 4
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "3,1")
    with pytest.raises(ResourceError, match="spread its tasks as 3,1"):
        make_trainer(**QUIET)


def matrix(gpus):
    return itertools.product((0, 0.1, 1, gpus + 4), (0, 0.5, 1))


@pytest.mark.parametrize("gpus", [0, 1, 4])
def test_a_request_is_granted_if_its_total_fits(gpus, machine):
    machine(gpus)
    resources, data = Resources(), cartpole()
    for resources.num_gpus, resources.num_gpus_per_worker in matrix(gpus):
        if resources.num_gpus + WORKERS * resources.num_gpus_per_worker > gpus:
            before = psutil.Process().children()
            with pytest.raises(RuntimeError, match=f"Found {gpus} GPUs? on your machine, but the run asks for"):
                L.Trainer(**resources.trainer_kwargs(), **QUIET).fit(A2C(), data)
            assert psutil.Process().children() == before
            continue
        trainer = L.Trainer(**resources.trainer_kwargs(), **QUIET)
        assert str(trainer.strategy.root_device) == ("cuda:0" if resources.num_gpus else "cpu")
        assert [bool(place) for place in granted(trainer, data)] == [bool(resources.num_gpus_per_worker)] * WORKERS
        if not resources.num_gpus:
            trainer.fit(A2C(), data)
            assert trainer.global_step == 20


@pytest.mark.parametrize("gpus", [0, 1, 4])
def test_fake_gpus_are_cpu_ranks(gpus, machine):
    caps = machine(gpus)
    resources = Resources(fake_gpus=True)
    for resources.num_gpus, resources.num_gpus_per_worker in matrix(gpus):
        trainer = L.Trainer(**resources.trainer_kwargs(), **QUIET)
        assert trainer.strategy.parallel_devices == [torch.device("cpu")] * max(1, math.ceil(resources.num_gpus))
        assert granted(trainer, cartpole()) == [""] * WORKERS
    assert not caps


@pytest.mark.parametrize("num_gpus", [0.1, 4])
def test_fake_gpus_train_with_workers(num_gpus):
    def run(rank):
        trainer = L.Trainer(**Resources(num_gpus, 1, fake_gpus=True).trainer_kwargs(), **QUIET)
        trainer.fit(model := A2C(), cartpole(total_steps=80))
        return trainer.global_step, [parameter.tolist() for parameter in model.parameters()]

    first, *others = results(run, count=math.ceil(num_gpus))
    assert first[0] == 80
    assert all(other == first for other in others)


@pytest.mark.parametrize("gpus", [0, 1, 4])
@pytest.mark.parametrize("fake_gpus", [False, True])
def test_local_mode_warns_and_runs_in_this_process(gpus, fake_gpus, machine):
    machine(gpus)
    resources, data, seen = Resources(fake_gpus=fake_gpus, local_mode=True), cartpole(num_envs=None), []
    look = LambdaCallback(on_train_end=lambda *_: seen.append((len(data.call("spec")), psutil.Process().children())))
    for resources.num_gpus, resources.num_gpus_per_worker in matrix(gpus):
        asks = fake_gpus or resources.num_gpus or resources.num_gpus_per_worker
        with pytest.warns(UserWarning, match="local_mode") if asks else warnings.catch_warnings(action="error"):
            arguments = resources.trainer_kwargs()
        trainer = L.Trainer(**arguments, **QUIET, callbacks=[look])
        trainer.fit(A2C(), data)
        assert (trainer.global_step, trainer.world_size, trainer.strategy.root_device.type) == (20, 1, "cpu")
        assert seen[-1] == (WORKERS, psutil.Process().children())
    assert data.num_env_workers == WORKERS


@pytest.mark.parametrize(
    ("num_gpus", "local_mode"), [("0", "false"), *((count, "true") for count in ("0", "0.1", "1", "8"))]
)
def test_a_run_of_no_steps_finishes(num_gpus, local_mode, capsys):
    flags = ["--data.num_envs", "2", "--data.num_env_workers", "2", "--data.total_steps", "0", "--trainer.logger=false"]
    flags += ["--resources.num_gpus", num_gpus, "--resources.local_mode", local_mode]
    with nullcontext() if num_gpus == "0" else pytest.warns(UserWarning, match="local_mode"):
        main(["fit", "--model", "A2C", "--data.env", "CartPole-v1", *flags])
    assert "Finished at step 0." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("gpus", "flags", "asked"),
    [
        (0, "--resources.num_gpus 0.5", "num_gpus=0.5"),
        (0, "--trainer.accelerator gpu", "accelerator=gpu, devices=1"),
        (1, "--trainer.devices 2", "accelerator=auto, devices=2"),
        (2, "--trainer.accelerator cuda --trainer.devices [2]", "accelerator=cuda, devices=[2]"),
        (
            2,
            "--resources.num_gpus 2 --resources.num_gpus_per_worker 0.25",
            "3: 2 for the learner and 0.25 for each of 4",
        ),
    ],
)
def test_the_command_line_says_no_in_one_line(gpus, flags, asked, machine, capsys):
    machine(gpus)
    with pytest.raises(SystemExit, match="1"):
        main(["fit", "--config", "a2c/cartpole", "--data.num_env_workers", "2", *flags.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"Found {gpus} GPU")
    assert f"asks for {asked}" in line
    assert not os.listdir()


@pytest.mark.parametrize(
    ("request_", "devices", "workers", "expected"),
    [
        ((0.5, 0.25), None, 3, ["0", "0", "1"]),
        ((0.1, 0.1), None, 10, ["0"] * 9 + ["1"]),
        ((1, 0.5), None, 3, ["1", "1", "2"]),
        ((0, 2), None, 2, ["0,1", "2,3"]),
        ((1, 1), [1], 2, ["0", "2"]),
        ((None, 1), [0], 2, ["1", "2"]),
        ((1, 0), None, 2, ["", ""]),
        ((1, None), None, 2, None),
    ],
)
def test_workers_get_the_first_devices_with_room(request_, devices, workers, expected, machine):
    machine(4)
    trainer = make_trainer(resources=Resources(*request_), devices=devices, **QUIET)
    assert granted(trainer, cartpole(workers, num_envs=workers)) == expected


def test_each_rank_has_workers_of_its_own(machine, monkeypatch):
    machine(4)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(L.pytorch.utilities.rank_zero_only, "rank", 0)
    assert granted(make_trainer(resources=Resources(2, 0.5), **QUIET), cartpole()) == ["3", "3"]
    monkeypatch.delenv("LOCAL_RANK")
    assert granted(make_trainer(resources=Resources(2, 0.5), **QUIET), cartpole()) == ["2", "2"]


def test_a_share_cannot_span_devices(machine):
    machine(2)
    with pytest.raises(ResourceError, match=r"asks for 1\.8: .* cannot span"):
        granted(make_trainer(resources=Resources(0.6, 0.6), **QUIET), cartpole())


def test_a_worker_sees_only_its_device_and_has_one_thread(machine, monkeypatch):
    class Looking(Constant):
        def variables(self):
            return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]

    machine(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-abc")
    monkeypatch.delenv("OMP_NUM_THREADS")
    data, seen = cartpole(env=Looking), []
    look = LambdaCallback(on_train_end=lambda *_: seen.extend(data.call("variables")))
    make_trainer(resources=Resources(0, 1), callbacks=look, **QUIET).fit(A2C(), data)
    assert seen == [("5", "1"), ("GPU-abc", "1")]


def test_a_fraction_caps_memory_while_the_run_lasts(machine):
    caps = machine(2)
    trainer = make_trainer(resources=Resources(0.1), devices=[1], **QUIET)
    assert granted(trainer, cartpole(), lambda _: list(caps)) == [(0.1, torch.device("cuda:1"))]
    assert caps[-1] == (1.0, torch.device("cuda:1"))


@pytest.mark.parametrize(
    ("ranks", "workers", "variable", "expected"),
    [
        (1, 0, None, (12, None)),
        (1, 6, None, (12, 10)),
        (2, 2, None, (8, 6)),
        (4, 8, None, (4, 1)),
        (4, 8, "12", (12, 3)),
        (1, 8, "12", (12, 8)),
    ],
)
def test_ranks_and_workers_share_the_cores(ranks, workers, variable, expected, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(12)
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    monkeypatch.setenv("OMP_NUM_THREADS", variable) if variable else monkeypatch.delenv("OMP_NUM_THREADS")
    trainer = make_trainer(accelerator="cpu", devices=ranks, **QUIET)
    data = cartpole(workers, num_envs=24)
    assert granted(trainer, data, lambda _: (torch.get_num_threads(), data.acting_threads)) == expected
    assert (torch.get_num_threads(), data.acting_threads) == (12, None)


@pytest.mark.parametrize(
    ("gpus", "arguments", "expected"),
    [
        (0, {}, ["cpu"]),
        (4, {}, ["cuda:0"]),
        (4, {"accelerator": "cpu", "devices": "2"}, ["cpu", "cpu"]),
        (2, {"devices": -1}, ["cuda:0", "cuda:1"]),
        (4, {"accelerator": "gpu", "devices": "1,3"}, ["cuda:1", "cuda:3"]),
        (4, {"resources": Resources(2), "accelerator": "gpu", "devices": 2}, ["cuda:0", "cuda:1"]),
        (0, {"resources": Resources(2, fake_gpus=True), "strategy": DDPStrategy()}, ["cpu", "cpu"]),
    ],
)
def test_the_trainers_own_arguments_work(gpus, arguments, expected, machine):
    machine(gpus)
    assert list(map(str, make_trainer(**arguments, **QUIET).strategy.parallel_devices)) == expected


@pytest.mark.parametrize(
    ("request_", "arguments", "message"),
    [
        ({"num_gpus": 1}, {"accelerator": "cpu"}, "num_gpus=1 contradicts the Trainer's accelerator=cpu"),
        ({"num_gpus": 0}, {"accelerator": "gpu"}, "contradicts"),
        ({"num_gpus": 0.5}, {"devices": 2}, "contradicts the Trainer's devices=2"),
        ({"fake_gpus": True}, {"accelerator": "cuda"}, "fake_gpus=True contradicts"),
        ({"num_gpus": 0.5}, {"strategy": DDPStrategy()}, "need the default strategy"),
        ({"num_gpus": 1.5}, {}, "a fraction of one GPU or a whole number"),
        ({"num_gpus": -1}, {}, "num_gpus must be between"),
        ({"num_gpus_per_worker": math.nan}, {}, "num_gpus_per_worker must be between"),
        ({}, {"devices": 0}, "accelerator=cpu"),
        ({}, {"accelerator": "cpu", "devices": 0.5}, "devices must be a whole number"),
        ({}, {"accelerator": "cpu", "devices": 10_000}, "devices must be at most"),
    ],
)
def test_what_cannot_work_is_refused(request_, arguments, message, machine):
    machine(4)
    resources = Resources()
    vars(resources).update(request_)
    with pytest.raises(ConfigError, match=message):
        make_trainer(resources=resources, **arguments)


def test_gpus_for_no_workers_are_refused(machine):
    machine(1)
    with pytest.raises(ConfigError, match="no workers"):
        make_trainer(resources=Resources(0, 1), **QUIET).fit(A2C(), cartpole(workers=0))


@pytest.mark.parametrize(("width", "expected"), [(64, 1), (256, 2)])
def test_a_small_network_gets_one_thread_while_it_runs(width, expected, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS")
    seen = []
    look = LambdaCallback(on_train_start=lambda *_: seen.append(torch.get_num_threads()))
    make_trainer(callbacks=look, **QUIET).fit(A2C(hidden_sizes=[width] * 2), EnvDataModule(Constant, total_steps=0))
    assert (seen, torch.get_num_threads()) == ([expected], 2)


@pytest.mark.parametrize(("encoder", "variable", "learning"), [("conv", None, 2), ("mlp", None, 1), ("mlp", "2", 2)])
def test_acting_leaves_the_workers_their_cores(encoder, variable, learning, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.setenv("OMP_NUM_THREADS", variable) if variable else monkeypatch.delenv("OMP_NUM_THREADS")
    model, seen = A2C(encoder=encoder, hidden_sizes=[256, 256]), set()

    def note(*_):
        seen.add((torch.is_inference_mode_enabled(), torch.get_num_threads()))

    watch = LambdaCallback(on_train_start=lambda *_: model.policy.network.actor.head.register_forward_hook(note))
    env = partial(Strict, gym.spaces.Box(0, 255, (8, 8, 3), "uint8"), gym.spaces.Discrete(2))
    make_trainer(callbacks=watch, **QUIET).fit(model, cartpole(1, env=env))
    assert (seen, torch.get_num_threads()) == ({(True, 1), (False, learning)}, 2)
