"""`report`, on runs that real fits logged and on known scores."""

import csv
import math
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rl_lightning.studies.groups import group_runs
from rl_lightning.studies.report import ALL_TASKS, Report
from rl_lightning.studies.runs import Run, Scoring
from rl_lightning.studies.statistics import estimate, estimate_curve


def runs(task, scores, status="FINISHED", first_seed=0, **settings):
    settings = {"model": "PPO", "data.env": task} | {f"model.{key}": value for key, value in settings.items()}
    return [
        Run(settings, str(seed), status, {0: 0.0, 100: score - 1}, {Scoring("best.ckpt"): score})
        for seed, score in enumerate(scores, first_seed)
    ]


def rows_of(everything, score="auto", ranges=None):
    return {(row.task, row.method): row for row in Report(group_runs(everything), "return", score, ranges or {}).rows}


def test_the_interquartile_mean_ignores_the_outer_quarters():
    result = estimate(np.array([-1000.0, 1, 2, 3, 4, 5, 6, 1e6]))
    assert result.iqm == 3.5
    assert result.low < 3.5 < result.high
    assert math.isnan(estimate(np.array([7.0])).low)


def test_intervals_cover_the_truth_about_as_often_as_they_say():
    result = estimate(np.random.default_rng(0).normal(5, 1, (100, 20)))
    assert 0.86 <= np.mean((result.low < 5) & (result.high > 5)) <= 0.99


def test_each_task_is_resampled_on_its_own():
    assert estimate(np.zeros(4), np.ones(4)) == (0.5, 0.5, 0.5)


def test_curves_are_compared_where_all_seeds_have_points():
    steps, curve = estimate_curve([{0: 0, 10: 10, 30: 30}, {5: 15, 20: 60}])
    assert steps.tolist() == [5, 10, 20]
    assert curve.iqm.tolist() == [10, 20, 40]


def test_failed_seeds_are_counted_and_a_repeated_seed_counts_once():
    everything = runs("a", [0, 0], "FAILED") + runs("a", [10, 20], first_seed=1) + runs("a", [99], "KILLED", 3)
    row = rows_of(everything)["a", "PPO"]
    assert (row.iqm, row.seeds, row.failed, row.unfinished, row.scored) == (15, 2, 1, 1, "test of best.ckpt")


def test_one_untested_run_puts_all_on_their_last_validation():
    everything = runs("a", [10, 20])
    everything[0].tests = {}
    row = rows_of(everything)["a", "PPO"]
    assert (row.iqm, row.scored) == (14, "validation of last.ckpt")


def test_scores_are_scaled_by_task_before_they_are_joined():
    slow, fast = {"lr": "0.1"}, {"lr": "0.2"}
    everything = runs("a", [0, 0], **slow) + runs("a", [500, 500], **fast)
    everything += runs("b", [-2, -2], **slow) + runs("b", [-1, -1], **fast)
    rows = rows_of(everything)
    assert [rows[ALL_TASKS, f"PPO lr={lr}"].iqm for lr in (0.1, 0.2)] == [0, 1]
    assert rows_of(everything, ranges={"a": [0, 1000], "b": [-2, 0]})[ALL_TASKS, "PPO lr=0.2"].iqm == 0.5


def test_the_command_groups_real_runs_whatever_their_seed_folder_and_workers(cli, refused):
    assert "Run this where you trained" in refused("report")
    fit = "fit --model A2C --data.total_steps 40 --data.val_every 20 --data.val_episodes 1 --data.env"
    constant = f"{fit} tests.probes:Constant --data.env_kwargs.length"
    for flags in ("3 --run_dir a", "3 --seed_everything 1 --data.num_eval_envs 1", "5 --tags.group odd"):
        assert cli(f"{constant} {flags}")[0] == 0
    assert cli(f"{constant} 3 --model.lr 1e30 --model.max_grad_norm null")[0] == 1
    assert cli("report")[0] == 0
    table = [
        (row["task"].partition(" ")[2], row["method"], row["iqm"], row["seeds"], row["failed"])
        for row in csv.DictReader(Path("report/scores.csv").read_text().splitlines())
    ]
    assert table == [
        ("env_kwargs.length=3", "A2C lr=0.0007 max_grad_norm=0.5", "3.0", "2", "0"),
        ("env_kwargs.length=3", "A2C lr=1e+30", "", "0", "1"),
        ("env_kwargs.length=5", "A2C", "5.0", "1", "0"),
    ]
    assert "validation of last.ckpt" in Path("report/report.md").read_text()
    assert np.asarray(Image.open("report/curves.png")).std() > 10

    for other_env in ("", "--data.eval_env_kwargs.length 7"):
        assert cli(f"test --ckpt_path a/best.ckpt --trust_checkpoint --data.test_episodes 1 {other_env}")[0] == 0
    tested = cli("report --stage test")[1]
    assert "| 3 |  | 1 | 0 | 0 | test of best.ckpt | 1 |" in tested
    assert "tested with env_kwargs.length=7 | A2C lr=0.0007 max_grad_norm=0.5 | 7 |" in tested
    assert "| 5 |  | 1 |" in cli("""report --filter "tags.group = 'odd'" """)[1]
    assert "Did you mean" in refused("report --experiment rl-lightnin")
    assert "A filter looks like" in refused("report --filter 'group is odd'")
    assert "val/cost" in refused("report --metric cost")
    assert "no sweep named" in refused("report --sweep other")


@pytest.mark.parametrize("name", ["a|b\\|\n<img>[c](d)", "=$\\frac$"])
def test_names_stay_text(name):
    report = Report(group_runs(runs(name, [-1, -2])), "return", "auto", {})
    report.write(Path("out"))
    unescaped = re.sub(r"\\.", "", report.markdown().splitlines()[2])
    assert (unescaped.count("|"), re.search(r"<|\]\(|\$", unescaped)) == (10, None)
    with Path("out/scores.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["task"], row["iqm"]) == ("'" * name.startswith("=") + name, "-1.5")


def test_many_long_names_stay_inside_the_picture():
    everything = [run for index in range(30) for run in runs("a", [index], note=f"{index} " * 99)]
    Report(group_runs(everything), "return", "auto", {}).write(Path("out"))
    pixels = np.asarray(Image.open("out/curves.png").convert("L"))
    assert min(pixels[[0, -1]].min(), pixels[:, [0, -1]].min()) == 255


def test_a_released_run_joins_newer_ones_that_leave_its_defaults_unset():
    (old,), (new,), (other,) = runs("a", [1]), runs("a", [3], first_seed=1), runs("a", [9], lr="1")
    old.settings, old.is_inferred = old.settings | {"data.eval_max_steps": "30000"}, True
    assert [row.iqm for row in rows_of([old, new, other]).values()] == [2, 9]


def test_a_damaged_database_is_one_line(refused):
    Path("mlflow.db").write_text("no database" * 100)
    assert "not a database" in refused("report")
