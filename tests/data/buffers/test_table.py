"""Where the columns live, and how much memory they take."""

import threading
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rl_lightning import ConfigError, PrioritizedReplayBuffer, ReplayBuffer, Window, room
from tests.data.buffers.helpers import BUFFERS, columns, distinct, episodes, plain, play, restored

FRAME_BYTES = 84 * 84


def frames(steps):
    return columns(play(episodes(steps))) | {"observation": np.ones((steps + 1, 84, 84), np.uint8)}


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("window", [None, Window(3, "repeat", frame_stack=2)])
@pytest.mark.parametrize(
    "place",
    [{"directory": "a/b"}, {"device": "cpu"}, pytest.param({"device": "cuda"}, marks=pytest.mark.gpu)],
)
def test_every_place_gives_the_same_samples(kind, window, place):
    rows = columns(play(episodes(3, 1, 4))) | {"depth": np.arange(60_000, 60_011, dtype=np.uint16)[::-1]}
    ordinary, placed = kind(15, window=window), kind(15, window=window, **place)
    for _ in range(3):
        placed = restored(placed) if placed.can_sample else placed
        ordinary.add(rows)
        placed.add(rows)
        sample = placed.sample(20)
        assert plain(sample) == plain(ordinary.sample(20))
    if "device" in place:
        assert {values.device.type for values in sample.values()} == {place["device"]}
        if kind is PrioritizedReplayBuffer:
            placed.update_priorities(sample["index"], sample["weight"])
    else:
        assert {type(values) for values in sample.values()} == {np.ndarray}


def test_buffers_share_a_directory_and_leave_nothing_there(tmp_path):
    def mapped_files():
        return [m.path for m in psutil.Process().memory_maps() if m.path.startswith(str(tmp_path))]

    one, other = ReplayBuffer(10, directory=tmp_path), ReplayBuffer(10, directory=tmp_path)
    one.add({"a": [1]})
    other.add({"a": [2]})
    assert (distinct(one, "a"), distinct(other, "a")) == ([1], [2])
    assert len(mapped_files()) == 2
    del one, other
    assert not mapped_files()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"capacity": 1e12}, "cannot fit in memory"),
        ({"capacity": 1e12, "device": "cpu"}, "cannot fit in memory"),
        ({"capacity": 1e12, "directory": "scratch"}, "cannot fit on disk"),
        ({"directory": "file/scratch"}, "cannot keep its columns in file/scratch"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "gpu"}, "not available"),
        pytest.param({"capacity": 1e12, "device": "cuda"}, "cannot fit on cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_buffer_with_nowhere_to_live_is_refused_and_stays_empty(kind, arguments, message):
    Path("file").touch()
    buffer = kind(**arguments)
    before = plain(buffer.state_dict())
    with pytest.raises(ValueError, match=message):
        buffer.add(frames(1))
    assert plain(buffer.state_dict()) == before


def test_a_million_stacked_frames_need_7_gb_which_a_small_container_refuses(monkeypatch):
    monkeypatch.setattr(room, "_free_in_cgroups", lambda: [10**8])
    with pytest.raises(ConfigError, match=r"needs 7\.1\d GB and 0\.10 GB are free"):
        ReplayBuffer(1e6).configure(Window(2, frame_stack=4), frames(1))


@pytest.mark.parametrize("place", [{}, {"device": "cpu"}])
def test_a_state_reaches_the_columns_whatever_the_default_device(place):
    buffer, twin = ReplayBuffer(10), ReplayBuffer(10, **place)
    buffer.add({"reward": [7.0]})
    twin.add({"reward": [1.0]})
    with torch.device("meta"):
        twin._store.table.load(buffer.state_dict()["columns"])
    assert twin.sample(1)["reward"].tolist() == [7]


def test_a_stacked_frame_is_stored_once():
    rows = frames(99)
    tracemalloc.start()
    buffer = ReplayBuffer(1000, window=Window(2, frame_stack=4))
    for _ in range(11):
        buffer.add(rows)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1000 * FRAME_BYTES < peak < 1050 * FRAME_BYTES


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("place", [{}, {"device": "cpu"}])
def test_only_filled_rows_are_saved_and_they_load_from_a_mapped_file(kind, place):
    buffer, twin = kind(1000, **place), kind(1000)
    buffer.add(frames(9))
    torch.save(buffer.state_dict(), "buffer.pt")
    assert Path("buffer.pt").stat().st_size < 12 * FRAME_BYTES
    twin.load_state_dict(torch.load("buffer.pt", weights_only=True, mmap=True))
    Path("buffer.pt").write_bytes(b"")
    assert plain(twin.sample(2)) == plain(buffer.sample(2))


@pytest.mark.parametrize("kind", BUFFERS)
def test_saving_adds_under_a_tenth_to_memory(kind):
    buffer, rows, process = kind(20_000), frames(999), psutil.Process()
    for _ in range(20):
        buffer.add(rows)
    before = peak = process.memory_info().rss
    state = buffer.state_dict()
    saving = threading.Thread(target=torch.save, args=(state, "buffer.pt"))
    saving.start()
    while saving.is_alive():
        peak = max(peak, process.memory_info().rss)
    assert Path("buffer.pt").stat().st_size > 20_000 * FRAME_BYTES
    Path("buffer.pt").unlink()
    assert peak - before < 0.1 * 20_000 * FRAME_BYTES
