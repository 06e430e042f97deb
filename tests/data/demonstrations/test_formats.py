import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from gymnasium import spaces

from rl_lightning import DemonstrationError
from rl_lightning.envs import trees
from tests.data.demonstrations.writing import LENGTHS, counting, table_of, windows, write_minari, write_zarr
from tests.support import RECORDED

LEROBOT = [f"lerobot-{version}-{kind}" for version in ("v2.1", "v3.0") for kind in ("video", "image")]


def pictures(count):
    return np.broadcast_to((count + 2)[:, None, None, None], (len(count), 6, 8, 3)).copy()


@pytest.mark.parametrize("form", ["folder", "parent", "zip", "nested zip"])
@pytest.mark.parametrize("pixels", [lambda p: p, lambda p: p / 255, np.uint8])
def test_zarr(form, pixels):
    path = write_zarr("outer/demo.zarr", img=pixels(pictures(counting())))
    if "zip" in form:
        path = shutil.make_archive("demo", "zip", "outer" if form == "nested zip" else path)
    rows = table_of("outer" if form == "parent" else path).rows_of(1)
    assert rows["observation.state"].ravel().tolist() == [100, 101, 102, 102]
    assert rows["observation.img"][:, 0, 0, 0].tolist() == [102, 103, 104, 104]
    assert rows["action"].ravel() == pytest.approx([0.1, 0.101, 0.102, 0])
    flags = [rows[name].nonzero()[0].tolist() for name in ("first", "terminated", "truncated", "valid")]
    assert flags == [[0], [], [2], [0, 1, 2]]


@pytest.mark.parametrize("name", LEROBOT)
@pytest.mark.parametrize("cache_gb", [0, 1])
def test_lerobot_frames_belong_to_their_rows(name, cache_gb):
    table = table_of(RECORDED / name, windows(3), demo_cache_gb=cache_gb)
    lengths = [12, 9, 15, 10, 11, 8][: len(table.episodes)]
    # The odd episodes do not terminate, so their last frame is their final observation.
    lengths = [length - episode % 2 for episode, length in enumerate(lengths)]
    assert len(table) == sum(lengths) == (62 if "video" in name else 20)
    batch = table.gather(np.random.default_rng(0).permutation(table.anchors))
    for camera, shape in {"top": (48, 64, 3), "wrist": (32, 32, 3)}.items():
        frames = batch[f"observation.images.{camera}"]
        assert frames.shape[2:] == shape
        # Neighbouring frames differ by 12, and the codec loses a little.
        assert np.abs(frames[:, :, 8, [4, -4], 0] - batch["observation.state"]).max() < 5
    for episode, length in enumerate(lengths):
        rows = table.rows_of(episode)
        assert rows["observation.state"][:-1].tolist() == [[30 + 12 * t, 40 + 30 * episode] for t in range(length)]
        assert rows["reward"][:-1] == pytest.approx(np.arange(length) / 10)
        assert (rows["terminated"][-2], rows["truncated"][-2]) == (episode % 2 == 0, episode % 2 == 1)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("jpeg", [False, True])
def test_minari_reads_as_minari_does(monkeypatch, data_format, jpeg):
    seen = spaces.Dict(
        camera=spaces.Box(0, 255, (32, 40, 3), np.uint8),
        parts=spaces.Tuple([spaces.Box(-1, 1, (2, 3)), spaces.Discrete(4, start=-1)]),
    )
    taken = spaces.Dict(gear=spaces.Discrete(3, start=5), force=spaces.Box(2, 6, (2,)))
    dataset, path = write_minari(monkeypatch, seen, taken, data_format=data_format, jpeg_encoding=jpeg)
    table = table_of(path, windows())
    for number, expected in enumerate(dataset):
        rows = table.rows_of(number)
        observations = table.spaces.observation.decode_batch(rows)
        for place, _ in trees.leaves(seen):
            assert np.array_equal(trees.at(observations, place), trees.at(expected.observations, place))
        assert rows["action"][:-1, 0].tolist() == (expected.actions["gear"] - 5).tolist()
        assert rows["action"][:-1, 1:] == pytest.approx((expected.actions["force"] - 4) / 2, abs=1e-6)
        assert rows["reward"][:-1].tolist() == expected.rewards.tolist()
        assert rows["terminated"][:-1].tolist() == expected.terminations.tolist()
    assert table.episodes == list(range(len(LENGTHS)))


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("lerobot-v2.1-video", "videos/*/*wrist/episode_000002.mp4", r"images.wrist in episode 2 .*002.mp4 is missing"),
        ("lerobot-v2.1-video", "data/*/episode_000003.parquet", r"episode 3 .*003.parquet is missing"),
        ("lerobot-v3.0-video", "videos/*top/*/*.mp4", r"images.top in episode 0 .*file-000.mp4 is missing"),
    ],
)
def test_a_missing_file_is_named_before_training(name, file, message):
    next(shutil.copytree(RECORDED / name, Path("copy")).glob(file)).unlink()
    with pytest.raises(DemonstrationError, match=message):
        table_of("copy")


def test_a_damaged_video_is_named_when_it_is_first_decoded():
    next(shutil.copytree(RECORDED / "lerobot-v2.1-video", Path("copy")).glob("videos/*/*top/*1.mp4")).write_text("x")
    table = table_of("copy")
    table.rows_of(0)
    with pytest.raises(DemonstrationError, match=r"Cannot read column observation.images.top in episode 1"):
        table.rows_of(1)


def test_a_missing_chunk_is_not_read_as_zeros():
    write_zarr(img=pictures(counting()))
    Path("demo.zarr/data/img/1.0.0.0").unlink()
    with pytest.raises(DemonstrationError, match=r"episode 0.*img|img.*episode 0"):
        table_of("demo.zarr")
    Path("demo.zarr/data/action/3.0").unlink()
    with pytest.raises(DemonstrationError, match=r"action in episode 2 .* data/action/3.0 is missing"):
        table_of("demo.zarr", drop_observations=["img"])
    assert table_of("demo.zarr", drop_observations=["img"], demo_episodes=2).episodes == [0, 1]


@pytest.mark.parametrize("shards", [None, (8,)])
def test_zeros_that_zarr_left_out_are_told_from_a_lost_file(shards):
    data = zarr.open_group("demo.zarr", mode="w")
    data.create_array("meta/episode_ends", data=np.cumsum(LENGTHS))
    for name, values in {
        "state": counting() + 1,
        "action": counting() + 1,
        "reward": 1.0 * (counting() == 205),
    }.items():
        data.create_array(f"data/{name}", data=values, chunks=(2,), shards=shards)
    assert not Path("demo.zarr/data/reward/c/0").exists()
    assert table_of("demo.zarr", windows()).columns["reward"].sum() == 1
    Path("demo.zarr/data/state/c/0").unlink()
    with pytest.raises(DemonstrationError, match="state in episode 0"):
        table_of("demo.zarr", windows())


def test_bookkeeping_is_observed_only_by_name():
    books = {name: counting() for name in ("timestamp", "robot_receive_timestamp", "step_idx", "stage", "next_state")}
    path = write_zarr(left_index=counting(), when=1.7e9 + counting().astype(float), **books)

    def observed(**arguments):
        return {entry.name for entry in table_of(path, **arguments).spaces.observation.entries}

    assert observed() == observed(drop_observations=["timestamp"]) == {"observation.state", "observation.left_index"}
    assert observed(demo_columns={"stage": "stage"}) == {"observation.stage"}


@pytest.mark.parametrize(("rewards", "steps"), [([1, 2, 3], 2), ([0, 0, 0], 2), ([0, 0, 1], 3)])
def test_replay_gets_no_invented_transition_unless_it_holds_the_only_reward(rewards, steps):
    rows = table_of(write_zarr(lengths=[3], reward=np.array(rewards)), windows()).rows_of(0)
    assert rows["observation.state"].ravel().tolist() == [0, 1, 2, 2][: steps + 1]
    assert rows["reward"].tolist() == [*rewards[:steps], 0]
    assert rows["truncated"].nonzero()[0].tolist() == [steps - 1]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("codebase_version", "v1.6", "Convert it"), ("data_path", "../{episode_index}.parquet", "leads out")],
)
def test_a_dataset_that_cannot_be_followed(key, value, message):
    info = shutil.copytree(RECORDED / "lerobot-v2.1-image", Path("copy")) / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {key: value}))
    with pytest.raises(DemonstrationError, match=message):
        table_of("copy")


def test_an_unknown_format_lists_the_known_ones():
    Path("notes.txt").write_text("hello")
    with pytest.raises(DemonstrationError, match=r"zarr.*LeRobot.*Minari"):
        table_of("notes.txt")
