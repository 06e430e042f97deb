import numpy as np
import pytest
from scipy.stats import chisquare

from rl_lightning import ConfigError, ReservoirReplayBuffer, Window
from tests.data.buffers.helpers import columns, distinct, episodes, play, restored


@pytest.mark.parametrize(("unit", "rows"), [("timesteps", 1), ("fragments", 2)])
def test_early_and_late_batches_are_sampled_alike(unit, rows):
    buffer = ReservoirReplayBuffer(capacity=100, storage_unit=unit, seed=0)
    for label in range(1000):
        buffer.add({"t": [[1, 2]] * rows, "label": [label] * rows})
    assert (len(buffer), buffer.num_timesteps) == (100 // rows, 100)
    labels = []
    for n in np.random.default_rng(0).integers(1, 10, size=200):
        sample = buffer.sample(n)
        assert sample["t"].tolist() == [[1, 2]] * (n * rows)
        labels.extend(sample["label"])
    assert np.mean(labels) == pytest.approx(500, abs=100)


def timesteps(seed):
    return ReservoirReplayBuffer(3, seed=seed), [{"action": range(at, at + 4)} for at in (0, 4, 8)]


def uneven_fragments(seed):
    buffer = ReservoirReplayBuffer(12, "fragments", seed, max_item_length=4)
    return buffer, [{"action": [label] * (1 + label % 4)} for label in range(12)]


def windows(seed):
    rows = play([(at % 2, "step") for at in range(14)])
    return ReservoirReplayBuffer(6, seed=seed, window=Window(2)), [columns(rows[:7]), columns(rows[7:])]


@pytest.mark.parametrize("scenario", [timesteps, uneven_fragments, windows])
@pytest.mark.parametrize("restore", [False, True])
def test_every_item_is_equally_likely_to_be_held(scenario, restore):
    held = []
    for seed in range(150):
        buffer, batches = scenario(seed)
        for at, batch in enumerate(batches):
            buffer = restored(buffer) if restore and at == len(batches) // 2 else buffer
            buffer.add(batch)
        labels = buffer.sample(60)["action"]
        held.extend(np.unique(labels[:, 0] if buffer.window else labels))
    _, counts = np.unique(held, return_counts=True)
    assert (len(counts), counts.sum()) == (12, 150 * 3)
    assert chisquare(counts).pvalue > 0.01


def test_a_single_slot_holds_each_of_three_items_a_third_of_the_time():
    held = []
    for seed in range(600):
        buffer = ReservoirReplayBuffer(1, seed=seed)
        buffer.add({"a": [0, 1, 2]})
        held.extend(buffer.sample(1)["a"])
    assert chisquare(np.bincount(held, minlength=3)).pvalue > 0.01


def test_a_window_half_staged_survives_a_restore():
    rows = play(episodes(2))
    buffer = ReservoirReplayBuffer(30, window=Window(3, frame_stack=2))
    buffer.add(columns(rows[:2]))
    buffer = restored(buffer)
    buffer.add(columns(rows[2:]))
    assert distinct(buffer) == [[[0, 0], [0, 1], [1, 2]], [[0, 1], [1, 2], [1, 2]]]


def test_the_first_fragment_sets_the_slot_length():
    buffer = ReservoirReplayBuffer(10, "fragments")
    buffer.add({"a": [1, 2]})
    buffer = restored(buffer)
    buffer.add({"a": [3]})
    with pytest.raises(ConfigError, match=r"slots of 2\. Set max_item_length"):
        buffer.add({"a": [4, 5, 6]})
    assert (len(buffer), buffer.num_timesteps, distinct(buffer, "a")) == (2, 3, [1, 2, 3])


def test_max_item_length_must_make_sense():
    with pytest.raises(ConfigError, match="at most 10"):
        ReservoirReplayBuffer(10, "fragments", max_item_length=11)
    with pytest.raises(ConfigError, match="Leave max_item_length unset"):
        ReservoirReplayBuffer(10, max_item_length=2)
    with pytest.raises(ConfigError, match="needs max_item_length"):
        ReservoirReplayBuffer(10, "episodes").add(columns(play(episodes(2))))
    with pytest.raises(ConfigError, match="larger than the max_item_length of 2"):
        ReservoirReplayBuffer(10, "episodes", max_item_length=2).add(columns(play(episodes(2))))
