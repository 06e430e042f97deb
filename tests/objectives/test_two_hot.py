import math

import pytest
import torch

from rl_lightning.objectives.losses import expectile, percentiles
from rl_lightning.objectives.two_hot import TwoHot, symexp, symlog


def spread(two_hot, values):
    return torch.zeros(*values.shape, len(two_hot.places)).scatter(-1, *two_hot.encode(values))


def test_symlog_and_its_inverse():
    values = torch.tensor([-1000, 1 - math.e, 0, 0.01, math.e**2 - 1])
    assert symlog(values)[[1, 2, 4]].tolist() == pytest.approx([-1, 0, 2])
    torch.testing.assert_close(symexp(symlog(values)), values)


def test_a_value_is_shared_between_its_two_bins():
    in_symlog, in_values = TwoHot(5, 2, averages_symlog=True), TwoHot(5, 2, averages_symlog=False)
    assert spread(in_symlog, torch.tensor(math.exp(1.25) - 1)).tolist() == pytest.approx([0, 0, 0, 0.75, 0.25])
    assert spread(in_values, torch.tensor((1 - math.e) / 4)).tolist() == pytest.approx([0, 0.25, 0.75, 0, 0])
    assert spread(in_values, torch.tensor([-1e9, 0, 1e9])).tolist() == torch.eye(5)[::2].tolist()


@pytest.mark.parametrize(("bins", "limit", "averages_symlog"), [(101, 10, True), (255, 20, False)])
def test_the_mean_undoes_the_encoding_and_uniform_logits_give_exactly_zero(bins, limit, averages_symlog):
    two_hot, values = TwoHot(bins, limit, averages_symlog), torch.tensor([-5000, -0.3, 0, 1e-3, 7, 20_000])
    torch.testing.assert_close(two_hot.mean(spread(two_hot, values).log()), values, rtol=1e-4, atol=1e-6)
    assert two_hot.mean(torch.zeros(bins)) == 0
    assert two_hot.loss(torch.zeros(6, bins), values).tolist() == pytest.approx([math.log(bins)] * 6)


def test_an_expectile_weighs_the_two_sides():
    assert expectile(torch.tensor([2.0, -2.0]), 0.9).tolist() == pytest.approx([3.6, 0.4])


def test_percentiles_are_torchs():
    values = torch.randn(7, 13)
    torch.testing.assert_close(percentiles(values, 0.05, 0.5, 1), values.quantile(torch.tensor([0.05, 0.5, 1])))


def test_many_rows_have_the_means_that_each_has_alone():
    bins, logits = TwoHot(11, 3, averages_symlog=False), torch.randn(3, 400, 11)
    torch.testing.assert_close(bins.mean(logits), torch.stack([bins.mean(each) for each in logits]))
