"""What an earlier release stored still opens, whole. Never regenerate these files to make a test pass."""

import json
from pathlib import Path

import pytest

from rl_lightning import load_policy
from rl_lightning.algorithms import ALGORITHMS
from rl_lightning.cli import main
from rl_lightning.runtime.checkpoint import FORMAT, read_checkpoint

FROZEN = Path(__file__).parent / "frozen"
CHECKPOINTS = pytest.mark.parametrize(
    "path", sorted(FROZEN.glob("*/*.ckpt")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)


def test_every_algorithm_has_a_frozen_checkpoint_in_the_current_format():
    assert ALGORITHMS.keys() <= {path.stem for path in (FROZEN / f"format{FORMAT}").glob("*.ckpt")}


@CHECKPOINTS
def test_it_acts_as_it_did(path):
    policy = load_policy(path)
    for step in json.loads(path.with_suffix(".json").read_text()):
        assert policy.act(step["observation"]) == pytest.approx(step["action"], abs=1e-4)


@CHECKPOINTS
@pytest.mark.filterwarnings("error:The envs cannot be restored")
def test_it_resumes_with_its_optimiser_and_open_episodes(path):
    Path("recorded").symlink_to(FROZEN.parent / "recorded")
    main(
        ["fit", "--ckpt_path", str(path), "--run_dir", "run", "--trainer.max_steps", "-1", "--trainer.logger", "false"]
    )
    before, after = read_checkpoint(path), read_checkpoint("run/last.ckpt")
    assert (before["global_step"], after["global_step"]) == (64, 128)
    updates = [each["optimizer_states"][0]["state"][0]["step"] for each in (before, after)]
    assert updates[1] >= 2 * updates[0] > 0
