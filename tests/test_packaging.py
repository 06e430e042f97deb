"""The wheel holds everything that a run needs, outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.conftest import ROOT


def test_a_preset_runs_from_the_wheel_in_an_empty_folder_without_a_warning(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    Path("empty").mkdir()
    script = "import rl_lightning.cli as cli; print(cli.__file__); cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "fit", "--config", "ppo/cartpole", "--data.total_steps", "256"],
        cwd="empty",
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith(str(tmp_path / "site"))
    assert "Results are in runs/ppo-CartPole-v1-" in result.stdout
    assert Path("empty/mlflow.db").exists()
