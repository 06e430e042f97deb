import pytest
import torch

from rl_lightning.networks.layers import Recurrence


@pytest.mark.parametrize("restart", [0, 2])
@pytest.mark.parametrize("agents", [(), (3,)])
def test_a_sequence_gives_the_values_and_gradients_of_its_single_steps(agents, restart):
    gru, inputs, start = Recurrence(4, 5), torch.randn(2, 6, *agents, 4), torch.randn(2, *agents, 5)
    first = torch.zeros(2, 6, *agents, dtype=torch.bool)
    first[1, restart] = True
    state, steps = start, []
    for time in range(6):
        _, state = gru(inputs[:, time], state, first[:, time])
        steps.append(state)
    expected, (outputs, last) = torch.stack(steps, 1), gru(inputs, start, first)
    torch.testing.assert_close((outputs, last), (expected, state))
    gradients = (torch.autograd.grad(each.square().sum(), list(gru.parameters())) for each in (outputs, expected))
    torch.testing.assert_close(*gradients)
