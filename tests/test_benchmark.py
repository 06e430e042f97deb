"""The speed benchmark's own arithmetic: its turns, returns, memory and ratios."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from speed import stopwatch
from speed.tables import MEAN_OF, Figures, closing_lines, rows
from speed.works import WORKS, Work


def read_returns(path):
    return [float(line) for line in path.read_text().splitlines()]


def test_returns_are_those_of_each_envs_last_ten_whole_episodes(tmp_path):
    rewards, ends = np.arange(25.0)[:, None] * [1, 2, 3], np.zeros((25, 3), bool)
    ends[:24, 0] = ends[[2, 4], 1] = True
    stopwatch.write_returns(tmp_path / "returns", rewards, ends)
    assert read_returns(tmp_path / "returns") == [np.mean(range(14, 24)), np.mean([0 + 2 + 4, 6 + 8])]


@pytest.mark.parametrize("is_vector", [False, True])
def test_one_env_ends_the_turns_as_the_marked_rounds_begin(tmp_path, monkeypatch, is_vector):
    work = Work("", "ppo", "CartPole-v1", 2, 3, 23, 2, 6, 1, 1e-3, is_vector=is_vector)
    envs, turns, step = [stopwatch.make_env(work, tmp_path / "returns") for _ in range(1 if is_vector else 2)], [], 0
    monkeypatch.setattr(stopwatch, "end_turn", lambda: turns.append(step))
    for env in envs:
        env.reset(seed=0)
    for step in range(work.rounds * work.round_steps):  # noqa: B007
        for env in envs:
            if env.step(np.zeros(2, int) if is_vector else 0)[2] is True:
                env.reset()
    assert turns == list(range(0, 67, 6))
    # A pole that is always pushed one way falls in 8 to 11 steps.
    assert read_returns(tmp_path / "returns") == pytest.approx([9.5, 9.5], abs=1.5)


HOLDER = """
import mmap, os, sys, time
from speed.turns import end_turn

kind, when = sys.argv[1:]
size = 40 * 2**20
held = mmap.mmap(-1, size, mmap.MAP_SHARED if kind == "shared" else mmap.MAP_PRIVATE)
held[::4096] = b"x" * (size // 4096)
if when == "closing":
    end_turn()
ready, done = os.pipe(), os.pipe()
if not os.fork():
    os.close(done[1])
    if kind != "inherited":
        held[::4096] = b"y" * (size // 4096)
    os.write(ready[1], b".")
    os.read(done[0], 1)
    os._exit(0)
os.read(ready[0], 1)
time.sleep(2) if when == "closing" else end_turn()
os.close(done[1])
os.wait()
"""
# A process's peak starts at its parent's, and pytest is large.
JUDGE = """
import pathlib, sys
from speed.turns import Contestant, take_turns

take_turns(run := Contestant(sys.argv[1:], pathlib.Path.cwd(), 1, {}, timed_turns=1))
print(run.megabytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
@pytest.mark.parametrize(
    ("kind", "when", "copies"),
    [("copied", "training", 2), ("copied", "closing", 2), ("inherited", "training", 1), ("shared", "training", 1)],
)
def test_memory_takes_in_child_processes_and_counts_each_page_once(tmp_path, kind, when, copies):
    command, variables = [sys.executable, "-S", "-c"], {"PYTHONPATH": str(Path(stopwatch.__file__).parents[1])}
    output = subprocess.check_output([*command, JUDGE, *command, HOLDER, kind, when], cwd=tmp_path, env=variables)
    assert 40 * copies < float(output) < 40 * copies + 30


def runs(**speeds):
    return {library: Figures(speed, 2.0, 0.0, 100.0, None) for library, speed in speeds.items()}


def test_ratios_are_taken_within_each_repeat():
    repeats = [runs(ours=60, sb3=10, sbx=20, rejax=120), runs(ours=20, sb3=5, sbx=20, rejax=80)]
    ours, sb3, sbx, rejax = ([cell.strip() for cell in line.split("|")[2:7]] for line in rows(WORKS["ppo"], repeats))
    assert ours == ["ours", "40", "5.00 (4.00–6.00)", "2.00 (1.00–3.00)", "0.38 (0.25–0.50)"]
    assert sb3[2:] == ["", "", ""]
    assert sbx[2:] == ["3.00 (2.00–4.00)", "", ""]
    assert "own envs" in rejax[0]


def test_the_mean_is_of_its_five_works_or_is_left_out():
    results = {name: [runs(ours=2**power, sb3=1)] for power, name in enumerate([*MEAN_OF, "pong"])}
    results["pong"] = [runs(sb3=1) | {"ours": Figures(1, start, 0.0, 150.0, None)} for start in (20.0, 6.0)]
    speed, start, memory = closing_lines(results)
    assert "4.00 (4.00–4.00)" in speed
    assert "1.00 (1.00–3.00)" in start
    assert "1.00 (1.00–1.50)" in memory
    del results["dqn"]
    assert not any("mean" in line for line in closing_lines(results))
