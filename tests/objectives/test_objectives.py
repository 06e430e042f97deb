import pytest
import torch

from rl_lightning.objectives.losses import clipped_surrogate, explained_variance, masked_mean, standardize
from rl_lightning.objectives.returns import gae, n_step_return


def rows(*values):
    return torch.tensor([values], dtype=torch.float32)


def flags(*values):
    return torch.tensor([values], dtype=torch.bool)


@pytest.mark.parametrize(("terminated", "last"), [(0, 1 + 0.5 * 7 - 2), (1, 1 - 2)])
def test_gae_uses_the_final_observation_and_cuts_the_trace(terminated, last):
    # Two steps, the final observation worth 7, then a new episode that starts worth 100.
    value, valid = rows(3, 2, 7, 100, 50), flags(1, 1, 0, 1, 0)
    advantage = gae(rows(1, 1, 0, 1, 0), value, flags(0, terminated, 0, 0, 0), valid, 0.5, 0.8)
    assert advantage[0].tolist() == pytest.approx([(1 + 0.5 * 2 - 3) + 0.4 * last, last, 0, 1 + 25 - 100, 0], abs=1e-5)


def test_gae_reduces_to_the_n_step_return_and_to_the_td_error():
    reward, value = torch.randn(2, 4, 6)
    terminated, valid = torch.zeros(4, 6, dtype=torch.bool), torch.ones(4, 6, dtype=torch.bool)
    whole = gae(reward, value, terminated, valid, 0.9, 1)[:, 0] + value[:, 0]
    torch.testing.assert_close(whole, n_step_return(reward, terminated, valid, value[:, -1], 0.9))
    errors = reward[:, :-1] + 0.9 * value[:, 1:] - value[:, :-1]
    torch.testing.assert_close(gae(reward, value, terminated, valid, 0.9, 0)[:, :-1], errors)


@pytest.mark.parametrize(
    ("terminated", "valid", "expected"),
    [
        ((0, 0, 0, 0), (1, 1, 1, 1), 1 + 1 + 1 + 80 / 8),
        ((0, 0, 1, 0), (1, 1, 1, 0), 1 + 1 + 1),
        ((0, 0, 0, 1), (1, 1, 1, 1), 1 + 1 + 1 + 80 / 8),
        ((0, 0, 0, 0), (1, 0, 0, 0), 1 + 80 / 2),
        ((1, 0, 0, 0), (1, 0, 0, 0), 1),
    ],
)
def test_an_n_step_discount_counts_the_steps_really_taken(terminated, valid, expected):
    assert n_step_return(rows(1, 2, 4, 9), flags(*terminated), flags(*valid), torch.tensor([80.0]), 0.5) == expected


def test_only_the_last_transition_of_a_terminated_window_loses_its_bootstrap():
    advantage = gae(rows(0, 0, 0, 0), rows(0, 4, 4, 4), flags(0, 0, 1, 0), flags(1, 1, 1, 0), 1, 0)
    assert (advantage + rows(0, 4, 4, 4))[0, :3].tolist() == [4, 4, 0]


def test_the_surrogate_stops_pushing_only_in_the_direction_of_gain():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1], requires_grad=True)
    losses = clipped_surrogate(ratio, torch.tensor([1.0, -1, 1, -1, 1]), torch.tensor(0.2))
    assert losses.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8, -1.1])
    assert torch.autograd.grad(losses.sum(), ratio)[0].tolist() == [0, 1, -1, 0, -1]


def test_statistics_ignore_padding():
    values, valid = rows(1, 3, 1e9), flags(1, 1, 0)
    assert masked_mean(values, valid) == 2
    assert standardize(values, valid)[0, :2].tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5])
    assert standardize(values, flags(0, 1, 0))[0, 1] == 3
    assert explained_variance(rows(1.5, 2.5, 0), values, valid) == pytest.approx(0.75)
