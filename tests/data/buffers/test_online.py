"""The queue of new windows."""

import pytest

from rl_lightning import ConfigError, ReplayBuffer, ReservoirReplayBuffer, Window
from tests.data.buffers.helpers import columns, distinct, episodes, plain, play, restored, saved

WINDOW = Window(4, "cross")


def holding(rows, capacity=100, window=WINDOW, kind=ReplayBuffer):
    buffer = kind(capacity, window=window)
    buffer.add(columns(rows))
    return buffer


def online(buffer, n):
    return buffer.sample_online(n)["observation"].tolist()


def test_each_envs_new_windows_come_once_end_to_end_and_uniform_ones_fill_the_rest():
    buffer = holding(play([(0, "step"), (1, "step")] * 8))
    assert online(buffer, 1) == [[0, 2, 4, 6]]
    sample = online(buffer, 300)
    assert sample[:3] == [[1, 3, 5, 7], [6, 8, 10, 12], [7, 9, 11, 13]]
    assert sorted(map(list, {tuple(each) for each in sample[3:]})) == distinct(buffer)
    assert len({online(buffer, 1)[0][0] for _ in range(30)}) > 5


def test_no_row_is_skipped_where_a_window_ends_on_a_final_observation():
    # Row 3 is one, and starts no window.
    assert online(holding(play(episodes(3, 6))), 3) == [[0, 1, 2, 3], [2, 3, 4, 5], [5, 6, 7, 8]]


def test_the_queue_starts_anew_after_an_abandoned_episode():
    rows = play([(0, "step")] * 5 + [(0, "abandon")] + [(0, "step")] * 4)
    assert online(holding(rows), 2) == [[0, 1, 2, 3], [5, 6, 7, 8]]


@pytest.mark.parametrize(("frames", "starts"), [(1, [12, 15]), (2, [15])])
def test_overwritten_windows_leave_the_queue(frames, starts):
    buffer = holding(play([(0, "step")] * 20), capacity=8, window=Window(4, "cross", frames))
    assert buffer.sample_online(len(starts))["index"].tolist() == starts


def test_a_saved_queue_goes_on_exactly():
    rows = play([(0, "step"), (1, "step")] * 20)
    buffer = holding(rows[:17])
    online(buffer, 1)
    twin = restored(buffer)
    for each in (buffer, twin):
        each.add(columns(rows[17:]))
    assert plain(twin.sample_online(20)) == plain(buffer.sample_online(20))


def test_a_buffer_that_was_saved_with_no_queue_queues_what_follows():
    rows = play([(0, "step")] * 12)
    state, buffer = saved(holding(rows[:8])), ReplayBuffer(100, window=WINDOW)
    del state["store"]["queue"], state["store"]["covered"]
    buffer.load_state_dict(state)
    buffer.add(columns(rows[8:]))
    assert online(buffer, 2) == [[5, 6, 7, 8], [8, 9, 10, 11]]


@pytest.mark.parametrize("arguments", [{"window": Window(4)}, {"kind": ReservoirReplayBuffer}])
def test_other_buffers_have_no_queue(arguments):
    with pytest.raises(ConfigError, match="edge is 'cross'"):
        online(holding(play(episodes(6)), **arguments), 1)
