import pytest
import torch

from rl_lightning import make_policy


def test_each_dueling_stream_has_a_hidden_layer_of_its_own():
    network = make_policy("dqn", "CartPole-v1", dueling=True, hidden_sizes=[128]).network.requires_grad_()
    streams, values = network.head, network({"observation": torch.randn(9, 4)})
    shapes = [[list(weight.shape) for weight in stream.parameters()][::2] for stream in streams.children()]
    assert shapes == [[[128, 128], [1, 128]], [[128, 128], [2, 128]]]
    # The mean over actions is the value alone, and a difference between two is the advantages' alone.
    for figure, expected in ((values.mean(), [True, False]), ((values[:, 0] - values[:, 1]).sum(), [False, True])):
        gradients = torch.autograd.grad(figure, [each[0].weight for each in streams.children()], retain_graph=True)
        assert [each.abs().max().item() > 1e-6 for each in gradients] == expected


@pytest.mark.parametrize(("hidden_sizes", "width"), [([], 64), ([1024], 512)])
def test_the_streams_are_neither_tiny_nor_wider_than_the_papers(hidden_sizes, width):
    policy = make_policy("dqn", "CartPole-v1", dueling=True, hidden_sizes=hidden_sizes)
    assert policy.network.head.value[0].out_features == width
