import os
import pickle
from contextlib import closing

import av
import numpy as np
import psutil
import pytest

from rl_lightning import ConfigError, DemonstrationError, EnvDataModule, Imitation, ReplayBuffer, Window, ranks
from rl_lightning.data.demonstrations.cameras import Augmentation
from rl_lightning.data.demonstrations.loader import DemonstrationLoader
from rl_lightning.envs.images import resize
from tests.data.demonstrations.writing import counting, table_of, windows, write_zarr
from tests.support import RECORDED


def test_diffusion_policys_windows():
    """Observe t − 1 and t, and predict from t − 1 on, with 1 step of padding before and 7 after."""
    table = table_of(write_zarr(lengths=(20, 3)), Imitation(1, actions=16, lead=1, max_padding=7), frame_stack=2)
    batch = table.gather(table.anchors)
    observed, acted = batch["observation.state"][..., 0].tolist(), (batch["action"][..., 0] * 1000).round().tolist()
    assert observed == [[0, 0], *([t - 1, t] for t in range(1, 13)), [100, 100]]
    assert acted[0] == [0, *range(15)]
    assert acted[12] == [*range(11, 20), *[19] * 7]
    assert acted[13] == [100, 100, 101, *[102] * 13]
    assert batch["valid"].sum(1).tolist() == [15, *[16] * 5, *range(15, 8, -1), 3]


@pytest.mark.parametrize("edge", ["stop", "repeat", "cross"])
def test_windows_are_those_of_a_replay_buffer(edge):
    table = table_of(write_zarr(reward=counting()), windows(4, edge), frame_stack=3)
    buffer = ReplayBuffer(100, window=Window(4, edge, frame_stack=3))
    for episode in table.episodes:
        buffer.add(table.rows_of(episode))
    expected = buffer.sample(200)
    anchors = {table.columns["observation.state"][row, 0]: row for row in table.anchors}
    found = table.gather(np.array([anchors[start] for start in expected["observation.state"][:, 0, -1, 0].tolist()]))
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in found)


def draw(loader, sizes):
    with closing(loader):
        return [loader.sample(size) for size in sizes]


def test_ranks_share_out_each_pass(monkeypatch):
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    table = table_of(write_zarr(lengths=(7, 5)))
    shares = [draw(DemonstrationLoader(table, Augmentation(), 0, seed=3, rank=rank), [2] * 6) for rank in (0, 1)]
    seen = np.array([[batch["observation.state"].ravel() for batch in share] for share in shares]).swapaxes(0, 1)
    first, second = seen.reshape(2, 12).tolist()
    assert sorted(first) == sorted(second) == counting((7, 5)).tolist()
    assert first != second


def test_workers_and_a_restart_change_no_batch_and_leave_no_process():
    table, sizes = table_of(RECORDED / "lerobot-v3.0-video", frame_stack=2), [5, 5, 5, 3, 3]
    before = set(psutil.Process().children())
    # This leaves threads of PyAV's behind, which a fork does not copy.
    av.VideoFrame(320, 240, "yuv420p").to_ndarray(format="rgb24")

    def loader(workers):
        return DemonstrationLoader(table, Augmentation(3, 0.2), workers, seed=0, rank=0)

    stopped, resumed = loader(2), loader(1)
    found = draw(stopped, sizes[:2])
    resumed.load_state_dict(stopped.state_dict())
    for ours, theirs in zip(found + draw(resumed, sizes[2:]), draw(loader(0), sizes), strict=True):
        assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    assert set(psutil.Process().children()) <= before


def test_images_are_decoded_by_the_workers_and_only_once(monkeypatch, tmp_path):
    table = table_of(RECORDED / "lerobot-v3.0-video", demo_episodes=1)
    recording = next(iter(table.cameras.values()))._frames.recording
    frames = recording.frames

    def noted(*arguments):
        with (tmp_path / "decoders").open("a") as file:
            print(os.getpid(), file=file)
        return frames(*arguments)

    monkeypatch.setattr(recording, "frames", noted)
    draw(DemonstrationLoader(table, Augmentation(), 1, seed=0, rank=0), [4] * 9)
    table.rows_of(0)
    decoders = (tmp_path / "decoders").read_text().split()
    assert len(decoders) == len(table.cameras)
    assert str(os.getpid()) not in decoders


def test_a_spawned_worker_gets_a_camera_without_its_cache():
    camera = next(iter(table_of(RECORDED / "lerobot-v3.0-video").cameras.values()))
    size, frames = len(pickle.dumps(camera)), camera.take(np.arange(3))
    assert size < camera._cache.nbytes
    assert np.array_equal(pickle.loads(pickle.dumps(camera)).take(np.arange(3)), frames)


def test_a_workers_error_stays_one_line():
    frames = np.full((14, 4, 4, 3), 100.0)
    frames[[1, 9]] = 300
    table = table_of(write_zarr(img=frames))
    with pytest.raises(DemonstrationError, match=r"^Cannot read column img in episode \d .*0 to 255[^\n]*$"):
        draw(DemonstrationLoader(table, Augmentation(), 1, seed=0, rank=0), [14])


@pytest.mark.parametrize("shape", [(9, 9, 3), (3, 9, 9), (9, 9)])
def test_a_windows_frames_move_together(shape):
    plane = np.zeros((9, 9), np.uint8)
    plane[4, 4] = 200
    frame = np.broadcast_to(plane[..., None] if shape[-1] == 3 else plane, shape)
    batch = Augmentation(shift=2)(np.tile(frame, (200, 2, *[1] * len(shape))), shape, np.random.default_rng(0))
    assert np.array_equal(batch[:, 0], batch[:, 1])
    planes = batch[:, 0].max(-1 if shape[-1] == 3 else 1) if len(shape) == 3 else batch[:, 0]
    assert {tuple(place) for place in np.argwhere(planes)[:, 1:]} == {(y, x) for y in range(2, 7) for x in range(2, 7)}


def test_jitter_changes_brightness_within_its_limit():
    batch = Augmentation(jitter=0.1)(np.full((200, 4, 4, 3), 100, np.uint8), (4, 4, 3), np.random.default_rng(0))
    assert 81 <= batch.min() < 88 < 112 < batch.max() <= 121


@pytest.mark.parametrize("shape", [(8, 12, 3), (8, 12, 1), (4, 12, 12), (8, 12)])
def test_resizing_averages_and_keeps_the_channels_where_they_are(shape):
    frame = np.zeros(shape, np.uint8)
    frame[(slice(None),) * (2 if shape[0] == 4 else 1) + (slice(None, None, 2),)] = 200
    resized = resize(frame, (4, 3))
    assert resized.shape == ((4, 4, 3) if shape[0] == 4 else (4, 3, *shape[2:]))
    assert np.abs(resized.astype(int) - 100).max() < 12


@pytest.mark.parametrize(("choice", "expected"), [(2, [0, 1]), ([2, 0], [0, 2]), ("0,1-2", [0, 1, 2]), ("1", [1])])
def test_a_choice_of_episodes(choice, expected):
    assert table_of(write_zarr(), demo_episodes=choice).episodes == expected


def test_held_out_episodes_are_apart_and_the_same_for_every_seed():
    path, splits = write_zarr(lengths=[2] * 20), []
    for seed in (0, 1):
        splits.append(EnvDataModule(demonstrations=path, demo_test_fraction=0.2, seed=seed).demonstrations.split)
    assert splits[0] == splits[1]
    assert [len(splits[0][stage]) for stage in ("train", "val", "test")] == [14, 2, 4]
    assert sorted(number for part in splits[0].values() for number in part) == list(range(20))


def broken(row, value):
    values = counting()[:, None]
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({"state": broken(6, np.nan)}, {}, r"Episode 1 of demo.zarr: column state is nan at step 1"),
        ({"action": broken(13, np.inf)}, {}, r"Episode 2 of demo.zarr: column action is inf at step 5"),
        ({"state": counting()[:-2, None]}, {}, r"Episode 2 .* column state has 4 rows for 6 steps"),
        ({"action": None}, {}, "has no column action"),
        ({}, {"experience": windows()}, "Episode 0 .* no column reward, and this algorithm learns from rewards"),
        ({}, {"demo_columns": {"arm": "stat"}}, "has no column stat. It has: action, state"),
        ({}, {"demo_episodes": "1-3"}, "names episode 3, but demo.zarr has 3"),
        ({}, {"demo_episodes": 10**15}, "episodes, but demo.zarr has 3"),
        ({}, {"demo_episodes": "3-1"}, "ranges such as"),
        ({}, {"demo_episodes": 1, "demo_val_fraction": 0.1}, "none is left to train on"),
        ({}, {"demo_ratio": 1}, "never use a collected step"),
        ({}, {"image_size": [1, 2, 3]}, r"\[height, width\]"),
    ],
)
def test_what_is_wrong_is_named(columns, arguments, message):
    with pytest.raises(ConfigError, match=message):
        table_of(write_zarr(**columns), **arguments)


def test_a_bad_episode_can_be_left_out():
    assert len(table_of(write_zarr(state=broken(6, np.nan)), demo_episodes=[0, 2])) == 11
