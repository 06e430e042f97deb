"""Ranks that the command line, a script, torchrun or SLURM starts."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from rl_lightning import ConfigError, ResourceError, Resources, make_trainer
from rl_lightning.runtime import cluster
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from tests.runtime.test_distributed import at_step, ours, sending, stock, train
from tests.runtime.two_ranks import on_ranks, results
from tests.support import same_weights

FIT = [sys.executable, "-m", "rl_lightning", "fit", "--model", "A2C", "--run_dir", "run"]
TWO_RANKS = ["--resources.num_gpus", "2", "--resources.fake_gpus"]


def survivors():
    """The processes, other than this one and its fork server, that work in the test's folder."""
    everyone = psutil.process_iter(["cwd", "cmdline"])
    here = [each for each in everyone if each.info["cwd"] == os.getcwd() and each.pid != os.getpid()]
    return [each for each in here if "multiprocessing" not in str(each.info["cmdline"])]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_the_command_line_says_everything_once():
    done = run(*FIT, *TWO_RANKS, "--data.env", "CartPole-v1", "--data.total_steps", "200", "--data.val_every", "100")
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.splitlines()
    assert len(set(lines)) == len(lines)
    assert sum(line.startswith("Finished at step 200") for line in lines) == 1
    assert len(read_checkpoint("run/last.ckpt")[KEY]["run"]["ranks"]) == 2
    assert not survivors()


def test_the_command_line_reports_another_ranks_error_once():
    Path("arm.py").write_text(
        "import os\nfrom tests.probes import Constant, Faulty\n"
        "def make():\n    return Faulty('reward') if os.environ['LOCAL_RANK'] == '1' else Constant()\n"
    )
    done = run(*FIT, "--trainer.devices", "2", "--trainer.accelerator", "cpu", "--data.env", "arm:make")
    assert done.returncode == 1
    baseline, line = done.stderr.splitlines()
    assert baseline.startswith("The validation at step 0 failed")
    assert line.startswith("Rank 1 failed: Env 0")
    assert not survivors()


def test_no_rank_outlives_a_killed_first_one():
    command = [*FIT, *TWO_RANKS, "--data.env", "CartPole-v1", "--trainer.logger", "false", "--model.compile", "false"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        while not Path("run/last.ckpt").exists() and first.poll() is None:
            time.sleep(0.1)
        first.kill()
        assert first.communicate(timeout=60)[1].startswith("Rank 0 was killed or crashed.")
    assert not psutil.wait_procs(survivors(), timeout=30)[1]


def test_a_stock_trainer_launches_its_own_ranks():
    Path("script.py").write_text(
        "import torch\nfrom tests.support import *\n"
        "trainer, model, data = quiet_trainer(devices=2), small('ppo'), small_data('ppo', val_every=32)\n"
        "trainer.fit(model, data)\ntrainer.test(model, data)\ntrainer.save_checkpoint('ppo.ckpt')\n"
        "torch.save(model.state_dict(), f'{trainer.global_rank}.pt')\ntrainer.strategy.barrier()\n"
    )
    done = run(sys.executable, "script.py")
    assert done.returncode == 0, done.stderr
    assert same_weights(torch.load("1.pt"), read_checkpoint("ppo.ckpt")["state_dict"])


def torchrun(rank, restarts=0):
    """Two machines of one rank."""
    shared = {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_RESTART_COUNT": restarts, "WORLD_SIZE": 2}
    return shared | {"RANK": rank, "GROUP_RANK": rank, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}


def srun(rank, restarts=0, job=77):
    shared = {"SLURM_JOB_ID": job, "SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "SLURM_NNODES": 1, "SLURM_NODEID": 0}
    return shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_RESTART_COUNT": restarts, "SLURM_STEP_ID": 0}


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """The file in which a stand-in for scontrol notes its arguments."""
    program = tmp_path / "bin" / "scontrol"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\necho "$@" >> requests\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path / "requests"


def job(build, number, step=40):
    """A command that is signalled on one rank, in the middle of a round, unless it starts beyond that round."""

    def command(rank):
        trainer = build(callbacks=[at_step(step, sending(number), "on_before_optimizer_step")] * rank)
        return train(trainer, "ppo", total_steps=128, normalize_observations=True)

    return command


def undisturbed():
    return results(job(stock, signal.SIGUSR1, step=None))[0]


@pytest.mark.parametrize(
    "build",
    [lambda **more: ours(devices=None, **more), lambda **more: ours(None, devices=None, **more), stock],
    ids=["run_dir", "default folder", "stock"],
)
def test_a_preempted_job_requeues_and_resumes_exactly(build, scontrol):
    command = job(build, signal.SIGUSR1, step=64)
    assert [stop.code for stop in on_ranks(command, variables=srun)] == [128 + signal.SIGUSR1] * 2
    assert scontrol.read_text() == "requeue 77\n"
    (saved,) = [*Path().glob("**/last.ckpt"), *Path().glob("hpc_ckpt_*")]
    assert read_checkpoint(saved)[KEY]["steps"] == 64

    first, second = results(command, variables=lambda rank: srun(rank, restarts=1))
    assert same_weights(first, second)
    assert same_weights(first, undisturbed())
    assert scontrol.read_text() == "requeue 77\n"


def test_a_job_that_cannot_be_requeued_says_so(scontrol, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "80", "SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "3"}.items():
        monkeypatch.setenv(name, value)
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$2 is not requeueable" >&2\nexit 1\n')
    assert cluster.requeue() == "Job 77_3 could not be requeued: 77_3 is not requeueable"


def test_a_cancelled_job_is_not_requeued_and_no_other_job_takes_its_run(scontrol):
    command = job(ours, signal.SIGTERM, step=64)
    assert [stop.code for stop in on_ranks(command, variables=srun)] == [128 + signal.SIGTERM] * 2
    assert not scontrol.exists()
    refusal, _ = on_ranks(command, variables=lambda rank: srun(rank, restarts=1, job=78))
    assert "already holds a run" in str(refusal)


def test_a_restart_by_torchrun_resumes_exactly_though_no_machine_counted_it():
    def command(step):
        return job(lambda **more: ours(devices=None, checkpoint_every=32, **more), signal.SIGKILL, step)

    def agents(*names):
        for name in names:
            Path(name).mkdir(exist_ok=True)
        return lambda rank: torchrun(rank) | {"TORCHELASTIC_ERROR_FILE": f"{names[rank]}/attempt_0/0/error.json"}

    assert on_ranks(command(96), variables=agents("a", "b"))[1] == -signal.SIGKILL
    refusal, _ = on_ranks(command(32), variables=agents("another", "job"))
    assert "already holds a run" in str(refusal)
    # The first machine has been replaced.
    first, _ = results(command(32), variables=agents("c", "b"))
    assert same_weights(first, undisturbed())


def test_one_machines_count_of_restarts_decides_for_all():
    def decide(rank):
        torch.distributed.init_process_group("gloo")
        Path("run").mkdir(exist_ok=True)
        Path("run", mark := cluster.job_mark("fit")).touch()
        return str(cluster.earlier_attempt(mark, [Path("run")]))

    assert results(decide, variables=lambda rank: torchrun(rank, restarts=rank)) == ["run", "run"]


def test_a_batch_script_with_no_srun_waits_for_nobody(monkeypatch):
    for name, value in srun(0).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("SLURM_STEP_ID")
    trainer = ours(devices=None)
    train(trainer, "ppo", total_steps=32)
    assert (trainer.world_size, cluster.requeue_signal(trainer)) == (1, signal.SIGUSR1)
    assert not make_trainer(accelerator="cpu", devices=3).strategy.cluster_environment.creates_processes_externally
    with pytest.raises(ResourceError, match="Put srun before it"):
        make_trainer(accelerator="cpu", num_nodes=2)


@pytest.mark.parametrize("launcher", [torchrun, srun])
def test_a_request_that_the_launcher_contradicts_is_refused(launcher, monkeypatch):
    for name, value in launcher(0).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ResourceError, match="asks for 3 on each"):
        make_trainer(accelerator="cpu", devices=3)
    with pytest.raises(ConfigError, match="Start it directly"):
        Resources(local_mode=True).trainer_kwargs()
