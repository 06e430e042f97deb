from dataclasses import replace

import gymnasium as gym
import mlflow
import numpy as np
import pytest
import torch

from rl_lightning import PPO, CheckpointError, ConfigError, export_onnx, load_policy, log_policy, make_policy
from rl_lightning.envs.spaces import Spaces
from tests.support import quiet_trainer, same_weights, small, small_data

GROUPS = {"actor_observations": ["body"], "critic_observations": ["body.speed", "secret"]}


def box(size):
    return gym.spaces.Box(-9, 9, (size,))


class Privileged(gym.Env):
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, knows_secret=True):
        secret = {"secret": box(4)} if knows_secret else {}
        self.observation_space = gym.spaces.Dict(body=gym.spaces.Dict(angle=box(2), speed=box(1)), **secret)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), float(action[0]), False, self.time == 5, {}


def data(**arguments):
    return small_data("ppo", **{"env": Privileged, "total_steps": 32, "normalize_observations": True} | arguments)


def trained(model, **arguments):
    trainer = quiet_trainer()
    trainer.fit(model, data(**arguments))
    trainer.save_checkpoint("groups.ckpt")
    return load_policy("groups.ckpt", trust=True)


def spaces_of(*keys, is_simulator=True):
    observed = gym.spaces.Dict({key: box(2) for key in keys})
    return replace(Spaces.of(observed, box(1)), is_simulator=is_simulator)


@pytest.mark.parametrize(
    ("name", "arguments", "stack"), [("ppo", {"recurrent": True}, 2), ("a2c", {}, 1), ("sac", {}, 1)]
)
def test_the_privileged_group_moves_the_value_and_never_the_action(name, arguments, stack):
    model = small(name, **GROUPS, **arguments)
    policy, seen = trained(model, frame_stack=stack), Privileged().reset(seed=1)[0]
    other = seen | {"secret": -seen["secret"]}

    def acted(observation):
        policy.reset()
        return [policy.act(observation)[0] for _ in range(3)]

    def value(observation):
        if name != "sac":
            return policy.value_of(observation)
        columns = policy.prepare(
            policy._read(observation)[0] | {"observation.secret": torch.tensor(observation["secret"][None])}
        )
        return model.critic(columns, torch.zeros(1, 1)).sum().item()

    assert acted(seen) == acted(other) == acted({"body": seen["body"]}) == acted(seen | {"secret": np.full(4, np.nan)})
    assert value(seen) != value(other)
    assert value(seen) == value(seen | {"body": seen["body"] | {"angle": np.zeros(2, np.float32)}})
    assert np.isfinite(policy.log_prob_of({"body": seen["body"]}, np.zeros(1)))
    if stack > 1:
        names = export_onnx(policy, "policy.onnx")
        assert "observation.body.angle" in names
        assert not any("secret" in each for each in names)


def test_a_served_policy_takes_the_actors_key_alone_or_among_others(database, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    policy, angle = trained(small("a2c", actor_observations=["body.angle"]), total_steps=0), np.float32([[1, 2]])
    served, named = mlflow.pyfunc.load_model(log_policy("groups.ckpt")), {"observation.body.angle": angle}
    for given in (angle, named, named | {"observation.secret": np.zeros((1, 4), np.float32)}):
        np.testing.assert_allclose(served.predict(given)[0], policy.act({"body": {"angle": angle[0]}}), atol=1e-6)


def test_the_checkpoint_keeps_its_groups_and_is_tested_without_the_critics():
    blind = {"eval_env_kwargs": {"knows_secret": False}}
    trained(small("ppo", **GROUPS), val_every=16, **blind)
    assert (
        quiet_trainer().test(small("ppo", **GROUPS), data(**blind), "groups.ckpt", verbose=False)[0]["test/length"] == 5
    )
    models = small("ppo", **GROUPS), small("ppo")
    for model in models:
        quiet_trainer().fit(model, data(total_steps=48), ckpt_path="groups.ckpt")
    assert same_weights(*models)
    with pytest.raises(CheckpointError, match=r"critic learned from .*speed, .*secret"):
        small("ppo", critic_observations=["secret"]).load_weights("groups.ckpt")
    with pytest.raises(ConfigError, match="critic_observations names 'secret'"):
        quiet_trainer().fit(small("ppo", **GROUPS), data(env_kwargs={"knows_secret": False}))


@pytest.mark.parametrize(
    ("spaces", "groups"),
    [
        (spaces_of("policy", "critic"), (("policy",), ("critic",))),
        (spaces_of("actor", "critic"), (("actor",), ("critic",))),
        (spaces_of("state", "privileged_state"), (("state",), ("privileged_state",))),
        (spaces_of("policy", "teacher"), (("policy",), ())),
        (spaces_of("state", "rgb"), ((), ())),
        (spaces_of("policy", "critic", is_simulator=False), ((), ())),
    ],
)
def test_a_simulators_usual_names_are_the_default(spaces, groups):
    chosen = Spaces.rebuild(PPO().adapt_spaces(spaces).describe())
    assert (chosen.actor_keys, chosen.critic_keys) == groups


def test_an_actor_on_images_shares_nothing_with_a_critic_on_state():
    observed = gym.spaces.Tuple([gym.spaces.Box(0, 255, (3, 8, 8), np.uint8), box(3)])
    model = PPO(actor_observations=["0"], critic_observations=["1"], encoder="impala")
    model.build_for(model.adapt_spaces(Spaces.of(observed, box(1))))
    actor, critic = model.policy.network.actor, model.policy.network.critic
    assert not {*actor.parameters()} & {*critic.parameters()}
    assert (len(actor.encoder.mlp), critic.encoder.mlp[0].in_features) == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"actor_observations": []}, "at least one key"),
        ({"critic_observations": "secret"}, "must list"),
        ({"actor_observations": ["bodi"]}, "names 'bodi'.*body"),
        (GROUPS | {"share_encoder": True}, "share_encoder would do nothing"),
        (GROUPS | {"encoder": "conv"}, "neither group has one"),
        ({"env": "CartPole-v1", "actor_observations": ["body"]}, "It has: no keys"),
        ({"env": "tests.probes:small_hunt", "actor_observations": ["own"]}, "for one agent"),
    ],
)
def test_groups_that_cannot_work_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        make_policy("ppo", **{"env": Privileged} | arguments)
