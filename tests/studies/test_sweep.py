"""`sweep`, with real processes, Optuna storage and MLflow store."""

import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rl_lightning import Resources
from rl_lightning.errors import ResourceError
from rl_lightning.runtime import gpus
from rl_lightning.runtime.tracking.store import Store
from rl_lightning.studies.ledger import Ledger
from rl_lightning.studies.slots import plan_slots
from rl_lightning.studies.space import Space
from rl_lightning.studies.trial import Trial

# A trial's return is its env's length, and a length of 0 fails.
ENV = """
import time
from tests.probes import Constant

class Env(Constant):
    def __init__(self, length=1, pause=0.0):
        super().__init__(length=length)
        self.pause = pause

    def step(self, action):
        time.sleep(self.pause)
        if not self.length:
            raise ValueError("no such length")
        return super().step(action)
"""
SWEEP = (
    "sweep --model A2C --data.env my_env:Env --data.total_steps 40 --data.val_every 20 --data.val_episodes 1 "
    "--data.test_episodes 1 --jobs 2"
)


@pytest.fixture(autouse=True)
def my_env(empty_folder):
    Path("my_env.py").write_text(ENV)


def table(folder):
    return list(csv.DictReader(Path(folder, "trials.csv").read_text().splitlines()))


def test_a_grid_survives_a_failing_trial_nests_its_runs_and_writes_the_best_config(cli, refused, resolved):
    line = f"{SWEEP} --run_dir s --seeds [4,5] --grid.data.env_kwargs.length [0,3]"
    code, out, _ = cli(line)
    assert code == 0
    assert "no such length" in out
    assert [(row["state"], row["score"], row["seed 5"]) for row in table("s")] == [
        ("failed", "", ""),
        ("finished", "3.0", "3.0"),
    ]
    assert resolved("--config s/best.yaml")["data"]["env_kwargs"] == {"length": 3}

    client = Store().connect()
    runs = client.search_runs([client.get_experiment_by_name("rl-lightning").experiment_id])
    names = {run.info.run_id: run.info.run_name for run in runs}
    tree = {run.info.run_name: (names.get(run.data.tags.get("mlflow.parentRunId")), run.info.status) for run in runs}
    wanted = {"s": (None, "FINISHED"), "s-0": ("s", "FAILED"), "s-1": ("s", "FINISHED")}
    assert (wanted | {f"s-1-seed{seed}": ("s-1", "FINISHED") for seed in (4, 5)}).items() <= tree.items()
    assert "| 3 | 3 to 3 | 2 | 0 | 0 | test of best.ckpt |" in cli("report --sweep s")[1]

    assert "begins" not in cli(line)[1]
    assert "would not compare" in refused(f"{line} --model.lr 0.5")


def test_a_killed_sweep_leaves_no_process_and_goes_on_from_its_checkpoints(cli):
    line = f"{SWEEP} --run_dir s --seeds [0] --data.env_kwargs.pause 0.05 --trainer.logger false"
    sweep = subprocess.Popen([sys.executable, "-m", "rl_lightning", *line.split()], stdout=subprocess.DEVNULL)
    while not Path("s/trial-0/seed-0/validations.json").exists():
        assert sweep.poll() is None
        time.sleep(0.02)
    children = psutil.Process(sweep.pid).children(recursive=True)
    os.kill(sweep.pid, signal.SIGKILL)
    sweep.wait()
    psutil.wait_procs(children, timeout=1)
    assert cli(line)[0] == 0
    assert all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children)
    assert [(row["trial"], row["state"]) for row in table("s")] == [("0", "finished")]
    assert "esum" in Path("s/trial-0/seed-0/log.txt").read_text()


def test_two_folders_share_a_search_through_its_storage(cli):
    cli("fit --model A2C --data.env my_env:Env --data.total_steps 0 --run_dir first --trainer.logger false")
    search = "--init_from first/best.ckpt --search.data.env_kwargs.length '{low: 1, high: 9}'"
    search += " --storage journal.log --name both"
    search += " --jobs 1"
    for folder, trials in (("here", 1), ("there", 3)):
        assert cli(f"{SWEEP} {search} --seeds [0] --trainer.logger false --run_dir {folder} --trials {trials}")[0] == 0
    assert sorted(path.name for path in Path("there").glob("trial-*")) == ["trial-1", "trial-2"]
    rows = table("there")
    assert [float(row["score"]) for row in rows] == [float(row["data.env_kwargs.length"]) for row in rows]
    assert len(rows) == 3


@pytest.mark.parametrize(("values", "is_pruned"), [([99.0, 1.0, 1.0], True), ([1.0, 1.0, 9.0], False)])
def test_a_trial_is_pruned_once_it_lags_behind_the_finished_ones(values, is_pruned):
    ledger = Ledger("sweep", Path(), None, "max", {})

    def trained(scores):
        record = ledger.ask(100)
        trial = Trial(record, Path(f"trial-{record.number}"), [0, 1], "last")
        trial.runs[0].folder.mkdir(parents=True)
        verdicts = []
        for step, score in enumerate(scores):
            trial.runs[0].add_validation(step, score)
            verdicts.append(trial.should_prune())
        return record, verdicts

    for score in (2.0, 4.0, 6.0, 8.0):
        record, verdicts = trained([score] * 3)
        assert not any(verdicts)
        ledger.tell(record, "COMPLETE", score)
    assert trained(values)[1] == [False, False, is_pruned]


def test_open_trials_belong_to_the_folder_wherever_it_is():
    def opened(folder):
        return Ledger("s", Path(folder), "journal.log", "max", {})

    opened("here").ask(2)
    Path("here").rename("moved")
    assert [len(opened(folder).interrupted()) for folder in ("moved", "here")] == [1, 0]


def test_a_search_draws_within_its_ranges_and_keeps_lists_whole():
    space = Space({}, {"model": {"lr": {"low": 1e-5, "high": 1e-2, "log": True}, "hidden_sizes": [[8], [8, 8]]}})
    ledger = Ledger("sweep", Path(), None, "max", {})
    points = [space.choose(ledger.ask(20)) for _ in range(20)]
    assert 1e-5 <= min(point["model.lr"] for point in points) < 1e-4
    assert {str(point["model.hidden_sizes"]) for point in points} == {"[8]", "[8, 8]"}
    assert ledger.ask(20) is None


def test_runs_share_the_gpus_that_there_are(monkeypatch):
    monkeypatch.setattr(gpus, "count", lambda: 2)
    monkeypatch.setattr(gpus, "names", lambda: ["0", "1"])
    slots = plan_slots(Resources(num_gpus=0.5), {}, 0, 4)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["0", "1", "0", "1"]
    with pytest.raises(ResourceError, match="room for 4 runs"):
        plan_slots(Resources(num_gpus=0.5), {}, 0, 5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid.lr [1]", "Unknown flag --grid.lr. Did you mean 'grid.model.lr'?"),
        ("--grid.model.gamma [0.1,0.2] --model.lr -1", "lr"),
        ("--grid.model.lr 0.1", "must be a list"),
        ("--grid.seed_everything [1,2]", "Use --seeds"),
        ("--search.model.lr '{low: 0, high: 1, log: true}'", "With log"),
        ("--grid.model.lr [0.1] --search.model.gamma [0.9]", "not both"),
        ("--seeds [1,1]", "different seeds"),
        ("--storage a.log", "--name"),
        ("--run_dir memory://bucket/a", "not a URL"),
    ],
)
def test_mistakes_are_refused_before_any_trial(refused, flags, message):
    assert message in refused(f"{SWEEP} {flags}")


def test_no_steps_is_a_dry_run_that_builds_each_trial_and_checks_its_resources(cli):
    dry = "sweep --model a2c --data.env CartPole-v1 --data.total_steps 0 --tags.a b"
    code, out, _ = cli(f"{dry} --grid.model.lr [0.1,0.2] --run_dir a")
    assert (code, out.count("finished")) == (0, 2)
    assert ("Train it" in out, [path.name for path in Path("a").iterdir()]) == (False, ["dry-run"])
    assert not Path("mlflow.db").exists()
    assert cli(f"{dry} --resources.num_gpus 64 --run_dir b")[0] == 1
    code, out, _ = cli(f"{dry} --grid.data.env [CartPole-v1,Absent-v0] --run_dir c")
    assert (code, "Absent" in out.partition("failed")[2]) == (1, True)
