"""What every buffer does on its own: columns, storage units, refusals and saved states."""

import copy
import json

import jsonargparse
import numpy as np
import pytest
import torch

from rl_lightning import (
    CheckpointError,
    ConfigError,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    ReservoirReplayBuffer,
    Window,
)
from tests.data.buffers.helpers import BUFFERS, columns, distinct, episodes, plain, play, restored, saved

every_buffer = pytest.mark.parametrize("kind", BUFFERS)


def test_the_oldest_rows_go_first_and_the_buffer_fills_completely():
    buffer = ReplayBuffer(5)
    buffer.add({"a": [0, 1, 2]})
    buffer.add({"a": [3, 4, 5, 6]})
    assert distinct(buffer, "a") == [2, 3, 4, 5, 6]
    buffer.add({"a": list(range(7, 20))})
    assert distinct(buffer, "a") == [15, 16, 17, 18, 19]
    assert len(buffer) == buffer.num_timesteps == 5


@every_buffer
def test_custom_columns_keep_their_dtype_and_shape_and_are_copied(kind):
    image = np.full((1, 2, 3), 200, np.uint8)
    buffer = kind(4)
    buffer.add({"image": image, "t": [[1, 2]], "value": torch.ones(1, requires_grad=True), "env": [3]})
    image[:] = 0
    buffer.sample(1)["image"][:] = 0
    sample = plain(buffer.sample(2))
    assert sample["image"] == ("uint8", [[[200] * 3] * 2] * 2)
    assert sample["t"] == ("int64", [[1, 2]] * 2)
    assert sample["value"] == ("float32", [1.0] * 2)
    assert "env" not in sample


@every_buffer
@pytest.mark.parametrize("place", [{}, {"directory": "scratch"}, {"device": "cpu"}])
def test_a_list_of_ints_widens_when_floats_follow(kind, place):
    rows = columns(play(episodes(2)))
    buffer = kind(10, window=Window(2), **place)
    buffer.add({name: values[:2] for name, values in rows.items()})
    buffer.add({name: values[2:] for name, values in rows.items()} | {"observation": [2.5]})
    assert distinct(restored(buffer)) == [[0, 1], [1, 2.5]]


def test_other_dtypes_are_accepted_where_the_values_survive():
    buffer = ReplayBuffer(1)
    buffer.add({"pixel": np.zeros(1, np.uint8), "reward": np.zeros(1, np.float32), "id": [2**60 + 1]})
    with pytest.raises(ConfigError, match="too large to mix with floats"):
        buffer.add({"pixel": [0], "reward": [0], "id": [0.5]})
    buffer.add({"pixel": [255], "reward": [0.5], "id": [3.0]})
    assert plain(buffer.sample(1)) == {
        "pixel": ("uint8", [255]),
        "reward": ("float32", [0.5]),
        "id": ("int64", [3]),
    }


@every_buffer
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": [1, 2]}, "ragged.*'a' has 2"),
        ({"b": [[1.0, [2.0]]]}, "'b' is ragged"),
        ({"b": [[1.0]]}, "'b' changed shape"),
        ({"b": [[1e300, 0]]}, "float32, which cannot hold 1e"),
        ({"a": np.array([0.5])}, "int64, which cannot hold 0.5"),
        ({"a": [0.5], "c": [256]}, "uint8, which cannot hold 256"),
        ({"c": [float("nan")]}, "cannot hold nan"),
        ({"a": 1}, "'a' is a single value"),
        ({"a": ["text"]}, "must hold numbers"),
        ({"a": torch.ones(1, dtype=torch.bfloat16)}, "no NumPy dtype"),
        ({"d": [1]}, "Columns changed"),
        ({"c": None}, "Columns changed"),
        ({"env": [0.5]}, "one integer per row"),
    ],
)
def test_a_refused_batch_changes_nothing(kind, change, message):
    row = {"a": [1], "b": np.zeros((1, 2), np.float32), "c": np.zeros(1, np.uint8)}
    buffer = kind(2)
    buffer.add(row)
    before = plain(buffer.state_dict())
    with pytest.raises(ConfigError, match=message):
        buffer.add({name: values for name, values in (row | change).items() if values is not None})
    assert plain(buffer.state_dict()) == before


@every_buffer
def test_empty_additions_do_nothing_and_an_empty_buffer_cannot_be_sampled(kind):
    buffer = kind(4, "fragments")
    buffer.add({})
    buffer.add({"a": []})
    with pytest.raises(ValueError, match="is empty"):
        buffer.sample(1)
    buffer.add({"b": [1]})
    assert len(buffer) == 1
    with pytest.raises(ValueError, match="items to sample"):
        buffer.sample(0)


@every_buffer
@pytest.mark.parametrize("unit", ["fragments", "sequences"])
def test_an_item_larger_than_the_capacity_is_refused(kind, unit):
    def item(name, length):
        return {name: [7] * length} | ({"seq_lens": [length]} if unit == "sequences" else {})

    buffer = kind(3, unit)
    with pytest.raises(ConfigError, match="item of 4 timesteps is larger"):
        buffer.add(item("a", 4))
    buffer.add(item("b", 3))
    with pytest.raises(ConfigError, match="item of 4 timesteps is larger"):
        buffer.add(item("b", 4))
    assert buffer.sample(1)["b"].tolist() == [7, 7, 7]


@every_buffer
def test_sequences_come_back_with_their_lengths(kind):
    buffer = kind(10, "sequences")
    for wrong in ({}, {"seq_lens": [2, 2]}, {"seq_lens": [3, 0]}, {"seq_lens": [1.5, 1.5]}):
        with pytest.raises(ConfigError, match="seq_lens"):
            buffer.add({"size": [1, 2, 2]} | wrong)
    buffer.add({"size": [1, 2, 2], "seq_lens": [1, 2]})
    sample = buffer.sample(20)
    assert sample["size"].tolist() == np.repeat(sample["seq_lens"], sample["seq_lens"]).tolist()


def test_partial_episodes_are_dropped_with_one_warning(caplog):
    buffer = ReplayBuffer(20, "episodes")
    with pytest.raises(ConfigError, match="terminated"):
        buffer.add({"first": [True], "truncated": [False]})
    buffer.add({"a": [5, 6], "first": [1, 0], "terminated": [0, 0], "truncated": [0, 1]})
    assert not caplog.records
    for _ in range(2):
        buffer.add({"a": [0, 0], "first": [0, 1], "terminated": [1, 0], "truncated": [0, 0]})
        buffer.add({"a": [0], "first": [1], "terminated": [0], "truncated": [0]})
        buffer.add({"a": [5, 6], "first": [1, 0], "terminated": [0, 1], "truncated": [0, 0]})
    assert len(buffer) == 3
    assert buffer.sample(9)["a"].tolist() == [5, 6] * 9
    assert len(caplog.records) == 1


@every_buffer
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 2.5}, "capacity"),
        ({"storage_unit": "timestep"}, "Did you mean 'timesteps'"),
        ({"seed": -1}, "seed"),
        ({"window": 2}, "must be a Window"),
        ({"directory": "scratch", "device": "cpu"}, "only one"),
    ],
)
def test_bad_arguments(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(**arguments)


@every_buffer
def test_a_buffer_is_chosen_by_name_and_its_arguments_are_plain(kind):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--buffer", type=ReplayBuffer)
    flags = ["--buffer", kind.__name__, "--buffer.capacity", "1e5", "--buffer.directory", "scratch"]
    config = parser.parse_args(flags)
    buffer = parser.instantiate(config).buffer
    assert type(buffer) is kind
    assert (buffer.capacity, type(buffer.capacity), buffer.directory) == (100_000, int, "scratch")
    assert buffer.arguments().keys() == config.buffer.init_args.as_dict().keys() - {"window"}
    assert kind(**json.loads(json.dumps(buffer.arguments()))).arguments() == buffer.arguments()


@every_buffer
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"capacity": 11}, "capacity is 11, but this one's is 10"),
        ({"storage_unit": "episodes"}, "storage_unit is episodes"),
        ({"window": Window(3, "repeat")}, "window is .*repeat"),
        ({"reward": [0.0] * 3}, "columns are .*reward"),
        ({"action": [0.0] * 3}, "columns are .*'action': 'float64"),
        ({"action": [[0]] * 3}, r"columns are .*'action': 'int64\[1\]"),
    ],
)
def test_the_state_of_a_different_buffer_is_refused(kind, change, message):
    arguments, rows = {"capacity": 10, "storage_unit": "timesteps", "window": Window(3)}, play(episodes(2))
    is_argument = change.keys() <= arguments.keys()
    buffer, other = kind(**arguments), kind(**(arguments | change if is_argument else arguments))
    buffer.add(columns(play(episodes(1, 3))))
    other.add(columns(rows) | ({} if is_argument else change))
    before = plain(buffer.state_dict())
    with pytest.raises(CheckpointError, match=message):
        buffer.load_state_dict(saved(other))
    assert plain(buffer.state_dict()) == before


@every_buffer
def test_a_damaged_state_is_refused(kind):
    buffer, other = kind(10, window=Window(2)), kind(10, window=Window(2), seed=1)
    buffer.add(columns(play(episodes(2))))
    other.add(columns(play(episodes(1, 3))))
    before, state = plain(buffer.state_dict()), saved(other)
    damaged = [{key: value for key, value in state.items() if key != lost} for lost in state]
    damaged.append(state | {"columns": state["columns"] | {"valid": torch.ones(1, dtype=torch.bool)}})
    for wrong in damaged:
        with pytest.raises(CheckpointError, match="damaged"):
            buffer.load_state_dict(wrong)
    with pytest.raises(CheckpointError, match="format 2"):
        buffer.load_state_dict(state | {"format": 2})
    assert plain(buffer.state_dict()) == before


@pytest.mark.parametrize("other", [ReservoirReplayBuffer, PrioritizedReplayBuffer])
def test_the_state_of_another_class_is_refused(other):
    with pytest.raises(CheckpointError, match=f"class is {other.__name__}"):
        ReplayBuffer().load_state_dict(other().state_dict())
    with pytest.raises(CheckpointError, match="class is ReplayBuffer"):
        other().load_state_dict(ReplayBuffer().state_dict())


@every_buffer
def test_loading_replaces_all_that_a_used_buffer_held(kind):
    small, used = kind(20, window=Window(2)), kind(20, window=Window(2))
    empty = saved(small)
    small.add(columns(play(episodes(1))))
    used.add(columns(play([*episodes(9), (5, "step")])))
    used.load_state_dict(small.state_dict())
    assert plain(used.state_dict()) == plain(small.state_dict())
    assert distinct(used) == [[0, 1]]
    used.load_state_dict(empty)
    assert not used.can_sample


@every_buffer
def test_a_state_whose_links_have_moved_on_is_refused(kind):
    buffer = kind(10, window=Window(2))
    buffer.add(columns(play(episodes(1))))
    state = buffer.state_dict()
    snapshot = copy.deepcopy(state)
    buffer.add(columns(play(episodes(3))))
    with pytest.raises(CheckpointError, match="deepcopy"):
        buffer.load_state_dict(state)
    buffer.load_state_dict(snapshot)
    assert distinct(buffer) == [[0, 1]]
