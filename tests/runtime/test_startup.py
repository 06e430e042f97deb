"""What makes a start quick changes nothing that a user can see."""

import gc
import importlib
import os
import sqlite3
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.resources import files

import pytest
from sqlalchemy import Engine, event

from rl_lightning.memory import paused_collector
from rl_lightning.runtime.postponing import postponed
from rl_lightning.runtime.tracking.store import Store, sqlite_uri
from tests.conftest import ROOT

INIT = """
import time
from my_shop import cellar
from my_shop.till import Till
cellar.openings += 1
time.sleep(0.05)
sign = "open"
"""


@pytest.fixture
def shop(tmp_path, monkeypatch):
    (tmp_path / "my_shop").mkdir()
    for name, text in {"__init__": INIT, "till": "class Till: pass", "cellar": "openings = 0"}.items():
        (tmp_path / "my_shop" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield postponed("my_shop", {"Till": "till"}, sign="soon")
    for name in [name for name in sys.modules if name.startswith("my_shop")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "finish",
    [
        lambda _: importlib.import_module("my_shop"),
        lambda _: importlib.import_module("my_shop.cellar"),
        lambda held: held.time,
    ],
)
def test_a_postponed_package_runs_once_for_whoever_next_wants_it(shop, finish):
    with shop:
        import my_shop
        from my_shop import Till, sign
    assert sign == "soon"
    assert [name for name in sys.modules if name.startswith("my_shop")] == ["my_shop.till"]

    finish(my_shop)
    assert sys.modules["my_shop"] is my_shop
    assert (my_shop.sign, my_shop.cellar.openings, my_shop.Till, my_shop.till.Till) == ("open", 1, Till, Till)
    assert "__getattr__" not in vars(my_shop)
    assert (files("my_shop") / "__init__.py").read_text() == INIT


def test_threads_wait_for_the_whole_package(shop):
    with shop:
        pass
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: importlib.import_module("my_shop").sign, range(4))) == ["open"] * 4
    assert sys.modules["my_shop.cellar"].openings == 1


def test_a_name_that_was_not_foreseen_finishes_the_package_at_once(shop):
    with shop:
        from my_shop import cellar
    assert (cellar.openings, sys.modules["my_shop"].sign) == (1, "open")


def test_a_pause_keeps_no_garbage_for_good():
    class Knot:
        pass

    with paused_collector():
        knot = Knot()
        knot.ends = [[knot] for _ in range(100_000)]
    alive = weakref.ref(knot)
    del knot
    gc.collect()
    assert gc.isenabled()
    assert alive() is None


def test_only_a_draft_of_a_database_does_not_wait_for_the_disk(tmp_path):
    modes = {}

    def note(connection, cursor, statement, *_):
        if statement.lstrip().startswith(("CREATE", "INSERT")):
            mode = cursor.connection.execute("PRAGMA synchronous").fetchone()[0]
            modes.setdefault(os.path.basename(connection.engine.url.database), set()).add(mode)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        Store(sqlite_uri(tmp_path / "new.db")).connect().create_experiment("first")
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    assert modes[".new.db.draft"] == {0}
    assert 0 not in modes["new.db"]
    with closing(sqlite3.connect(tmp_path / "new.db")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)


STARTS = {
    "python": """
from rl_lightning import PPO, EnvDataModule, make_trainer
make_trainer().fit(PPO(rollout_steps=32), EnvDataModule("CartPole-v1", total_steps=64))
""",
    "command": """
from rl_lightning.cli import main
main("fit --model PPO --model.rollout_steps 32 --data.env CartPole-v1 --data.total_steps 64".split())
""",
}
AFTERWARDS = """
import sys
assert not (found := {"torchmetrics", "scipy.signal", "matplotlib", "transformers"} & set(sys.modules)), found
# A module that could be imported before its package has run might meet itself in a cycle.
import pkgutil
for name, module in list(sys.modules.items()):
    if name.startswith("torchmetrics.") and hasattr(module, "__path__"):
        assert all(f"{name}.{each.name}" in sys.modules for each in pkgutil.iter_modules(module.__path__)), name

import lightning, torch
from torchmetrics.aggregation import MeanMetric
mean = MeanMetric()
mean.update(3.0)
assert mean.plot()[1].lines[0].get_ydata() == [3.0]

import scipy.signal, torchmetrics
assert all(hasattr(torchmetrics, name) for name in torchmetrics.__all__) and scipy.signal.hamming
assert torchmetrics.Metric is torchmetrics.metric.Metric is lightning.pytorch.core.module.Metric
assert torchmetrics.utilities.plot._AX_TYPE.__name__ == "Axes" and torchmetrics.utilities.data.dim_zero_cat
accuracy = torchmetrics.Accuracy("binary")
assert accuracy(torch.tensor([1, 0]), torch.tensor([1, 1])) == 0.5 and accuracy.plot()
"""


@pytest.mark.parametrize("start", STARTS)
def test_a_run_leaves_torchmetrics_unfinished_and_a_user_gets_all_of_it(start, tmp_path):
    variables = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}
    command = [sys.executable, "-c", STARTS[start] + AFTERWARDS]
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
