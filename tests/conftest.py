import gc
import os
import shutil

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ.pop("MLFLOW_TRACKING_URI", None)

from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytest_plugins = ["tests.commands"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Run each test in a folder of its own, seeded, and with `tests` importable by its subprocesses."""
    from rl_lightning.randomness import seed_globals

    seed_globals(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from rl_lightning.runtime.tracking.store import Store, sqlite_uri

    path = tmp_path_factory.mktemp("template") / "mlflow.db"
    Store(sqlite_uri(path)).connect()
    return path


@pytest.fixture
def database(empty_database):
    """Spares a test the migrations."""
    return Path(shutil.copy(empty_database, "mlflow.db")).absolute()


def pytest_collection_finish():
    # Otherwise every full collection walks through all of torch.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
