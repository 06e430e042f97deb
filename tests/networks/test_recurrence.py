import pytest
import torch

from rl_lightning.networks.recurrence import Recurrence


@pytest.mark.parametrize("agents", [(), (3,)])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_sequence_has_the_values_and_gradients_of_its_single_steps(agents, restarts):
    gru = Recurrence(5, 4).double()
    inputs, start = (torch.randn(*shape).double().requires_grad_() for shape in ((2, 7, *agents, 5), (2, *agents, 4)))
    first = torch.rand(2, 7, *agents) < 0.3 if restarts else None
    state, steps = start, []
    for time in range(7):
        state, _ = gru(inputs[:, time], state, first[:, time] if restarts else None)
        steps.append(state)
    wanted, (outputs, last) = torch.stack(steps, 1), gru(inputs, start, first)
    torch.testing.assert_close((outputs, last), (wanted, state))
    sources, weights = [inputs, start, *gru.parameters()], torch.randn_like(wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each, sources, weights) for each in (outputs, wanted)))
