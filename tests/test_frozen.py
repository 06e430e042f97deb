"""What an earlier release stored still opens, whole. Never regenerate these files to make a test pass."""

import csv
import json
import shlex
import shutil
from pathlib import Path
from statistics import fmean

import mlflow
import numpy as np
import pytest
import torch

from rl_lightning import ALGORITHMS, DQN, CheckpointError, load_policy
from rl_lightning.algorithms.base import Algorithm
from rl_lightning.cli import main
from rl_lightning.runtime.checkpoint import FORMAT, read_checkpoint
from rl_lightning.runtime.config import describe_arguments
from rl_lightning.runtime.settings import as_released, differences, essentials
from rl_lightning.studies.ledger import SOURCE, Ledger

FROZEN = Path(__file__).parent / "frozen"
CHECKPOINTS = pytest.mark.parametrize(
    "path", sorted(FROZEN.glob("*/*.ckpt")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)


def test_every_algorithm_has_a_frozen_checkpoint_in_the_current_format():
    assert ALGORITHMS.keys() <= {path.stem for path in (FROZEN / f"format{FORMAT}").glob("*.ckpt")}


@pytest.mark.parametrize("name", ["a2c", "dqn", "ppo", "sac"])
def test_todays_defaults_count_as_the_settings_that_the_release_recorded(name):
    def recorded(arguments):
        return as_released(essentials({"model": name.upper()} | {f"model.{k}": str(v) for k, v in arguments.items()}))

    before = read_checkpoint(path := FROZEN / f"format1/{name}.ckpt")["hyper_parameters"]
    now = describe_arguments(Algorithm.load_from_checkpoint(path))
    assert differences(recorded({key: now[key] for key in before if key in now}), recorded(now)) == {}


@CHECKPOINTS
def test_it_acts_as_it_did(path):
    policy = load_policy(path)
    for step in json.loads(path.with_suffix(".json").read_text()):
        if "probabilities" in step:
            chances = np.nansum(policy.probabilities_of(step["observation"]), 0)
            assert chances == pytest.approx(step["probabilities"], abs=1e-5)
        action = policy.act(step["observation"], deterministic=True if policy.spaces.sides else None)
        assert action == pytest.approx(step["action"], abs=1e-4, rel=5e-5)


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
    assert before["state_dict"].keys() == after["state_dict"].keys()


def test_a_dense_decoder_draws_what_it_did():
    world = load_policy(FROZEN / "format1/dreamerv3-pixels.ckpt").world
    image = world.autoencoder.reconstruct(torch.linspace(-1, 1, world.rssm.size)[None])["observation.pixels"]
    assert image[0, :, 2, 4].tolist() == pytest.approx([0.988642, 0.993802, 0.995471], abs=1e-5)


def test_a_plain_head_is_not_taken_for_a_linear_dueling_one():
    with pytest.raises(CheckpointError, match="Keep the saved dueling"):
        DQN.load_from_checkpoint(FROZEN / "format1/dqn-reservoir.ckpt", dueling=True)


def stored(name):
    """A copy of a release's sample, in this folder."""
    return Path(shutil.copytree(FROZEN / "0.1.0" / name, name))


def check_actions(act, folder):
    for step in json.loads((folder / "actions.json").read_text()):
        assert act(np.float32(step["observation"])) == pytest.approx(step["action"], abs=1e-4)


def test_a_pickled_encoder_acts_and_resumes():
    folder = stored("encoder")
    check_actions(load_policy(folder / "last.ckpt", trust=True).act, folder)
    main(shlex.split("fit --ckpt_path encoder/last.ckpt --trust_checkpoint --run_dir run --trainer.logger false"))
    assert read_checkpoint("run/last.ckpt")["global_step"] == 128


def test_a_logged_model_predicts_as_it_did():
    model = mlflow.pyfunc.load_model(str(folder := stored("model")))
    check_actions(lambda observation: model.predict(observation[None])[0], folder)


def test_a_run_is_sent_reported_and_extended_in_its_own_folder():
    folder = stored("run")
    with (folder / "test_episodes.csv").open() as file:
        tested = fmean(float(row["return"]) for row in csv.DictReader(file))
    main(["sync", "run", "--tracking_uri", "sqlite:///mlflow.db"])
    main(["report", "--stage", "test"])
    assert f"{tested}" in Path("report/scores.csv").read_text()
    assert "best.ckpt" in Path("report/report.md").read_text()

    owner = (folder / "config.yaml").read_text().splitlines()[0]
    main(shlex.split("fit --config run/config.yaml --ckpt_path run/last.ckpt --data.total_steps 96"))
    assert (folder / "config.yaml").read_text().splitlines()[0] == owner
    assert read_checkpoint("run/last.ckpt")["global_step"] == 96
    client = mlflow.MlflowClient("sqlite:///mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("rl-lightning").experiment_id])
    assert [point.step for point in client.get_metric_history(run.info.run_id, "val/return")] == [32, 64, 96]


def test_a_stopped_sweep_goes_on():
    folder = stored("sweep")
    finished = (folder / "trials.csv").read_text().splitlines()[1]
    (first_validation,) = json.loads((folder / "trial-1/seed-0/validations.json").read_text())
    main(shlex.split((folder / "command.txt").read_text()))
    _, first, second = (folder / "trials.csv").read_text().splitlines()
    assert (first, second.split(",")[:2]) == (finished, ["1", "finished"])
    validations = json.loads((folder / "trial-1/seed-0/validations.json").read_text())
    assert (validations[0], validations[-1][0]) == (first_validation, 8000)
    assert "normalize_rewards: false" in (folder / "trial-1/seed-0/config.yaml").read_text()


def test_a_stopped_sweep_keeps_the_defaults_that_it_began_with():
    asked = {"model": "DQN", "data.buffer": "ReplayBuffer", "space": "{}"}
    Ledger("sweep", Path(), None, "max", asked | {"data.buffer.capacity": "10000", "data.demo_test_fraction": "0.0"})
    for _ in range(2):
        ledger = Ledger("sweep", Path(), None, "max", asked | {SOURCE: "None"})
        assert ledger.kept == {"data.buffer.capacity": 10_000, "data.demo_test_fraction": 0}
