"""The choices that shape a network, and how they are saved."""

import runpy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning import seed_everything
from torch import nn

from rl_lightning import A2C, DQN, PPO, SAC, CheckpointError, ConfigError, Spaces, load_policy
from rl_lightning.cli.yaml_io import read_config
from rl_lightning.networks.encoders import ObservationEncoder, first_form
from rl_lightning.runtime.config import describe_model
from rl_lightning.runtime.trust import foreign_code
from tests.conftest import ROOT
from tests.support import SMALL, bare_env, fit, quiet_trainer, same_weights, small, small_data

VECTOR, IMAGE = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)
TABLE, CHOICE = gym.spaces.Box(-1, 1, (5, 3)), gym.spaces.Discrete(2)
TINY = {"channels": [2], "image_features": 7}


class Flat(nn.Linear):
    def __init__(self, observation_shape):
        super().__init__(*observation_shape, 7)


class Extractor(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.space = observation_space

    def forward(self, seen):
        self.seen = seen
        return torch.cat([each.flatten(1) for each in (seen.values() if isinstance(seen, dict) else [seen])], 1)


class Square(nn.Module):
    def forward(self, values):
        return values.square()


def built(model, observation=VECTOR, action=CHOICE):
    model.build_for(Spaces.of(observation, action))
    return model


def widths(module):
    return [each.out_features for each in module.modules() if isinstance(each, nn.Linear)]


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize(
    ("observation", "arguments", "usual"),
    [
        (VECTOR, {}, [64, 64]),
        (VECTOR, {"encoder": Flat}, [7]),
        (IMAGE, TINY, [7]),
        (gym.spaces.Dict(image=IMAGE, vector=VECTOR), TINY, [7, 64, 64]),
    ],
)
def test_hidden_sizes_follow_any_encoder(algorithm, observation, arguments, usual):
    for given, expected in ((None, usual), ([64, 64], [7] * (7 in usual) + [64, 64])):
        network = built(algorithm(hidden_sizes=given, **arguments), observation).policy.network
        assert widths(getattr(network, "actor", network)) == [*expected, 2]


@pytest.mark.parametrize("shares", [True, False])
def test_actor_and_critic_have_their_own_widths(shares):
    model = PPO(hidden_sizes=[5], critic_hidden_sizes=[9, 4], share_encoder=shares, **TINY)
    network = built(model, IMAGE).policy.network
    assert (widths(network.actor), widths(network.critic)) == ([7, 5, 2], [7, 9, 4, 1])
    assert len(set(network.actor.parameters()) & set(network.critic.parameters())) == 4 * shares


def test_sac_has_separate_widths():
    model = built(SAC(hidden_sizes=[5], critic_hidden_sizes=[9, 4]), action=VECTOR)
    assert widths(model.policy) == [5, 6]
    assert [layer.bias.shape[-1] for layer in model.critic.critics.layers[::2]] == [9, 4, 1]


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize(("algorithm", "action"), [(A2C, CHOICE), (DQN, CHOICE), (SAC, VECTOR)])
def test_orthogonal_init_spares_a_users_encoder(algorithm, action, is_on):
    own = nn.Linear(3, 4)
    model = built(algorithm(encoder=own, hidden_sizes=[4], orthogonal_init=is_on), action=action)
    assert all(same_weights(each.custom, own) for each in model.modules() if isinstance(each, ObservationEncoder))
    layers = {name: weight for name, weight in model.named_parameters() if "custom" not in name}
    assert all(bool(bias.any()) != is_on for name, bias in layers.items() if name.endswith("bias"))
    hidden = next(weight for weight in layers.values() if weight.shape == (4, 4))
    assert torch.allclose(hidden @ hidden.T, 2 * torch.eye(4), atol=1e-5) == is_on


@pytest.mark.parametrize(
    ("activation", "kind", "needs_trust"),
    [
        ("leaky_relu", nn.LeakyReLU, False),
        ("ReLU", nn.ReLU, False),
        (nn.ELU, nn.ELU, False),
        ("torch.nn.Tanhshrink", nn.Tanhshrink, False),
        (partial(nn.LeakyReLU, negative_slope=0.3), nn.LeakyReLU, False),
        (Square, Square, True),
        (nn.PReLU(), nn.PReLU, True),
    ],
)
def test_an_activation_is_built_again_from_its_config(activation, kind, needs_trust):
    model = built(DQN(activation=activation))
    again = built(DQN(**(config := describe_model(model))["init_args"]))
    assert type(again.policy.network.encoder.mlp[1]) is kind
    assert repr(again.policy) == repr(model.policy)
    assert bool(foreign_code({"model": config})) == needs_trust
    assert set(dict(model.named_children())) == {"epsilon", "policy", "target"}


@pytest.mark.parametrize("activation", ["leakyrelu", torch.tanh, nn.Linear, 3])
def test_what_makes_no_activation_is_refused(activation):
    with pytest.raises(ConfigError, match="activation must be"):
        built(PPO(activation=activation))


def test_a_checkpoint_knows_its_activation_in_any_spelling():
    fit(small("a2c", activation=nn.ELU), "CartPole-v1", 5).save_checkpoint("a.ckpt")
    assert isinstance(load_policy("a.ckpt").network.actor.encoder.mlp[1], nn.ELU)
    small("a2c", activation="torch.nn.ELU").load_weights("a.ckpt")
    with pytest.raises(CheckpointError, match="learned with activation elu"):
        small("a2c", activation=nn.ReLU).load_weights("a.ckpt")


def test_weights_from_when_the_widths_did_nothing_resume_as_they_were():
    def train(ckpt_path=None, **limit):
        seed_everything(0, verbose=False)
        model, trainer = small("a2c", encoder=Flat), quiet_trainer(**limit)
        trainer.fit(model, small_data("a2c", total_steps=40), ckpt_path=ckpt_path)
        trainer.save_checkpoint("a.ckpt")
        return model

    with first_form():
        straight, _ = train(), train(max_steps=20)
    assert same_weights(train("a.ckpt"), straight)
    assert widths(load_policy("a.ckpt", trust=True).network.actor) == [7, 2]
    with pytest.raises(CheckpointError, match="Keep the saved hidden_sizes"):
        A2C.load_from_checkpoint("a.ckpt", trust=True, hidden_sizes=[5])


@pytest.mark.parametrize(("added", "expected"), [("", None), ("    weight_decay: 0.0\n", [64, 64])])
def test_the_default_widths_in_a_released_config_stay_the_default(added, expected, tmp_path):
    text = (ROOT / "tests/frozen/0.1.0/run/config.yaml").read_text()
    (path := tmp_path / "config.yaml").write_text(text.replace("    - 4\n", f"    - 64\n    - 64\n{added}"))
    assert read_config(path, "config.yaml").plain()["model"]["init_args"]["hidden_sizes"] == expected


def test_an_encoder_that_takes_the_space_gets_each_entry_in_its_shape():
    grid = gym.spaces.Box(0, 1, (4, 4, 3))
    space = gym.spaces.Dict(cars=TABLE, gear=gym.spaces.Discrete(3), grid=grid, image=IMAGE)
    policy = built(DQN(encoder=Extractor), space).policy
    policy.act(observation := space.sample())
    encoder = policy.network.encoder.custom
    assert encoder.space == gym.spaces.Dict({**space, "image": gym.spaces.Box(0, 255, (3, 8, 8), np.uint8)})
    expected = observation | {
        "gear": np.eye(3)[observation["gear"]],
        "image": observation["image"].transpose(2, 0, 1) / 255,
    }
    for key, value in expected.items():
        np.testing.assert_allclose(encoder.seen[key][0], value, atol=1e-6)
    assert list(built(DQN(encoder=Extractor), gym.spaces.Dict(cars=TABLE)).policy.network.encoder.custom.seen) == [
        "cars"
    ]
    assert built(DQN(encoder=Flat), TABLE).policy.network.encoder.custom.in_features == 15


@pytest.mark.parametrize("name", sorted(set(SMALL) - {"qmix", "wqmix"}))
def test_weight_decay_alone_shrinks_every_weight_but_the_temperature(name):
    env = bare_env(SMALL[name][2])
    model = small(name, lr=0.01, weight_decay=2.0, **{"lr_warmup_updates": 0} if name == "dreamerv3" else {})
    model.build_for(model.adapt_spaces(Spaces.of(env.observation_space, env.action_space)))
    optimizers = model.configure_optimizers()
    for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
        weight = optimizer.param_groups[0]["params"][0]
        for each in (each for group in optimizer.param_groups for each in group["params"]):
            each.data.fill_(1)
            each.grad = torch.zeros_like(each)
        optimizer.step()
        # RMSprop's first step is lr / sqrt(1 - alpha), whatever the size of the gradient.
        assert weight.flatten()[0].item() == pytest.approx(0.9 if name == "a2c" else 0.98, abs=1e-4)
    assert name != "sac" or model.log_temperature.item() == pytest.approx(1)


def test_the_entropy_bonus_follows_its_schedule():
    model = built(PPO(entropy_coef=0.4, entropy_coef_schedule="linear", value_coef=0))
    model.prepare_to_train()
    model.follow_schedules(0.75)
    batch = dict.fromkeys(("target", "value"), torch.zeros(2)) | {"valid": torch.ones(2, dtype=torch.bool)}
    loss, _ = model.combined_loss(torch.zeros(()), model.policy.network(torch.zeros(2, 3)), batch)
    assert loss.item() == pytest.approx(-0.1 * np.log(2))
    with pytest.raises(ConfigError, match="entropy_coef_schedule would do nothing"):
        built(PPO(entropy_coef_schedule="linear")).refuse_idle_arguments()


@pytest.mark.parametrize(
    ("arguments", "gap"),
    [
        ({}, 1),
        ({"tau": 0.5}, 0.5**3),
        ({"tau": 0.5, "target_update_every": 4}, 0.5**2),
        ({"target_update_every": 8}, 0),
    ],
)
def test_the_target_network_follows_softly(arguments, gap):
    class ThreeUpdates(list):
        start, end = 0, 8

        def write_back(self, batch, priority):
            pass

    model = built(DQN(**arguments))
    model.updates = {"total": lambda batch: {"td_error": None}}
    model.target.head.bias.copy_(model.policy.network.head.bias.detach() + 1)
    model.learn(ThreeUpdates(range(3)))
    assert (model.target.head.bias - model.policy.network.head.bias).tolist() == pytest.approx([gap] * 2, abs=1e-6)


def test_the_attention_example_learns(monkeypatch):
    monkeypatch.setattr("rl_lightning.make_trainer", quiet_trainer, raising=False)
    seed_everything(0, verbose=False)
    example = runpy.run_path(str(ROOT / "docs/examples/attention.py"))
    assert example["main"](total_steps=2048) > 0.8
