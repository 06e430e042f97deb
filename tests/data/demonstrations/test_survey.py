import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rl_lightning import DemonstrationError, EnvDataModule, Spaces
from rl_lightning.data.demonstrations import survey as module
from tests.data.demonstrations.writing import counting, write_zarr
from tests.support import RECORDED

COUNT = counting()[:, None]


def survey(path, action_space=None, **arguments):
    demonstrations = EnvDataModule(demonstrations=path, **arguments).demonstrations
    of_env = action_space and Spaces.of(spaces.Box(0, 999, (1,)), action_space)
    return module.survey(demonstrations, of_env or demonstrations.spaces([], None))


def test_the_facts_are_in_the_recordings_own_units():
    path = write_zarr(action=COUNT + 1, reward=np.ones(14), force=COUNT, timestamp=counting(), seed=np.arange(3))
    found = survey(path, spaces.Box(0, 500, (1,)))
    assert (found.episodes, found.steps, found.lengths, found.fps, found.faults) == (3, 14, (3, 5, 6), None, ())
    assert found.sources == {"observation": ("state",), "action": ("action",), "reward": ("reward",)}
    assert found.passed_over == {
        "force": "the policy does not observe it",
        "timestamp": "it is bookkeeping",
        "seed": "it has no row for each step",
    }
    assert sorted(found.values["observation"].tolist()) == COUNT.tolist()
    assert np.array_equal(found.values["action"], found.values["observation"] + 1)
    assert sorted(found.returns) == [3, 5, 6]


def test_a_large_dataset_is_sampled(monkeypatch):
    monkeypatch.setattr(module, "_SECONDS", 0)
    found = survey(RECORDED / "lerobot-v3.0-video")
    assert (found.format, found.fps, found.episodes, found.steps) == ("LeRobot v3.0", 10, 6, 65)
    assert (found.sampled_episodes, found.sampled_frames, len(found.returns)) == (1, 4, 1)
    assert {name: values.shape for name, values in found.values.items()} == {
        "observation.state": (12, 2),
        "action": (12, 3),
    }


def test_faults_are_listed_and_the_rest_is_still_surveyed():
    found = survey(write_zarr(state=np.where(COUNT == 101, np.nan, COUNT), action=COUNT + 5), spaces.Box(-1, 1, (1,)))
    assert (len(found.values["observation"]), found.returns) == (11, None)
    assert ["state is nan at step 1" in found.faults[0], "11 of 11 actions" in found.faults[1]] == [True, True]
    (fault,) = survey("demo.zarr", demo_episodes=1).faults
    assert "none is left to train on" in fault
    with pytest.raises(DemonstrationError, match=r"action needs \[2\]"):
        survey("demo.zarr", spaces.Box(-1, 1, (2,)))


def test_missing_and_damaged_videos_are_faults():
    videos = shutil.copytree(RECORDED / "lerobot-v2.1-video", Path("copy")) / "videos/chunk-000"
    shutil.rmtree(videos / "observation.images.top")
    (videos / "observation.images.wrist/episode_000004.mp4").write_text("x")
    absent, damaged = survey("copy").faults
    assert "drop_observations '[images.top]'" in absent
    assert "images.wrist in episode 4" in damaged


def test_a_fault_of_every_episode_is_shown_once_and_hides_no_other():
    rows = [f"{episode};{episode},5;1" for episode in range(30) for _ in range(3)]
    Path("log.csv").write_text("\n".join(["episode;x;action", *rows, "30;1;1", "30;;1", "30;1;1"]))
    *kinds, more = survey("log.csv", demo_columns={"separator": ";"}).faults
    assert sorted(("decimal commas" in each, "blank" in each) for each in kinds) == [(False, True), (True, False)]
    assert more == "29 more faults were found."


def test_a_logs_flags_are_said_to_end_its_episodes():
    ends = np.arange(14) % 7 == 6
    np.savez("log.npz", observations=COUNT, actions=COUNT, rewards=np.ones(14), terminals=ends, timeouts=np.zeros(14))
    reasons = survey("log.npz").passed_over
    assert reasons["terminals"] == reasons["timeouts"] == "it only says where episodes end"
