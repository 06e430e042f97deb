"""Videos, read back from their files."""

import csv
from pathlib import Path

import av
import numpy as np
import pytest

from rl_lightning import ConfigError, make_trainer
from rl_lightning.envs.making import EnvRecipe
from rl_lightning.envs.rendering import Camera, render_without_display
from rl_lightning.randomness import seed_globals
from rl_lightning.runtime.tracking.store import Store
from tests.probes import Constant
from tests.support import same_weights, small, small_data


def frames(path):
    with av.open(str(path)) as movie:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in movie.decode(video=0)])


def test_the_test_command_films_its_first_episode(cli):
    cli("fit --model A2C --data.env CartPole-v1 --data.total_steps 0 --run_dir a --trainer.logger false")
    code, out, _ = cli("test --ckpt_path a/last.ckpt --video --data.test_episodes 2")
    (path,) = Path("a/videos").iterdir()
    assert code == 0
    assert str(path) in out
    film, first = frames(path), next(csv.DictReader(Path("a/test_episodes.csv").read_text().splitlines()))
    assert film.shape == (int(float(first["length"])) + 1, 400, 600, 3)
    assert np.abs(film[0].astype(int) - film[-1]).max() > 100


def test_validation_logs_videos_and_training_is_as_it_would_have_been():
    models = [small("ppo"), small("ppo")]
    for model, video in zip(models, (False, True), strict=True):
        seed_globals(0)
        trainer = make_trainer(str(video), video=video, enable_progress_bar=False, accelerator="cpu")
        trainer.fit(model, small_data("ppo", val_every=48))
    assert same_weights(*models)
    logged = Store().connect().list_artifacts(trainer.logger.run_id, "videos")
    assert [each.path for each in logged] == ["videos/val-000000048.mp4", "videos/val-000000096.mp4"]


def test_an_env_that_cannot_render_is_refused_before_training():
    model = small("a2c")
    with pytest.raises(ConfigError, match="cannot render"):
        make_trainer("a", video=True, logger=False).fit(model, small_data("a2c", env=Constant, val_every=48))
    assert model.steps == 0


@pytest.mark.parametrize("env", ["pusht", "predator-prey", "MinAtar/Breakout-v1", "mpe2.simple_spread_v4:parallel_env"])
def test_tasks_render_with_no_display(env):
    render_without_display()
    camera = Camera(EnvRecipe(env, {}))
    camera.envs.reset([0])
    frame = camera.frame()
    camera.close()
    assert frame.dtype == np.uint8
    assert frame.std() > 5
