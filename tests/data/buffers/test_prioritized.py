import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from rl_lightning import CheckpointError, ConfigError, PrioritizedReplayBuffer
from rl_lightning.data.buffers.sum_tree import SumTree
from tests.data.buffers.helpers import plain, restored


def with_priorities(priorities, capacity=4, **arguments):
    buffer = PrioritizedReplayBuffer(capacity, **arguments)
    buffer.add({"a": range(len(priorities))})
    buffer.update_priorities(range(len(priorities)), priorities)
    return buffer


def weights(buffer, **arguments):
    sample = buffer.sample(500, **arguments)
    return dict(zip(sample["a"].tolist(), sample["weight"].tolist(), strict=True))


@pytest.mark.parametrize("capacity", [4, 100_000])
def test_items_are_drawn_in_proportion_to_priority_to_the_alpha(capacity):
    buffer = with_priorities([1, 4, 9, 16], capacity, alpha=0.5)
    counts = np.bincount(buffer.sample(10_000)["a"])
    assert chisquare(counts, [1000, 2000, 3000, 4000]).pvalue > 0.01


def test_importance_weights():
    buffer = with_priorities([1, 4, 16], alpha=1, beta=0.5)
    assert weights(buffer) == pytest.approx({0: 1, 1: 1 / 2, 2: 1 / 4})
    assert weights(buffer, beta=1) == pytest.approx({0: 1, 1: 1 / 4, 2: 1 / 16})
    assert weights(buffer, beta=0) == {0: 1, 1: 1, 2: 1}
    assert buffer.sample(1)["weight"].dtype == np.float32


def test_a_new_item_gets_the_highest_priority_and_ignores_updates_for_the_one_it_replaced():
    buffer = with_priorities([1, 8], capacity=2, alpha=1, beta=1)
    buffer.update_priorities(torch.tensor([1]), torch.tensor([2.0], requires_grad=True))
    buffer.add({"a": [2]})
    buffer.update_priorities([0], [100])
    assert weights(buffer) == pytest.approx({1: 1, 2: 1 / 4})


def test_items_of_priority_zero_keep_a_chance():
    assert weights(with_priorities([0, 0])) == {0: 1, 1: 1}


@pytest.mark.parametrize(
    ("index", "priorities", "message"),
    [
        ([0, 1], [1, np.nan], "finite"),
        ([0, 1], [1, np.inf], "finite"),
        ([0, 1], [1, -1], "at least 0"),
        ([0, 1], [[1], [1]], "one priority per index"),
        ([0, 2], [1, 1], "from this buffer"),
        ([0, -1], [1, 1], "from this buffer"),
        ([0.5], [1], "from this buffer"),
    ],
)
def test_a_refused_update_changes_nothing(index, priorities, message):
    buffer = with_priorities([2, 3])
    before = plain(buffer.state_dict())
    with pytest.raises(ConfigError, match=message):
        buffer.update_priorities(index, priorities)
    assert plain(buffer.state_dict()) == before


@pytest.mark.parametrize("name", ["weight", "index"])
def test_columns_may_not_take_the_names_that_samples_add(name):
    with pytest.raises(ConfigError, match=f"{name}.*Rename"):
        PrioritizedReplayBuffer().add({name: [1]})


@pytest.mark.parametrize(("name", "value"), [("alpha", -1), ("beta", 1.5), ("epsilon", 0)])
def test_bad_arguments(name, value):
    with pytest.raises(ConfigError, match=name):
        PrioritizedReplayBuffer(**{name: value})


def test_priorities_saved_under_another_alpha_are_refused():
    with pytest.raises(CheckpointError, match=r"alpha is 0\.5"):
        PrioritizedReplayBuffer(4).load_state_dict(with_priorities([1], alpha=0.5).state_dict())


def test_a_large_buffer_restores_exactly():
    rng = np.random.default_rng(0)
    buffer = with_priorities(rng.random(70_000), capacity=70_000)
    buffer.add({"a": [-1]})
    twin = restored(buffer)
    assert plain(twin.sample(500)) == plain(buffer.sample(500))


@pytest.mark.parametrize("size", [5, 5000, 70_001])
def test_the_tree_agrees_with_a_running_total(size):
    rng = np.random.default_rng(0)
    masses, fractions = rng.integers(3, size=size), rng.random(1000)
    tree = SumTree(size)
    tree.set(np.arange(size), masses)
    assert (tree.find(fractions) == masses.cumsum().searchsorted(fractions * masses.sum(), "right")).all()


def test_the_tree_does_not_drift_and_never_finds_an_empty_leaf():
    rng, tree, fresh = np.random.default_rng(0), SumTree(70_000), SumTree(70_000)
    leaves = rng.integers(1, 69_000, size=300)
    for scale in (1e30, 1, 1e-30):
        tree.set(leaves, rng.random(300) * scale)
    fresh.load(tree.leaves)
    fractions = np.concatenate([[0, 1], rng.random(1000)])
    found = tree.find(fractions)
    assert (found == fresh.find(fractions)).all()
    assert found[:2].tolist() == [leaves.min(), leaves.max()]
    assert tree.leaves[found].all()
