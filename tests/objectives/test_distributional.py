import pytest
import torch
import torch.nn.functional as F

from rl_lightning.objectives.distributional import project, quantile_loss


def test_the_quantile_loss_sums_over_quantiles_and_averages_over_targets():
    assert quantile_loss(torch.tensor([[0.0, 1.0]]), torch.tensor([[0.5, 3.0]])).item() == 0.90625


def test_one_quantile_costs_half_the_huber_loss():
    values, targets = 2 * torch.randn(2, 9, 1)
    torch.testing.assert_close(
        quantile_loss(values, targets), F.huber_loss(values, targets, reduction="none")[:, 0] / 2
    )


@pytest.mark.parametrize("batch", [3, 256])
def test_the_quantile_loss_and_its_gradient_are_the_formulas(batch):
    quantiles, targets = torch.randn(2, batch, 25, requires_grad=True), 2 * torch.randn(batch, 46)
    errors = targets[:, None] - quantiles[..., None]
    weights = ((torch.arange(25)[:, None] + 0.5) / 25 - (errors < 0).float()).abs()
    expected = (weights * F.huber_loss(errors, torch.zeros_like(errors), reduction="none")).mean(-1).sum(-1)
    found, importance = quantile_loss(quantiles, targets), torch.rand(2, batch)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, quantiles, importance) for loss in (found, expected)))


def test_projecting_keeps_the_mass_and_the_clipped_mean():
    returns, chances = 4 * torch.randn(50, 11), torch.rand(50, 11).softmax(-1)
    projected = project(returns, chances, 5.0)
    assert projected.min() >= 0
    torch.testing.assert_close(projected.sum(-1), torch.ones(50))
    torch.testing.assert_close(projected @ torch.linspace(-5, 5, 11), (chances * returns.clamp(-5, 5)).sum(-1))


def test_projecting_passes_a_nan_on():
    assert project(torch.tensor([torch.nan, 0, 0]), torch.ones(3) / 3, 1.0).isnan().any()
