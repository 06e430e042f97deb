"""Recordings that the tests write with each format's own library, and a way to read one as training does."""

import io
import json
import warnings
from pathlib import Path

import av
import gymnasium as gym
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from minari.data_collector import EpisodeBuffer
from PIL import Image

from rl_lightning import EnvDataModule, Imitation, Policy, Replay, Window

LENGTHS = (5, 3, 6)


def counting(lengths=LENGTHS):
    """Each row's 100 × episode + time, which `Counter` observes too."""
    return np.concatenate([100 * episode + np.arange(length) for episode, length in enumerate(lengths)]).astype("f")


def write_zarr(path="demo.zarr", lengths=LENGTHS, **columns):
    count = counting(lengths)
    columns = {"state": count[:, None], "action": count[:, None] / 1000} | columns
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_group("meta").create_array("episode_ends", data=np.cumsum(lengths))
    data = group.create_group("data")
    for name, values in columns.items():
        if values is not None:
            data.create_array(name, data=values, chunks=(4, *values.shape[1:]), config={"write_empty_chunks": True})
    return path


def write_minari(monkeypatch, observation_space, action_space, unfinished=(), **arguments):
    """Random episodes, the `unfinished` with no final observation. Returns Minari's dataset, and its folder."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))

    def batch(space, count):
        batched = gym.vector.utils.batch_space(space, count)
        batched.seed(count)
        return batched.sample()

    episodes = [
        EpisodeBuffer(
            observations=batch(observation_space, length + (number not in unfinished)),
            actions=batch(action_space, length),
            rewards=list(np.arange(length) + 0.5),
            terminations=[False] * (length - 1) + [length == 3],
            truncations=[False] * (length - 1) + [length != 3],
        )
        for number, length in enumerate(LENGTHS)
    ]
    with warnings.catch_warnings(action="ignore"):
        spaces = {"observation_space": observation_space, "action_space": action_space}
        return minari.create_dataset_from_buffers("demo-v0", episodes, **spaces, **arguments), "minari/demo-v0"


def write_lerobot(path="robot", version="v3.0", features=None, listed=None, first=0, **columns):
    """Three episodes at 10 Hz, as `write_zarr`'s. In v3.0 the first two share a file, each as a row group.

    `columns` are arrays or lists over all rows, `features` add to what is declared, and `listed` to an episode's entry.
    """
    count, path, shares = counting(), Path(path), version == "v3.0"
    steps, numbers = (count % 100).astype(int), first + (count // 100).astype(int)
    usual = {"observation.state": count[:, None], "action": count[:, None] / 1000, "timestamp": np.float32(steps / 10)}
    columns = usual | {"frame_index": steps, "episode_index": numbers} | columns
    columns = {name: values for name, values in columns.items() if values is not None}
    arrays = {name: values for name, values in columns.items() if isinstance(values, np.ndarray)}
    declared = {name: {"dtype": each.dtype.name, "shape": each.shape[1:] or [1]} for name, each in arrays.items()}
    table = pa.table(columns | {name: values.tolist() for name, values in arrays.items()})
    file = "chunk-{chunk_index:03d}/file-{file_index:03d}" if shares else "chunk-000/episode_{episode_index:06d}"
    info = {"codebase_version": version, "fps": 10, "chunks_size": 1000, "features": declared | (features or {})}
    info |= {"data_path": f"data/{file}.parquet", "video_path": f"videos/{{video_key}}/{file}.mp4"}
    for folder in ("data/chunk-000", "meta/episodes/chunk-000"):
        (path / folder).mkdir(parents=True)
    (path / "meta/info.json").write_text(json.dumps(info))
    for index, (start, stop) in enumerate([(0, 8), (8, 14)] if shares else [(0, 5), (5, 8), (8, 14)]):
        name = info["data_path"].format(chunk_index=0, file_index=index, episode_index=first + index)
        pq.write_table(table[start:stop], path / name, row_group_size=5)
    entries = [
        {"episode_index": first + index, "length": length, "data/chunk_index": 0, "data/file_index": index // 2}
        | (listed(index) if listed else {})
        for index, length in enumerate(LENGTHS)
    ]
    if shares:
        pq.write_table(pa.Table.from_pylist(entries), path / "meta/episodes/chunk-000/file-000.parquet")
    else:
        (path / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, entries)))
    return path


def image_files(frames, kind="PNG"):
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, kind)
    return [{"bytes": file.getvalue(), "path": None} for file in files]


def write_video(path, frames, fps=10, codec="libx264rgb", pixels="rgb24", options=None, skipped=()):
    """Lossless by default. The `skipped` frames leave gaps in time."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, fps, options or {"qp": "0"})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixels
        for index, values in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(values, format="rgb24" if values.ndim == 3 else pixels)
            frame.pts = index
            container.mux([] if index in skipped else stream.encode(frame))
        container.mux(stream.encode())


def windows(length=2, edge="stop"):
    return Replay(Window(length, edge), 1, 1, 1.0, 0, list)


def table_of(path, experience=None, frame_stack=1, **arguments):
    """The training table of a run with no env."""
    data = EnvDataModule(demonstrations=path, frame_stack=frame_stack, **{"demo_val_fraction": 0} | arguments)
    recorded = data.demonstrations.spaces(data.drop_observations, data.image_size)
    spaces = data.prepared(recorded, recorded.masked)
    return data.demonstrations.table("train", Policy(spaces), experience or Imitation(1), clip=False)


def episodes_of(path, experience=windows(), **arguments):  # noqa: B008
    """Each episode's first observed value in every row, its rewards, and whether it terminates."""
    table = table_of(path, experience, **arguments)
    return [
        (
            rows[table.spaces.names[0]].reshape(len(rows["valid"]), -1)[:, 0].tolist(),
            rows["reward"][:-1].tolist(),
            bool(rows["terminated"].any()),
        )
        for rows in map(table.rows_of, table.episodes)
    ]
