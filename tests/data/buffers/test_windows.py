"""Windows with known answers, and `configure`."""

import numpy as np
import pytest
from scipy.stats import chisquare

from rl_lightning import ConfigError, ReplayBuffer, Window
from tests.data.buffers.helpers import BUFFERS, columns, distinct, episodes, plain, play

every_buffer = pytest.mark.parametrize("kind", BUFFERS)
EXAMPLE = columns(play([(0, "step")]))


def holding(events, window, capacity=100, kind=ReplayBuffer, unit="timesteps"):
    buffer = kind(capacity, unit, window=window)
    for row in play(events):
        buffer.add(columns([row]))
    return buffer


def test_windows_are_consecutive_and_never_cross_the_write_position():
    # Rows 0-7 and 8-15 are episodes of 7 steps, 16-19 are under way, and 10-19 are held.
    buffer = holding(episodes(7, 7) + [(0, "step")] * 4, Window(4), capacity=10)
    assert distinct(buffer) == [
        [10, 11, 12, 13],
        [11, 12, 13, 14],
        [12, 13, 14, 15],
        [13, 14, 15, 15],
        [14, 15, 15, 15],
        [16, 17, 18, 19],
    ]
    sample = buffer.sample(200)
    steps_taken = sample["valid"][:, :-1].sum(1)
    assert (steps_taken == sample["observation"][:, -1] - sample["observation"][:, 0]).all()


@every_buffer
def test_only_the_last_step_of_an_episode_is_terminated(kind):
    buffer = holding(episodes(3), Window(3), kind=kind)
    assert distinct(buffer, "terminated") == [[0, 0, 1], [0, 1, 0], [1, 0, 0]]


@every_buffer
@pytest.mark.parametrize(
    ("edge", "observations", "actions"),
    [
        ("stop", [[0, 1, 2], [1, 2, 2]], [[1000, 1001, 0], [1001, 0, 0]]),
        ("repeat", [[0, 1, 2], [1, 2, 2]], [[1000, 1001, 1001], [1001, 1001, 1001]]),
        ("cross", [[0, 1, 2], [1, 2, 3]], [[1000, 1001, 0], [1001, 0, 1003]]),
    ],
)
def test_edges(kind, edge, observations, actions):
    buffer = holding([*episodes(2), (0, "step")], Window(3, edge), kind=kind)
    assert distinct(buffer) == observations
    assert distinct(buffer, "action") == actions


@every_buffer
def test_transitions_stay_in_their_env_and_never_lead_to_a_reset(kind):
    events = [(0, "step"), (7, "step"), (0, "terminated"), (7, "step"), (0, "step"), (7, "truncated")]
    assert distinct(holding(events, Window(2), kind=kind)) == [[0, 2], [1, 4], [2, 3], [4, 6], [6, 7]]


@every_buffer
@pytest.mark.parametrize("edge", ["stop", "cross"])
def test_an_unfinished_episode_is_not_joined_to_the_next(kind, edge):
    buffer = holding([(0, "step"), (0, "step"), (0, "abandon"), *episodes(1)], Window(2, edge), kind=kind)
    assert distinct(buffer) == [[0, 1], [2, 3]]


@every_buffer
@pytest.mark.parametrize("place", [{}, {"device": "cpu"}])
@pytest.mark.parametrize(("ending", "truncated"), [("step", True), ("terminated", False)])
def test_an_episode_that_is_cut_short_becomes_truncated(kind, place, ending, truncated):
    step, final = play([(0, ending), (0, "cut")])
    buffer = kind(10, window=Window(2), **place)
    buffer.add(columns([step]))
    assert not buffer.can_sample
    with pytest.raises(ConfigError, match="no complete item"):
        buffer.sample(1)
    buffer.add(columns([final]))
    assert distinct(buffer, "truncated") == [[truncated, False]]


@every_buffer
def test_every_observation_column_is_stacked_within_its_episode(kind):
    rows = columns(play(episodes(1, 2)))
    buffer = kind(20, window=Window(2, frame_stack=3))
    buffer.add(rows | {"observation.image": np.zeros((5, 4, 4), np.uint8), "observation_age": [0] * 5})
    assert distinct(buffer) == [[[0, 0, 0], [0, 0, 1]], [[2, 2, 2], [2, 2, 3]], [[2, 2, 3], [2, 3, 4]]]
    sample = buffer.sample(5)
    assert (sample["observation.image"].shape, sample["observation_age"].shape) == ((5, 2, 3, 4, 4), (5, 2))


def test_a_stack_never_needs_a_frame_that_was_overwritten_or_never_given():
    window, events = Window(1, frame_stack=3), [(0, "step")] * 9
    assert distinct(holding(events, window, capacity=4)) == [[[5, 6, 7]], [[6, 7, 8]]]
    joined_late = ReplayBuffer(100, window=window)
    joined_late.add(columns(play(events)[5:]))
    assert distinct(joined_late) == [[[5, 6, 7]], [[6, 7, 8]]]


@pytest.mark.parametrize("n", [8, 4000])
@pytest.mark.parametrize(("unit", "items"), [("timesteps", 440), ("episodes", 60)])
def test_sampling_is_uniform_in_small_and_large_draws(n, unit, items):
    buffer = holding(episodes(1, 6, 15) * 20, Window(16), capacity=600, unit=unit)
    starts = np.concatenate([buffer.sample(n)["observation"][:, 0] for _ in range(8000 // n)])
    _, counts = np.unique(starts, return_counts=True)
    assert len(counts) == len(buffer) == items
    assert chisquare(counts).pvalue > 0.001


def test_one_long_window_among_many_rows_is_found():
    events = [(0, "step")] * 64 + [(1, "step"), (1, "abandon")] * 500
    buffer = holding(events, Window(64, "cross"), capacity=1000)
    assert buffer.sample(3)["observation"].tolist() == [list(range(64))] * 3


@every_buffer
def test_whole_episodes_are_padded_and_a_longer_one_is_refused(kind):
    events = [(0, "step"), (1, "step"), (1, "step"), (0, "terminated"), (1, "truncated"), (0, "step")]
    buffer = holding(events, Window(4), kind=kind, unit="episodes")
    assert distinct(buffer) == [[0, 3, 4, 4], [1, 2, 5, 6]]
    assert distinct(buffer, "valid") == [[1, 1, 0, 0], [1, 1, 1, 0]]
    before = plain(buffer.state_dict())
    with pytest.raises(ConfigError, match="env 0 is larger than the window's length of 4"):
        buffer.add(columns(play(episodes(4))[1:]))
    assert plain(buffer.state_dict()) == before


def test_an_episode_larger_than_the_capacity_is_refused():
    with pytest.raises(ConfigError, match="larger than the capacity of 5"):
        holding(episodes(5), None, capacity=5, unit="episodes")


@every_buffer
def test_configure_empties_the_buffer_and_mixes_both_seeds(kind):
    def draws(buffer, seed):
        buffer.configure(Window(2), EXAMPLE, num_envs=2, seed=seed)
        assert len(buffer) == buffer.num_timesteps == 0
        buffer.add(columns(play(episodes(20))))
        return tuple(buffer.sample(20)["observation"][:, 0])

    used = holding(episodes(5), Window(3), kind=kind)
    assert draws(used, 1) == draws(used, 1) == draws(kind(100), 1)
    assert len({draws(kind(100, seed=own), run) for own in (0, 1) for run in (0, 1)}) == 4


@every_buffer
@pytest.mark.parametrize(
    ("arguments", "window", "example", "message"),
    [
        ((3,), Window(4), EXAMPLE, "too small"),
        ((100, "fragments"), Window(2), EXAMPLE, "fragments cannot serve"),
        ((100, "sequences"), Window(2), EXAMPLE, "sequences cannot serve"),
        ((100, "episodes"), Window(2, "cross"), EXAMPLE, "episodes cannot serve"),
        ((100,), Window(2), {"first": [True]}, "terminated.*truncated.*valid"),
        ((1e13,), Window(2), EXAMPLE, "cannot fit in memory"),
    ],
)
def test_configure_refuses_what_cannot_work(kind, arguments, window, example, message):
    with pytest.raises(ConfigError, match=message):
        kind(*arguments).configure(window, example, num_envs=1, seed=0)


def test_the_smallest_capacity_that_is_accepted_always_has_a_window():
    window, rng = Window(3, frame_stack=2), np.random.default_rng(0)
    with pytest.raises(ConfigError, match="at least 24"):
        ReplayBuffer(23).configure(window, EXAMPLE, num_envs=3)
    buffer = ReplayBuffer(24)
    buffer.configure(window, EXAMPLE, num_envs=3)
    events = [(at % 3, "step" if rng.random() < 0.8 else "terminated") for at in range(900)]
    for at, row in enumerate(play(events)):
        buffer.add(columns([row]))
        assert buffer.can_sample or at < 9
