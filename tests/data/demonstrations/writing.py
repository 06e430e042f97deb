"""Recordings that the tests write with each format's own library, and a way to read one as training does."""

import warnings
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import zarr
from minari.data_collector import EpisodeBuffer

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


def write_minari(monkeypatch, observation_space, action_space, **arguments):
    """Random episodes. Returns the dataset as Minari opens it, and its folder."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))

    def batch(space, count):
        batched = gym.vector.utils.batch_space(space, count)
        batched.seed(count)
        return batched.sample()

    episodes = [
        EpisodeBuffer(
            observations=batch(observation_space, length + 1),
            actions=batch(action_space, length),
            rewards=list(np.arange(length) + 0.5),
            terminations=[False] * (length - 1) + [length == 3],
            truncations=[False] * (length - 1) + [length != 3],
        )
        for length in LENGTHS
    ]
    with warnings.catch_warnings(action="ignore"):
        spaces = {"observation_space": observation_space, "action_space": action_space}
        return minari.create_dataset_from_buffers("demo-v0", episodes, **spaces, **arguments), "minari/demo-v0"


def windows(length=2, edge="stop"):
    return Replay(Window(length, edge), 1, 1, 1.0, 0, list)


def table_of(path, experience=None, frame_stack=1, **arguments):
    """The training table of a run with no env."""
    data = EnvDataModule(demonstrations=path, frame_stack=frame_stack, **{"demo_val_fraction": 0} | arguments)
    recorded = data.demonstrations.spaces(data.drop_observations, data.image_size)
    spaces = data._prepared(recorded, recorded.masked)
    return data.demonstrations.table("train", Policy(spaces), experience or Imitation(1), clip=False)
