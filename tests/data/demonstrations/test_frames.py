"""Which frame a row gets, and what its numbers mean."""

from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from gymnasium import spaces

from rl_lightning import DemonstrationError, EnvDataModule, Imitation, Policy, Spaces, load_policy
from rl_lightning.data.demonstrations import loader, source
from rl_lightning.data.demonstrations.cameras import Augmentation
from rl_lightning.data.demonstrations.video import frame_times, read_video
from rl_lightning.networks.encoders import EntryInput
from rl_lightning.shipping.flat import FlatPolicy
from tests.data.demonstrations.writing import (
    LENGTHS,
    counting,
    image_files,
    table_of,
    write_lerobot,
    write_minari,
    write_video,
    write_zarr,
)
from tests.support import fit, small

TOP = "observation.images.top"
STEPS = counting() % 100
MILLIMETRES = np.random.default_rng(0).integers(300, 4000, (14, 32, 48)).astype(np.uint16)
METRES = np.float32(MILLIMETRES / 1000)
X265 = "log-level=none:pools=none:frame-threads=1:"


def numbered(count):
    return np.broadcast_to(np.arange(count, dtype=np.uint8)[:, None, None, None], (count, 16, 16, 3)).copy()


def filmed(version, counts, fps=10, listed=None, skipped=(), frames=numbered, details=None, video=None, **columns):
    """Each episode's video has `counts` frames, which by default show their numbers."""
    ends, clips = np.cumsum([0, *counts]) / fps, [frames(count) for count in counts]

    def entry(episode):
        own = {"chunk_index": 0, "file_index": 0, "from_timestamp": ends[episode], "to_timestamp": ends[episode + 1]}
        return {f"videos/{TOP}/{key}": value for key, value in (own | (listed(episode) if listed else {})).items()}

    features = {TOP: {"dtype": "video", "shape": (*clips[0].shape[1:], 1)[:3], "info": details}}
    path = write_lerobot("robot", version, features, entry if version == "v3.0" else None, **columns)
    files = {f"episode_{number:06d}": clip for number, clip in enumerate(clips)}
    for name, clip in ({"file-000": np.concatenate(clips)} if version == "v3.0" else files).items():
        write_video(path / f"videos/{TOP}/chunk-000/{name}.mp4", clip, fps, skipped=skipped, **video or {})
    return path


def shown(path, episode=2, **arguments):
    return table_of(path, **arguments).rows_of(episode)[TOP][:-1, 0, 0, 0].tolist()


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("counts", "fps", "timestamps", "expected"),
    [
        ((9, 7, 10), 10, (STEPS + 4) / 10, [4, 5, 6, 7, 8, 9]),
        ((9, 7, 10), 10, (STEPS + 3 * (STEPS > 1)) / 10, [0, 1, 5, 6, 7, 8]),
        ((15, 9, 18), 30, STEPS / 10, [0, 3, 6, 9, 12, 15]),
        ((3, 2, 3), 5, STEPS / 10.1, [0, 0, 1, 1, 2, 2]),
        (LENGTHS, 10, STEPS / 7, [0, 1, 2, 3, 4, 5]),
        ((9, 7, 10), 10, 0 * STEPS, [0, 1, 2, 3, 4, 5]),
        ((9, 7, 12), 10, 1.7e9 + STEPS.astype(float) / 5, [0, 2, 4, 6, 8, 10]),
    ],
    ids=["trimmed", "pause cut", "fast camera", "slow camera", "drifting clock", "no clock", "time of day"],
)
def test_a_row_gets_the_frame_at_its_timestamp(version, counts, fps, timestamps, expected):
    path = filmed(version, counts, fps, timestamp=timestamps)
    assert shown(path) == expected
    assert table_of(path, demo_cache_gb=0).cameras[TOP].take(np.array([12, 14]))[:, 0, 0, 0].tolist() == expected[2::2]


def test_timestamps_count_for_more_than_a_clip_that_was_shortened_with_its_rows():
    listed = [{"to_timestamp": end} for end in (0.5, 1.2, 2.2)]
    path = filmed("v3.0", (9, 7, 10), listed=listed.__getitem__, timestamp=(STEPS + 4) / 10)
    assert (shown(path, 1), shown(path, 2)) == ([4, 5, 6], [4, 5, 6, 7, 8, 9])


def test_a_dropped_frame_shifts_no_other():
    found = shown(filmed("v2.1", LENGTHS, skipped=[2]))
    assert found in ([0, 1, 1, 3, 4, 5], [0, 1, 3, 3, 4, 5])


def test_a_row_never_gets_the_next_episodes_frame():
    path = filmed("v3.0", (4, 3, 3))
    assert shown(path, 0) == [0, 1, 2, 3, 3]
    with pytest.raises(DemonstrationError, match=r"episode 2 .* 3 frames for 6 rows.* timestamp of step 4"):
        shown(path)


def test_episodes_that_claim_the_same_frames_are_refused():
    path = filmed("v3.0", LENGTHS, listed=lambda episode: {"from_timestamp": 0.0})
    with pytest.raises(DemonstrationError, match=r"Episodes 0 and 1 .* same seconds of file-000.mp4"):
        table_of(path)
    assert len(table_of(path, drop_observations=["images.top"])) == 14


def test_a_camera_that_was_never_fetched_can_be_dropped():
    videos = sorted(filmed("v2.1", LENGTHS).glob("videos/*/*/*"))
    videos[0].unlink()
    with pytest.raises(DemonstrationError, match=r"episode 0 .* demo_episodes"):
        table_of("robot")
    for video in videos[1:]:
        video.unlink()
    with pytest.raises(DemonstrationError, match=r"No episode .* --data.drop_observations '\[images.top\]'"):
        table_of("robot")


def test_every_frame_of_an_open_gop_is_found(tmp_path):
    frames, path = np.tile(5 * numbered(48), (1, 4, 4, 1)), tmp_path / "open.mp4"
    write_video(path, frames, 30, "libx265", "yuv420p", {"x265-params": X265 + "keyint=12:scenecut=0:b-adapt=0"})
    times = frame_times(path, 0, np.inf)
    found = [read_video(path, times[index : index + 1], False).mean() for index in range(48)]
    assert found == pytest.approx(5 * np.arange(48), abs=2.4)


def test_images_are_read_from_their_own_row_group(monkeypatch):
    features = {TOP: {"dtype": "image", "shape": [3, 16, 16]}}
    table = table_of(write_lerobot(features=features, **{TOP: image_files(numbered(14))}), demo_cache_gb=0)
    read, asked = pq.ParquetFile.read_row_groups, []
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_groups", lambda file, *a, **k: asked.append(list(a[0])) or read(file, *a, **k)
    )
    assert table.cameras[TOP].take(np.array([6, 8]))[:, 0, 0, 0].tolist() == [5, 7]
    assert asked == [[1]]


@pytest.mark.parametrize("lit", [[13], [1], range(5, 14)])
def test_a_dark_frame_has_its_columns_scale(lit):
    frames = np.ones((14, 4, 4, 3), np.float32)
    frames[list(lit)] = 200
    for arguments in ({"demo_cache_gb": 0}, {"demo_episodes": 1}):
        assert table_of(write_zarr(img=frames), **arguments).gather(np.array([0]))["observation.img"].max() == 1


def as_images(depths, kind="PNG", channels=1):
    features = {TOP: {"dtype": "image", "shape": [32, 48, channels]}}
    return write_lerobot(features=features, **{TOP: image_files(depths, kind)})


def as_video(depths, details, version="v3.0"):
    clips = iter(np.split(depths, np.cumsum(LENGTHS)))
    video = {"codec": "libx265", "pixels": "gray12le", "options": {"x265-params": X265 + "lossless=1"}}
    return filmed(version, LENGTHS, frames=lambda _: next(clips), details=details, video=video)


def quantized(unit):
    """As LeRobot stores depth by default."""
    levels = np.rint(4095 * np.log((METRES + 3.5) / 3.51) / np.log(13.5 / 3.51)).astype(np.uint16)
    settings = {"depth_min": 0.01, "depth_max": 10, "shift": 3.5, "use_log": True}
    return as_video(levels, {"is_depth_map": True, "depth_unit": unit} | {f"video.{k}": v for k, v in settings.items()})


DEPTHS = {
    "png": (partial(as_images, MILLIMETRES), MILLIMETRES),
    "png declared as colour": (partial(as_images, MILLIMETRES, channels=3), MILLIMETRES),
    "tiff": (partial(as_images, METRES, "TIFF"), METRES),
    "array": (partial(write_lerobot, **{"observation.depth": METRES}), METRES),
    "video": (partial(as_video, MILLIMETRES, None, "v2.1"), MILLIMETRES),
    "quantized video": (partial(quantized, "mm"), MILLIMETRES),
    "quantized video in metres": (partial(quantized, "m"), METRES),
    "zarr": (partial(write_zarr, wrist=MILLIMETRES), MILLIMETRES),
    "zarr in metres": (partial(write_zarr, wrist=METRES[..., None]), METRES),
    "zarr in float millimetres": (partial(write_zarr, depth=np.float32(MILLIMETRES)[:, None]), MILLIMETRES),
}


@pytest.mark.parametrize(("write", "depths"), DEPTHS.values(), ids=DEPTHS)
def test_depth_keeps_its_units_and_networks_see_metres(write, depths):
    table = table_of(write())
    (entry,) = (each for each in table.spaces.observation.entries if each.is_image)
    frames = table.gather(table.anchors)[entry.name]
    assert np.allclose(frames.squeeze(), depths, rtol=4e-3, atol=0)
    assert np.allclose(EntryInput(entry, 1, flat=False)(torch.from_numpy(frames))[:, 0], METRES, rtol=4e-3, atol=0)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_depth_keeps_its_values(monkeypatch, data_format):
    seen = spaces.Dict(depth=spaces.Box(0, 65535, (32, 32, 1), np.uint16))
    dataset, path = write_minari(monkeypatch, seen, spaces.Box(-1, 1), data_format=data_format)
    assert np.array_equal(table_of(path).rows_of(2)["observation.depth"], dataset[2].observations["depth"])


def test_depth_is_never_averaged_or_jittered_and_no_reading_is_zero():
    depths = np.where(MILLIMETRES > 2000, 3.0, 0.5)
    depths[:, :2], depths[:, -2:] = np.nan, np.inf
    table = table_of(write_zarr(depth=depths), image_size=[16, 12])
    frames = table.gather(table.anchors)["observation.depth"]
    frames = Augmentation(2, 0.5)(frames, (16, 12, 1), np.random.default_rng(0))
    assert (frames.shape, np.unique(frames).tolist()) == ((14, 16, 12, 1), [0, 0.5, 3])


def test_depth_beside_an_env_takes_its_shape_and_must_have_its_units():
    def read(space):
        policy = Policy(Spaces.of(spaces.Dict(depth=space), spaces.Box(-1, 1)))
        data = EnvDataModule(demonstrations=write_zarr(depth=MILLIMETRES), demo_val_fraction=0)
        return data.demonstrations.table("train", policy, Imitation(1), clip=False).rows_of(0)["observation.depth"]

    for space in (spaces.Box(0, 65535, (32, 48, 1), np.uint16), spaces.Box(0, np.inf, (32, 48))):
        assert np.array_equal(read(space)[:5], MILLIMETRES[:5].reshape(5, *space.shape))
    for space in (spaces.Box(0, 255, (32, 48, 1), np.uint8), spaces.Box(0, 10, (32, 48, 1))):
        with pytest.raises(DemonstrationError, match=r"values around 2\d\d\d.* units"):
            read(space)


def test_a_saved_policy_takes_raw_depth_and_answers_in_parts():
    parts = {"action": None, "action_arm": counting()[:, None] * [1, 2], "action_gripper": STEPS}
    data = {"demonstrations": write_zarr(depth=MILLIMETRES, **parts), "image_size": [16, 24], "num_workers": 0}
    fit(small("diffusion"), None, 1, **data).save_checkpoint("model.ckpt")
    policy, seen = load_policy("model.ckpt"), []
    policy.network.cameras[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, -1, 0].numpy()))
    action = policy.act({"state": [0], "depth": MILLIMETRES[0]})
    flat, resized = FlatPolicy(policy).eval(), np.float32(MILLIMETRES[:1, 1::2, 1::2, None])
    with torch.no_grad():
        exported = flat(flat.blank_inputs(1) | {"observation.depth": resized})
    assert np.allclose(seen, METRES[0, 1::2, 1::2])
    assert action.keys() == {"arm", "gripper"}
    assert exported["action.arm"][0].numpy() == pytest.approx(action["arm"], abs=1e-3)


def test_workers_are_forked_or_else_not_started_unasked(monkeypatch):
    def loader_of(**arguments):
        data = EnvDataModule(demonstrations=write_zarr(img=numbered(14)), demo_val_fraction=0, **arguments)
        return data.demonstrations.loader(Policy(data.demonstrations.spaces([], None)), Imitation(1), False, 0, 0)

    asked = {}
    monkeypatch.setattr(loader, "DataLoader", lambda *_, **arguments: asked.update(arguments) or [{}])
    for forks, expected in [(True, (2, "fork")), (False, (0, None))]:
        for module in (loader, source):
            monkeypatch.setattr(module, "FORKS", forks)
        loader_of().sample(1)
        assert (asked["num_workers"], asked["multiprocessing_context"]) == expected
    # Each of the three processes would have a cache of its own.
    assert 0 < 3 * loader_of(num_workers=2, demo_cache_gb=2e-5).table.cameras["observation.img"]._cache.nbytes <= 2e4
