"""A network that stands alone takes sizes in place of spaces."""

import pytest
import torch
from gymnasium import spaces

from rl_lightning import ActorCritic, ConfigError, DreamerActorCritic, WQMIXNetwork
from tests.support import same_weights


@pytest.mark.parametrize(("shape", "observation"), [((4,), 4), ((4,), [4]), ((3, 64, 64), (3, 64, 64))])
@pytest.mark.parametrize(("space", "action"), [(spaces.Discrete(6), 6), (spaces.MultiDiscrete([2, 3]), [2, 3])])
def test_sizes_make_the_network_that_their_spaces_do(shape, observation, space, action):
    networks = []
    for arguments in ((spaces.Box(-1, 1, shape), space), (observation, action)):
        torch.manual_seed(0)
        networks.append(ActorCritic(*arguments, channels=[4, 4]))
    assert same_weights(*networks)
    assert any(isinstance(each, torch.nn.Conv2d) for each in networks[1].modules()) == (len(shape) == 3)
    inputs = torch.randn(5, *shape)
    torch.testing.assert_close(*(network(inputs).value for network in networks))


@pytest.mark.parametrize(("action", "sizes"), [(6, [6]), ([2, 3], [2, 3])])
def test_both_actor_critics_take_counts(action, sizes):
    for network in (ActorCritic(8, action), DreamerActorCritic(8, action, [8])):
        distribution, value, *_ = network(torch.randn(5, 8))
        assert [each.shape for each in distribution.discrete.logits] == [(5, size) for size in sizes]
        assert value.shape == (5,)


def test_a_teams_agents_may_see_images():
    columns = {"observation": torch.randn(5, 2, 3, 8, 8), "global_state": torch.randn(5, 7)}
    assert WQMIXNetwork(2, (3, 8, 8), 7, 4)(columns).utilities.shape == (5, 2, 4)


@pytest.mark.parametrize(
    ("network", "arguments", "message"),
    [
        (ActorCritic, (4,), "count of actions .* not None"),
        (ActorCritic, ("4", 6), "observation's size .* not '4'"),
        (ActorCritic, ((3, 0), 6), "observation's size .* not 0"),
        (ActorCritic, (4, []), r"count of actions .* not \[\]"),
        (DreamerActorCritic, (8, 1.5), "count of actions .* not 1.5"),
        (DreamerActorCritic, (0, 2), "feature_size"),
        (WQMIXNetwork, (2, 4, 3), "num_actions"),
        (WQMIXNetwork, (2, 4, 3, [2, 3]), "num_actions"),
        (WQMIXNetwork, (0, 4, 3, 2), "num_agents"),
    ],
)
def test_a_bad_size_is_named(network, arguments, message):
    with pytest.raises(ConfigError, match=message):
        network(*arguments)
