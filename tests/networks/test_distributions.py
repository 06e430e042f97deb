import pytest
import torch
from torch import distributions as reference

from rl_lightning.networks.distributions import ActionDistribution, Categoricals, Gaussian
from rl_lightning.networks.layers import EnsembleMLP


def test_a_hybrid_distribution_agrees_with_torch():
    logits, mean, log_std = torch.randn(7, 5), torch.randn(7, 2), torch.randn(7, 2)
    ours = ActionDistribution(Categoricals(logits, (2, 3)), Gaussian(mean, log_std))
    first, second = (reference.Categorical(logits=part) for part in logits.split([2, 3], -1))
    normal, action = reference.Normal(mean, log_std.exp()), ours.sample()
    expected = first.log_prob(action[:, 0]) + second.log_prob(action[:, 1]), normal.log_prob(action[:, 2:]).sum(-1)
    torch.testing.assert_close(ours.log_probs(action), torch.stack(expected, -1))
    torch.testing.assert_close(ours.entropy(), first.entropy() + second.entropy() + normal.entropy().sum(-1))
    torch.testing.assert_close(ours.mode(), torch.column_stack([first.mode, second.mode, mean]))


def test_samples_follow_the_masked_probabilities():
    logits = torch.tensor([0.1, 0.5, 0.3, 0.1]).log().expand(20_000, 4)
    samples = Categoricals(logits, (4,), torch.tensor([1, 0, 1, 1])).sample().long().flatten()
    assert (samples.bincount() / 20_000).tolist() == pytest.approx([0.2, 0, 0.6, 0.2], abs=0.01)
    assert 1 not in samples


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_legal_action_in_a_thousand(dtype):
    logits = torch.randn(3, 1000, dtype=dtype, requires_grad=True)
    distribution = Categoricals(logits, (1000,), torch.arange(1000) == 777)
    assert distribution.sample().unique().tolist() == [777]
    assert distribution.entropy().tolist() == [0, 0, 0]
    (distribution.entropy() + distribution.log_prob(distribution.mode())).sum().backward()
    assert logits.grad.isfinite().all()


def test_the_squashed_density_agrees_with_torch_and_stays_finite_far_out():
    mean, log_std = torch.randn(2, 50, 3, dtype=torch.float64) / 2
    action, log_prob = Gaussian(mean, log_std).sample_squashed()
    squashed = reference.TransformedDistribution(reference.Normal(mean, log_std.exp()), reference.TanhTransform())
    torch.testing.assert_close(log_prob, squashed.log_prob(action).sum(-1))
    assert Gaussian(torch.tensor([100.0, -100.0]), torch.zeros(2)).sample_squashed()[1].isfinite()


def test_ensemble_members_are_independent_mlps():
    ensemble, inputs = EnsembleMLP(2, 3, [4], "relu", 1), torch.randn(5, 3)
    hidden, _, output = ensemble.layers
    for member in range(2):
        alone = (inputs @ hidden.weight[member] + hidden.bias[member]).relu() @ output.weight[member] + output.bias[
            member
        ]
        torch.testing.assert_close(ensemble(inputs)[member], alone)
    assert not torch.equal(*hidden.weight)


def test_uneven_choices_are_padded_to_twice_their_number_at_most_and_agree_with_torch():
    sizes = (2, 2, 400, *[2] * 40, 300, 3)
    logits = torch.randn(5, sum(sizes))
    ours, parts = Categoricals(logits, sizes), [reference.Categorical(logits=each) for each in logits.split(sizes, -1)]
    assert sum(table.numel() for table in ours._tables) < 2.2 * logits.numel()
    action = ours.sample()
    torch.testing.assert_close(ours.log_prob(action), sum(map(reference.Categorical.log_prob, parts, action.T)))
    torch.testing.assert_close(ours.entropy(), sum(part.entropy() for part in parts))
    assert torch.equal(ours.mode(), torch.stack([part.mode for part in parts], -1))


@pytest.mark.parametrize("value", [-torch.inf, -3e38, -1e12, 3e38])
def test_masks_and_padding_hold_against_any_logit_and_leave_no_nan(value):
    logits, mask = torch.full((9, 5), value, requires_grad=True), torch.tensor([0, 1, 0, 0, 1])
    distribution = Categoricals(logits, (2, 3), mask)
    assert distribution.sample().tolist() == distribution.mode().tolist() == [[1, 2]] * 9
    # A padding row's action may be an illegal one.
    loss = (100 * distribution.entropy() + distribution.log_prob(torch.zeros(9, 2))).sum()
    assert loss.isfinite()
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()
