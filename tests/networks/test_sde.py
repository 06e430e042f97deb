"""State-dependent exploration."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_lightning import ConfigError, make_policy
from rl_lightning.networks.sde import StateDependentHead, sde_shapes
from rl_lightning.shipping.flat import FlatPolicy
from tests.probes import UNIT, Strict
from tests.support import fit, small

STATE = np.float32([0.6, 0.8, 1.0])


def test_features_of_3_and_4_with_deviations_of_a_tenth_give_a_half():
    head, count = StateDependentHead(2, 1, [], "relu", period=1, initial_std=0.1), 20_000
    gaussian = head(torch.tensor([3.0, 4.0]).expand(count, 2))
    assert gaussian.std[0].item() == pytest.approx(0.5, abs=1e-5)
    density = torch.distributions.Normal(gaussian.mean[0], 0.5).log_prob(torch.ones(1))
    assert gaussian.log_prob(torch.ones(1))[0].item() == pytest.approx(density.item(), abs=1e-3)
    assert gaussian.sample().std().item() == pytest.approx(0.5, rel=0.02)
    gaussian.hold({name: torch.zeros(count, *shape) for name, shape in sde_shapes(head).items()})
    assert gaussian.sample().std().item() == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize(("squashed", "start"), [(True, -3), (False, 0)])
def test_only_for_sac_is_the_mean_clipped_and_do_the_features_learn_from_the_noise(squashed, start):
    head, features = StateDependentHead(2, 1, [], "relu", 1, squashed=squashed), torch.ones(2, requires_grad=True)
    head.mlp[0].bias.data.fill_(9)
    gaussian = head(features)
    (gaussian.sample() - gaussian.mean).sum().backward()
    assert head.log_std.tolist() == [[start]] * 2
    assert head.log_std.grad.all()
    assert (gaussian.mean.item() == 2, features.grad.any()) == (squashed, squashed)


@pytest.mark.parametrize("name", ["sac", "tqc", "ppo", "a2c"])
def test_each_env_keeps_its_own_noise_for_the_period_or_until_its_episode_ends(name):
    policy = make_policy(name, "Pendulum-v1", hidden_sizes=[16], sde_period=3, initial_std=0.02)
    states = np.stack([STATE] * 2)
    actions = [policy.act_batch(states, deterministic=False, first=[False, time == 4]) for time in range(8)]
    first, second = np.array(actions)[..., 0].T
    assert (np.diff(first) != 0).tolist() == [False, False, True, False, False, True, False]
    assert (np.diff(second) != 0).tolist() == [False, False, True, True, False, False, True]
    assert (first != second).all()
    best = policy.act_batch(states)
    policy.reset()
    assert best[0] == best[1] == pytest.approx(policy.act(STATE), abs=1e-6)
    assert list(FlatPolicy(policy).blank_inputs(1)) == ["observation"]


def test_a_recurrent_ppo_explores_the_continuous_part_of_a_hybrid_action():
    model = small("ppo", sde_period=4, recurrent=True)
    actions = gym.spaces.Tuple([gym.spaces.Discrete(2), UNIT])
    fit(model, lambda: Strict(action_space=actions), 32, num_envs=2)
    assert model.policy.memory_shapes() == {"state": (128,), "sde_weights": (72, 1), "sde_steps_left": (1, 1)}
    assert model.policy.network.actor.head.continuous.log_std.any()


@pytest.mark.parametrize(
    ("name", "arguments", "env", "words"),
    [
        ("ppo", {"sde_period": 4}, "CartPole-v1", "sde_period.* with no continuous action"),
        ("ppo", {"sde_period": 4, "std_mode": "fixed"}, "Pendulum-v1", "std_mode.* with sde_period"),
        ("sac", {"sde_period": 4}, "CartPole-v1", "sde_period.* for a Discrete action"),
        ("sac", {"initial_std": 0.1}, "Pendulum-v1", "initial_std.* without sde_period"),
        ("xqc", {"sde_period": 4}, "Pendulum-v1", "XQC has no state-dependent exploration"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(name, arguments, env, words):
    with pytest.raises(ConfigError, match=words):
        fit(small(name, **arguments), env, 32)
