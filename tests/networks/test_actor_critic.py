import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rl_lightning import ActorCritic, ConfigError
from rl_lightning.networks.vision import ConvEncoder

IMAGE = spaces.Box(0, 255, (4, 64, 64), np.uint8)
ACTIONS = {
    "discrete": spaces.Discrete(6),
    "multi-discrete": spaces.MultiDiscrete([2, 3, 6]),
    "continuous": spaces.Box(-1, 1, (3,)),
    "hybrid": spaces.Tuple([spaces.Discrete(4), spaces.Box(-1, 1, (3,))]),
}
OBSERVATIONS = {
    "4": (spaces.Box(-1, 1, (4,)), {}),
    "8": (spaces.Box(-1, 1, (8,)), {}),
    "image": (IMAGE, {}),
    "impala": (IMAGE, {"encoder": "impala", "channels": (16, 32, 32)}),
    "supplied": (IMAGE, {"encoder": ConvEncoder((4, 64, 64), (16, 32, 32), 64)}),
}


def batch_of(space, *leading):
    space.seed(0)
    return torch.tensor(np.array([space.sample() for _ in range(np.prod(leading))])).unflatten(0, leading)


def raw_outputs(distribution):
    logits = list(distribution.discrete.logits) if distribution.discrete else []
    gaussian = distribution.continuous
    return logits + ([gaussian.mean, gaussian.std] if gaussian else [])


def reached(network, outputs):
    network.zero_grad()
    sum(output.square().sum() for output in outputs).backward()
    return {parameter for parameter in network.parameters() if parameter.grad is not None and parameter.grad.any()}


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_each_mode_reaches_exactly_its_own_parameters(observations, actions, shared):
    space, arguments = OBSERVATIONS[observations]
    network, batch = ActorCritic(space, ACTIONS[actions], share_encoder=shared, **arguments), batch_of(space, 4)
    distribution, value, _ = network.compute_actor_critic(batch)
    widths = {"discrete": [6], "multi-discrete": [2, 3, 6], "continuous": [3, 3], "hybrid": [4, 3, 3]}[actions]
    assert [output.shape for output in raw_outputs(distribution)] == [(4, width) for width in widths]
    assert value.shape == (4,)
    assert reached(network, [*raw_outputs(distribution), value]) == set(network.parameters())
    actor, critic = raw_outputs(network.compute_actor(batch).distribution), network.compute_critic(batch).value
    torch.testing.assert_close([*actor, critic], [*raw_outputs(distribution), value])
    assert reached(network, actor) == set(network.actor.parameters())
    assert reached(network, [critic]) == set(network.critic.parameters())
    assert set(network.actor.parameters()).isdisjoint(network.critic.parameters()) != shared


def test_a_shared_encoder_runs_once():
    network, calls = ActorCritic(IMAGE, ACTIONS["discrete"]), []
    network.actor.encoder.register_forward_hook(lambda *_: calls.append(1))
    network(batch_of(IMAGE, 2))
    assert len(calls) == 1


def test_default_layers():
    def layers(space):
        actor = ActorCritic(space, ACTIONS["discrete"]).actor
        return [tuple(layer.weight.shape) for layer in actor.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]

    head = [(64, 64), (6, 64)]
    assert layers(spaces.Box(-1, 1, (4,))) == [(128, 4), (128, 128), (64, 128), *head]
    assert layers(IMAGE) == [(128, 4, 8, 8), (128, 128, 4, 4), (64, 128, 3, 3), (64, 64 * 4 * 4), *head]
    assert layers(spaces.Box(0, 1, (10, 10, 4), bool))[0] == (128, 4, 3, 3)
    assert layers(spaces.MultiBinary((3, 3)))[:3] == [(128, 1, 3, 3), (128, 128, 1, 1), (64, 128, 1, 1)]


def test_deviation_modes_and_a_bounded_mean():
    def gaussian(**arguments):
        network = ActorCritic(spaces.Box(-1, 1, (2,)), ACTIONS["continuous"], **arguments)
        return network.compute_actor(torch.tensor([[1e6, 0], [0, -1e6], [-1e6, 0], [0, 1e6]])).distribution.continuous

    assert gaussian().std.unique().tolist() == [1]
    fixed = gaussian(std_mode="fixed").std
    assert fixed.unique().item() == pytest.approx(0.3)
    assert not fixed.requires_grad
    assert gaussian(std_mode="conditioned").log_std.unique().tolist() == [-20, 2]
    assert gaussian().mean.abs().max() > 1 >= gaussian(bound_mean=True).mean.abs().max()


@pytest.mark.parametrize("shared", [True, False])
def test_a_sequence_equals_its_steps_and_first_clears_only_its_own_env(shared):
    space = spaces.Box(-1, 1, (3,))
    network = ActorCritic(space, ACTIONS["discrete"], recurrent=True, share_encoder=shared)
    batch = {"observation": batch_of(space, 2, 5), "first": torch.zeros(2, 5, dtype=torch.bool)}
    batch["first"][0, 3] = True
    state = torch.randn(2, network.state_size)
    whole = network(batch, state)
    for time in range(5):
        _, value, state = network({name: column[:, time] for name, column in batch.items()}, state)
        torch.testing.assert_close(value, whole.value[:, time])
    torch.testing.assert_close(state, whole.state)
    forgetful = network(batch["observation"][:, 3]).value
    assert torch.isclose(forgetful, whole.value[:, 3], atol=1e-6).tolist() == [True, False]


class Recording(nn.Module):
    def __init__(self, observation_shape, width=5):
        super().__init__()
        self.shape, self.width = observation_shape, width

    def forward(self, observation):
        self.seen = observation
        return torch.zeros(len(observation["arm.joints"]), self.width)


def test_an_own_encoder_gets_prepared_entries_by_key():
    space = spaces.Dict(camera=spaces.Box(0, 255, (8, 6, 3), np.uint8), arm=spaces.Dict(joints=spaces.Discrete(3)))
    spec = {"class_path": "tests.networks.test_actor_critic.Recording", "init_args": {"width": 7}}
    network = ActorCritic(space, ACTIONS["discrete"], encoder=spec)
    camera = torch.zeros(1, 8, 6, 3, dtype=torch.uint8)
    camera[0, 7, 5, 1] = 255
    network({"observation.camera": camera, "observation.arm.joints": torch.tensor([2])})
    encoder = network.actor.encoder
    assert (encoder.size, encoder.custom.shape) == (7, {"arm.joints": (3,), "camera": (3, 8, 6)})
    assert encoder.custom.seen["arm.joints"].tolist() == [[0, 0, 1]]
    assert encoder.custom.seen["camera"][0, 1, 7, 5] == encoder.custom.seen["camera"].sum() == 1


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ("conv", "needs an image"),
        ("imapla", "Did you mean 'impala'"),
        ("no_such.Encoder", "Cannot import"),
        (nn.Linear(3, 2), r"fails on observations shaped \('batch', 4\)"),
        (nn.Flatten(0), r"must return a tensor \[batch, features\]"),
        ("torch.nn.Linear", "in_features"),
    ],
)
def test_an_encoder_that_cannot_work_is_refused(encoder, message):
    with pytest.raises(ConfigError, match=message):
        ActorCritic(spaces.Box(-1, 1, (4,)), ACTIONS["discrete"], encoder=encoder)
