"""Every buffer against a model that keeps all rows in a list and works its items out from scratch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning import PrioritizedReplayBuffer, ReplayBuffer, ReservoirReplayBuffer, Window
from tests.data.buffers.helpers import BUFFERS, columns, plain, play, restored

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
EVENTS = ["step"] * 8 + ["terminated", "truncated", "cut", "abandon"]
SHOWN = ("observation", "action", "first", "terminated", "valid")

histories = st.lists(st.tuples(st.integers(0, 2), st.sampled_from(EVENTS)), min_size=15, max_size=50).map(play)
windows = st.builds(Window, st.integers(1, 4), st.sampled_from(["stop", "repeat", "cross"]), st.integers(1, 3))
rounds = st.lists(st.tuples(st.sampled_from([1, 2, 3, 8, 30]), st.booleans()), min_size=1, max_size=5)


def feed(buffer, rows, plan):
    """Add the rows in rounds, some followed by a save and restore, and yield after each."""
    at = turn = 0
    while at < len(rows):
        size, restore = plan[turn % len(plan)]
        buffer.add(columns(rows[at : at + size]))
        at, turn = at + size, turn + 1
        buffer = restored(buffer) if restore and turn % 3 == 1 else buffer
        yield buffer, rows[:at]


def rows_after(rows, start, crosses):
    """The start, and the rows of its env that carry on from it."""
    run = [start]
    for row in rows[start["observation"] + 1 :]:
        if row["env"] == start["env"]:
            if row["first"] and (run[-1]["valid"] or not crosses):
                break
            run.append(row)
    return run


def frames(rows, row, count):
    episode = []
    for earlier in rows[: row["observation"] + 1]:
        if earlier["env"] == row["env"]:
            episode = ([] if earlier["first"] else episode) + [earlier["observation"]]
    return ([episode[0]] * count + episode)[-count:]


def model_windows(rows, window, oldest, whole_episodes=False):
    items = []
    for start in rows:
        run = rows_after(rows, start, window.edge == "cross")[: window.length]
        closed = not run[-1]["valid"] and window.edge != "cross"
        complete = (start["first"] and closed) if whole_episodes else (closed or len(run) == window.length)
        if not start["valid"] or not complete or frames(rows, start, window.frame_stack)[0] < oldest:
            continue
        run += [run[-1]] * (window.length - len(run))
        item = {name: [row[name] for row in run] for name in SHOWN}
        if window.frame_stack > 1:
            item["observation"] = [frames(rows, row, window.frame_stack) for row in run]
        if window.edge == "repeat":
            item["action"] = [action or max(item["action"]) for action in item["action"]]
        items.append(repr(item))
    return items


def assert_holds(buffer, expected, draw):
    """A ring holds exactly the expected items, and a reservoir as many of them as it has slots."""
    assert buffer.num_timesteps <= buffer.capacity
    assert buffer.can_sample == bool(expected)
    found = draw(buffer, 40 * len(buffer)) if expected else set()
    assert len(found) == len(buffer)
    assert found <= set(expected)
    if not isinstance(buffer, ReservoirReplayBuffer):
        assert len(buffer) == len(expected)


def draw_windows(buffer, n):
    sample = buffer.sample(n)
    flat = np.hstack([sample[name].reshape(n, -1) for name in SHOWN])
    places = {row.tobytes(): at for at, row in enumerate(flat)}.values()
    return {repr({name: sample[name][at].tolist() for name in SHOWN}) for at in places}


def draw_joined(buffer, n):
    sample = buffer.sample(n)
    items = np.split(sample["observation"], np.flatnonzero(sample["first"])[1:])
    assert len(items) == n
    return {tuple(item.tolist()) for item in items}


def oldest_held(buffer, rows):
    return 0 if isinstance(buffer, ReservoirReplayBuffer) else len(rows) - buffer.capacity


@pytest.mark.parametrize("kind", BUFFERS)
@quick
@given(histories, windows, st.integers(6, 24), rounds)
def test_windows(kind, history, window, capacity, plan):
    for buffer, rows in feed(kind(capacity, window=window), history, plan):
        expected = model_windows(rows, window, oldest_held(buffer, rows))
        assert_holds(buffer, expected, draw_windows)
        if kind is ReservoirReplayBuffer:
            assert len(buffer) == min(len(expected), capacity // window.length)


@pytest.mark.parametrize("kind", BUFFERS)
@settings(quick, max_examples=25)
@given(histories, st.integers(1, 2), st.booleans(), rounds)
def test_episodes(kind, history, frame_stack, padded, plan):
    longest = max((len(rows_after(history, row, False)) for row in history), default=1)
    window = Window(longest, frame_stack=frame_stack) if padded else None
    extra = {"max_item_length": longest} if kind is ReservoirReplayBuffer else {}
    for buffer, rows in feed(kind(2 * longest, "episodes", window=window, **extra), history, plan):
        oldest = oldest_held(buffer, rows)
        if padded:
            expected = model_windows(rows, window, oldest, whole_episodes=True)
        else:
            runs = [rows_after(rows, row, False) for row in rows[max(oldest, 0) :] if row["first"]]
            expected = [tuple(row["observation"] for row in run) for run in runs if not run[-1]["valid"]]
        assert_holds(buffer, expected, draw_windows if padded else draw_joined)
        if kind is ReservoirReplayBuffer:
            assert len(buffer) == min(len(expected), 2)


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("unit", ["timesteps", "sequences", "fragments"])
@settings(quick, max_examples=20)
@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=3), min_size=3, max_size=10), st.integers(6, 12))
def test_items_that_the_caller_cuts(kind, unit, additions, capacity):
    longest = {"timesteps": 1, "sequences": 2, "fragments": 6}[unit]
    buffer = kind(capacity, unit, **({"max_item_length": longest} if kind is ReservoirReplayBuffer else {}))
    offered, rows = [], []
    for turn, lengths in enumerate(additions):
        new = np.arange(len(rows), len(rows) + sum(lengths))
        cuts = {"timesteps": [1] * len(new), "sequences": lengths, "fragments": [len(new)]}[unit]
        items = [tuple(item.tolist()) for item in np.split(new, np.cumsum(cuts)[:-1])]
        batch = {"observation": new, "first": [at == item[0] for item in items for at in item]}
        buffer.add(batch | ({"seq_lens": lengths} if unit == "sequences" else {}))
        offered, rows = offered + items, [*rows, *new]
        buffer = restored(buffer) if turn == 1 else buffer
        assert_holds(buffer, [item for item in offered if item[0] >= oldest_held(buffer, rows)], draw_joined)
        if kind is ReservoirReplayBuffer:
            assert len(buffer) == min(len(offered), capacity // longest)


@quick
@given(histories, st.integers(6, 24), rounds, st.randoms(use_true_random=False))
def test_priorities(history, capacity, plan, random):
    window = Window(2, frame_stack=2)
    empty = PrioritizedReplayBuffer(capacity, window=window, alpha=1, beta=1, epsilon=0.5)
    priorities, highest, earlier = {}, 1, []
    for buffer, rows in feed(empty, history, plan):
        if not buffer.can_sample:
            continue
        sample = buffer.sample(2000)
        index = sample["index"].tolist()
        assert index == (sample["action"][:, 0] - 1000).tolist()
        priorities = {item: priorities.get(item, highest) for item in index}
        assert len(priorities) == len(model_windows(rows, window, len(rows) - capacity))
        masses = np.array([priorities[item] + 0.5 for item in index])
        np.testing.assert_allclose(sample["weight"], masses.min() / masses, rtol=1e-6)

        update = {item: random.randint(0, 3) for item in earlier}
        buffer.update_priorities(list(update), list(update.values()))
        priorities |= {item: value for item, value in update.items() if item in priorities}
        highest, earlier = max(highest, *priorities.values()), index[:4]


@pytest.mark.parametrize("kind", BUFFERS)
@settings(quick, max_examples=15)
@given(histories, windows, st.integers(1, 14))
def test_a_restored_buffer_continues_exactly(kind, history, window, stop):
    def run(restore):
        buffer, samples = kind(12, window=window), []
        for at, row in enumerate(history):
            buffer = restored(buffer) if restore and at == stop else buffer
            buffer.add(columns([row]))
            if buffer.can_sample:
                samples.append(sample := buffer.sample(3))
                if kind is PrioritizedReplayBuffer:
                    buffer.update_priorities(sample["index"], sample["action"][:, 0] % 7 / 3)
        return [plain(sample) for sample in samples], plain(buffer.state_dict())

    assert run(restore=True) == run(restore=False)


@quick
@given(histories, windows, rounds)
def test_how_rows_are_batched_changes_nothing(history, window, plan):
    def state(plan):
        buffer = ReplayBuffer(7, window=window)
        for _ in feed(buffer, history, [(size, False) for size, _ in plan]):
            pass
        return plain(buffer.state_dict())

    assert state(plan) == state([(1, False)])
