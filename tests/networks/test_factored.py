from functools import partial

import pytest
import torch

from rl_lightning import MixerStar, MonotonicMixer, WQMIXNetwork

TIME, BATCH, AGENTS, ACTIONS = 8, 3, 4, 9


@pytest.fixture
def network():
    return WQMIXNetwork(AGENTS, 32, 128, ACTIONS, hidden_sizes=[128, 64])


@pytest.fixture
def columns():
    return {
        "observation": torch.randn(BATCH, TIME, AGENTS, 32),
        "global_state": torch.randn(BATCH, TIME, 128),
        "action_mask": torch.randint(0, 2, (BATCH, TIME, AGENTS, ACTIONS)),
    }


def reached(module):
    return {parameter for parameter in module.parameters() if parameter.grad is not None and parameter.grad.any()}


def slopes(mixer):
    utilities = (10 * torch.randn(2000, 4)).requires_grad_()
    return torch.autograd.grad(mixer(utilities, 3 * torch.randn(2000, 32)).sum(), utilities)[0]


def test_the_monotonic_mixer_never_falls_as_a_utility_rises_and_the_star_mixer_may():
    assert slopes(MonotonicMixer(4, 32)).min() >= 0
    assert slopes(MonotonicMixer(4, 32)).max() > 0
    assert slopes(MixerStar(4, 32, 64)).min() < 0


def test_every_parameter_of_the_star_mixer_gets_a_gradient():
    mixer = MixerStar(4, 32, 64)
    total = mixer(torch.randn(3, 4), torch.randn(3, 32))
    total.sum().backward()
    assert total.shape == (3,)
    assert reached(mixer) == set(mixer.parameters())


@pytest.mark.parametrize("pair", ["monotonic", "star"])
@pytest.mark.parametrize("given", [False, True])
def test_gradients_reach_exactly_the_chosen_pair(network, columns, pair, given):
    action = torch.randint(0, ACTIONS, (BATCH, TIME, AGENTS)) if given else None
    total_q, utilities, state, mask = network(columns, action=action, q_star=pair == "star")
    assert (total_q.shape, utilities.shape, state.shape) == ((3, 8), (3, 8, 4, 9), (3, 4, 64))
    assert mask is columns["action_mask"]
    total_q.sum().backward()
    assert reached(network) == set(getattr(network, pair).parameters())


@pytest.mark.parametrize("pair", ["monotonic", "star"])
def test_single_steps_add_up_to_the_sequence(network, columns, pair):
    pair, state = partial(network, q_star=pair == "star"), None
    whole = pair(columns)
    for time in range(TIME):
        total_q, _, state, _ = pair({name: column[:, time] for name, column in columns.items()}, state)
        torch.testing.assert_close(total_q, whole.total_q[:, time])
    torch.testing.assert_close(state, whole.state)


def test_the_default_action_is_the_best_legal_one_and_an_empty_mask_is_harmless(network, columns):
    columns["action_mask"][0] = 0
    output = network.monotonic(columns)
    assert output.total_q.abs().max() < 1000
    best = output.utilities.masked_fill(columns["action_mask"] == 0, -torch.inf).argmax(-1)
    torch.testing.assert_close(network.monotonic(columns, action=best).total_q, output.total_q)
    assert not torch.equal(network.monotonic(columns, action=output.utilities.argmax(-1)).total_q, output.total_q)


def test_an_agent_that_is_not_playing_adds_nothing(network, columns):
    columns["alive"] = torch.tensor([True, True, False, True]).expand(BATCH, TIME, AGENTS)
    before = network.monotonic(columns).total_q
    columns["observation"][:, :, 2] += 5
    assert torch.equal(network.monotonic(columns).total_q, before)
