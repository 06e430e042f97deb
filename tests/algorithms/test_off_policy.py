"""Known answers for TD3, TQC, XQC, SAC on a Discrete action and DQN's quantiles."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rl_lightning import (
    DDPG,
    DQN,
    SAC,
    TD3,
    TQC,
    XQC,
    ConfigError,
    EnvDataModule,
    HindsightReplayBuffer,
    Spaces,
    Update,
    target_copy,
)
from rl_lightning.algorithms import td3
from rl_lightning.algorithms.requirements import algorithms_for
from rl_lightning.inspection.fitting import fitting_algorithms
from rl_lightning.networks.normalized import NormalizedMLP
from rl_lightning.policies.reward_scaling import RewardNormalizer
from tests.goals import Line
from tests.probes import UNIT, Constant, Strict
from tests.support import batches_of, fit, same_weights, small

CHOICE = spaces.Discrete(2)


def built(model, action=UNIT):
    model.build_for(Spaces.of(UNIT, action))
    return model


def answer(layer, bias):
    """Make an output layer give `bias` for any input."""
    layer.weight.data.zero_()
    layer.bias.data.copy_(torch.tensor(bias).view_as(layer.bias))


def transitions(reward=0.0, terminated=False, count=1, **columns):
    return {
        "observation": torch.randn(count, 2, 1),
        "action": torch.zeros(count, 2, 1),
        "reward": torch.full((count, 2), reward),
        "terminated": torch.tensor([[terminated, False]] * count),
        "valid": torch.ones(count, 2, dtype=bool),
    } | columns


def with_updates(model):
    for (name, loss), optimizer in zip(model.losses().items(), model.configure_optimizers(), strict=True):
        model.updates[name] = Update(name, loss, optimizer, replayable=model)
    return model


@pytest.mark.parametrize(
    "action", [CHOICE, UNIT, spaces.MultiBinary(2), spaces.Box(0, np.inf, (1,)), spaces.Tuple([CHOICE, UNIT])], ids=str
)
def test_a_refusal_names_exactly_the_algorithms_that_take_the_actions(action):
    taken = Spaces.of(UNIT, action)
    assert set(algorithms_for(taken)) == set(fitting_algorithms(taken, EnvDataModule("CartPole-v1"), 1e4, True))


def test_each_target_copy_trains_in_its_own_mode():
    class Several(DQN):
        def build(self, spaces):
            super().build(spaces)
            self.target = copy.deepcopy(self.target.encoder)
            self.calm, self.noisy = target_copy(nn.Dropout()), target_copy(nn.Dropout(), training=True)

    (model := built(Several(), CHOICE)).prepare_to_train()
    assert [each.training for each in (model.target, model.calm, model.noisy, model.policy)] == [0, 0, 1, 1]


# TD3 and DDPG.


def td3_with_known_critics(**arguments):
    """Q₁ = 2a and Q₂ = a + 3."""
    model = built(TD3(hidden_sizes=[], gamma=0.9, **arguments))
    for ensemble in (model.critic, model.target):
        answer(layer := ensemble.critics.layers[0], [0.0, 3.0])
        layer.weight.data[:, 1, 0] = torch.tensor([2.0, 1.0])
    return model


@pytest.mark.parametrize(("action", "expected"), [(0.2, 2.26), (0.9, 2.8)])
def test_td3s_target_clips_the_noise_and_then_the_action(action, expected, monkeypatch):
    model = td3_with_known_critics()
    answer(model.target_actor[1][0], [math.atanh(action)])
    monkeypatch.setattr(torch, "randn_like", partial(torch.full_like, fill_value=0.8 / 0.2))
    assert model.critic_target(transitions(reward=1.0)).item() == pytest.approx(expected)


def test_td3s_critics_sum_their_squares_and_its_actor_climbs_the_first():
    model = td3_with_known_critics()
    assert model.critic_loss(transitions(reward=1.0, terminated=True))[0].item() == 1 + 4
    model.critic.critics.layers[0].bias.data[1] = -3
    answer(model.policy.actor[1][0], [math.atanh(0.5)])
    assert model.actor_loss(transitions())[0].item() == pytest.approx(-1)


@pytest.mark.parametrize(
    ("algorithm", "round_steps", "ratio", "steps", "moves"),
    [(TD3, 1, 1, 5, 2), (TD3, 5, 1, 5, 2), (TD3, 1, 2.5, 2, 2), (DDPG, 1, 1, 5, 5)],
)
def test_the_delay_counts_updates_across_rounds(algorithm, round_steps, ratio, steps, moves, monkeypatch):
    moved = []
    monkeypatch.setattr(td3, "follow", lambda target, *_: moved.append(target))
    model = algorithm(hidden_sizes=[], warmup_steps=10, round_steps=round_steps, replay_ratio=ratio, compile=False)
    optimizers = fit(model, Strict, 10 + steps).optimizers
    assert [next(iter(each.state.values()))["step"] for each in optimizers] == [5, moves]
    assert moved == [model.target, model.target_actor] * moves


def still_policy(**arguments):
    policy = built(TD3(hidden_sizes=[], **arguments)).policy
    answer(policy.actor[1][0], [0.0])
    return policy


def test_td3_explores_by_default_and_only_within_the_bounds():
    seen = np.zeros((4000, 1), np.float32)
    assert still_policy().act_batch(seen, deterministic=False).std() == pytest.approx(0.1, rel=0.05)
    assert not still_policy().act_batch(seen).any()
    arguments = {"noise_std": 9, "warmup_steps": 0, "hidden_sizes": []}
    assert batches_of(TD3, Strict, 8, arguments)[-1]["action"].abs().max() == 1


def test_ou_noise_has_its_deviations_and_restarts_with_its_own_env():
    policy, seen = still_policy(noise_type="ou", noise_std=0.5), {"observation": torch.zeros(4000, 1)}
    memory, deviations = policy.initial_memory(4000), []
    with torch.no_grad():
        for _ in range(1500):
            _, memory = policy.decide(seen, memory, deterministic=False)
            deviations.append(memory["noise"].std().item())
        action, after = policy(seen | {"first": torch.arange(4000) == 0}, memory, deterministic=True)
    assert [deviations[99], deviations[-1]] == pytest.approx([0.465, 0.913], rel=0.04)
    assert not action.any()
    assert after["noise"][0] == 0 != memory["noise"][0]
    assert torch.equal(after["noise"][1:], memory["noise"][1:])


def test_noise_alone_does_not_tie_a_policy_to_a_number_of_envs():
    policy = still_policy(noise_type="ou")
    assert [len(policy.act_batch(np.zeros((count, 1), np.float32))) for count in (2, 3)] == [2, 3]


# TQC, and DQN's quantiles.


def tqc_with(online, target, **arguments):
    model = built(TQC(hidden_sizes=[], entropy_coef=0, gamma=1, num_quantiles=len(target[0]), **arguments))
    answer(model.critic.critics.layers[0], online)
    answer(model.target.critics.layers[0], target)
    return model


def test_tqc_drops_from_the_pooled_quantiles_for_its_target_alone():
    quantiles = [[6.0, 4.0, 5.0], [1.0, 3.0, 2.0]]
    model = tqc_with(quantiles, quantiles, dropped_quantiles=1)
    assert model.critic_target(transitions()).tolist() == [[1, 2, 3, 4]]
    assert model.critic_target(transitions(reward=7.0, terminated=True)).tolist() == [[7] * 4]
    assert model.actor_loss(transitions())[0].item() == -3.5


def test_tqc_averages_the_quantile_loss():
    model = tqc_with([[0.0, 1.0]] * 2, [[0.5, 3.0]] * 2, dropped_quantiles=0)
    assert model.critic_loss(transitions())[0].item() == 0.453125


def test_tqc_must_keep_a_quantile():
    with pytest.raises(ConfigError, match="would leave none of the 5"):
        TQC(num_quantiles=5, dropped_quantiles=5)


@pytest.mark.parametrize("mask", [None, [True, False]])
def test_dqn_learns_the_quantiles_of_the_legal_action_with_the_best_mean(mask):
    model = built(DQN(hidden_sizes=[], gamma=1, num_quantiles=2), CHOICE)
    answer(model.policy.network.head, [0.0, 1.0, 4.0, 8.0])
    answer(model.target.head, [0.5, 3.0, *([9.0, 9.0] if mask else [-9.0, 9.0])])
    loss, metrics = model.loss(transitions(**{"action_mask": torch.tensor([[mask] * 2])} if mask else {}))
    assert (loss.item(), metrics["td_error"].item()) == (0.90625, 1.75 - 0.5)
    assert model.policy.action_values_of([0.0]).tolist() == [0.5, 6]


# SAC on a Discrete action.


def test_the_soft_value_is_an_exact_expectation_of_each_actions_minimum():
    model = built(SAC(hidden_sizes=[], entropy_coef=0.5, gamma=1), CHOICE)
    answer(model.policy.actor[1][0], [math.log(0.25), math.log(0.75)])
    answer(model.target.critics.layers[0], [[1.0, 9.0], [9.0, 2.0]])
    assert model.critic_target(transitions()).item() == pytest.approx(2.0312, abs=1e-4)


def test_a_bandits_policy_becomes_the_softmax_of_its_payoffs():
    class Bandit(Constant):
        def step(self, action):
            return np.ones(1, np.float32), 1.0 + action, True, False, {}

    model = SAC(hidden_sizes=[], entropy_coef=0.5, lr=0.1, lr_schedule="linear", batch_size=16, warmup_steps=20)
    fit(model, Bandit, 250)
    assert model.policy.probabilities_of([1.0]) == pytest.approx([0.119, 0.881], abs=0.005)


@pytest.mark.parametrize(("legal", "wanted"), [([1], 0), ([0], 0), ([1, 3], 0.89 * math.log(3) / 2)])
def test_the_target_entropy_follows_each_rows_legal_actions(legal, wanted):
    model = built(SAC(hidden_sizes=[4], orthogonal_init=True), spaces.Discrete(5))
    mask = (torch.arange(5) < torch.tensor(legal)[:, None, None]).expand(-1, 2, -1)
    batch = transitions(count=len(legal), action_mask=mask)
    assert model.wanted_entropy({"action_mask": mask[:, 0]}).item() == pytest.approx(wanted)
    loss, metrics = model.actor_loss(batch)
    (loss + model.critic_loss(batch)[0]).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)
    if legal != [0]:
        assert metrics["train/entropy"].item() == pytest.approx(wanted / 0.89, abs=1e-3)
        assert model.log_temperature.grad.item() == pytest.approx(0.11 * wanted / 0.89, abs=1e-3)


# XQC.


@pytest.mark.parametrize(
    ("reward", "terminated", "expected"),
    [(0.25, False, {1.1: 0.5, 1.2: 0.5}), (0.3, True, {0.3: 1}), (7.0, True, {5: 1})],
)
def test_xqc_moves_the_whole_distribution_of_the_lower_critic(reward, terminated, expected):
    model = built(XQC(hidden_sizes=[4], entropy_coef=0, gamma=0.9))
    atoms, batch = model.critic.atoms, transitions(reward, terminated, count=3)
    # One target critic is sure of 1, and the other is torn between 0 and 4.
    answer(model.target.critics.layers[-1], [[99.0 * (at in sure) for at in range(101)] for sure in ([50, 90], [60])])
    target = model.critic_target(batch)
    wanted = sum(share * ((atoms - value).abs() < 0.01) for value, share in expected.items())
    torch.testing.assert_close(target.chances, wanted.float().expand(3, -1), atol=1e-4, rtol=0)
    assert target.clipped_share.item() == pytest.approx(float(reward > 5))
    answer(model.critic.critics.layers[-1], [0.0] * 202)
    assert model.critic_loss(batch)[0].item() == pytest.approx(2 * 4.615, abs=1e-3)


def test_the_normalised_mlp_is_torchs_batch_normalisation():
    ours, inputs = NormalizedMLP(2, 3, [5], "relu", 4), 3 + 2 * torch.randn(2000, 3)
    for weight in ours.parameters():
        weight.data.normal_()
    ours.project()
    first, second = (nn.BatchNorm1d(size, eps=1e-3, momentum=0.01) for size in (3, 5))
    first.weight.data, second.weight.data = ours.scales[1, 0].split([3, 5])
    (hidden, second.bias.data), (output, bias) = ((layer.weight[1], layer.bias[1, 0]) for layer in ours.layers)
    for by_batch in (True, False):
        expected = second.train(by_batch)(first.train(by_batch)(inputs) @ hidden).relu() @ output + bias
        torch.testing.assert_close(ours(inputs, by_batch)[1], expected, atol=1e-3, rtol=1e-3)
        ours.finish_update()


def test_each_of_xqcs_passes_uses_its_own_statistics_and_weights_keep_unit_length():
    model, batch = with_updates(built(XQC(hidden_sizes=[4, 4], lr=0.1))), transitions(count=16)
    critics, actor, target = model.critic.critics, model.policy.actor.mlp, model.target.critics
    target.running.fill_(math.nan)
    for name, moved, still in (("critic", critics, actor), ("actor", actor, critics)):
        before, running = copy.deepcopy(still), moved.running.clone()
        model.take_step(name, batch)
        model.policy.act([0.5], deterministic=False)
        assert same_weights(still, before)
        # The critics see s and s′ as one batch, and the actor only s.
        seen = batch["observation"][:, : 2 if name == "critic" else 1]
        torch.testing.assert_close(moved.running[0, 0, 0, 0], running[0, 0, 0, 0].lerp(seen.mean(), 0.01))
        for layer in (*critics.layers, *actor.layers):
            lengths = layer.weight.norm(dim=1)
            torch.testing.assert_close(lengths, torch.ones_like(lengths))
    expected = [own.lerp(online, 0.005) for own, online in zip(target.parameters(), critics.parameters(), strict=True)]
    model.move_targets(False)
    torch.testing.assert_close(list(target.parameters()), expected)
    seen = np.float32(np.random.default_rng(0).normal(size=(5, 1)))
    assert model.policy.act_batch(seen)[3] == pytest.approx(model.policy.act(seen[3]), abs=1e-6)


@pytest.mark.parametrize("unit", [1, 1000])
@pytest.mark.parametrize(("bound_returns", "divisor"), [(False, np.std([1, 1.9])), (True, 10 / 5)])
def test_xqc_scales_rewards_by_the_return_as_it_samples_them(bound_returns, divisor, unit):
    class Paying(Constant):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, unit * reward, *rest

    arguments = {"hidden_sizes": [], "gamma": 0.9, "warmup_steps": 99, "bound_returns": bound_returns}
    batch = batches_of(XQC, partial(Paying, length=2, continuous=True), 100, arguments)[-1]
    assert batch["reward"][:, 0].numpy() == pytest.approx(1 / divisor, rel=1e-3)


def test_only_a_termination_ends_the_return_that_must_fit():
    normalizer, ends = RewardNormalizer(1, gamma=lambda: 1.0, limit=0.5), np.arange(6) == 3
    flags = {"valid": np.ones(6, bool), "first": np.ones(6, bool), "terminated": ends}
    normalizer.update(flags | {"env": np.zeros(6, int), "reward": -np.ones(6)})
    assert normalizer.divisor == 4 / 0.5


@pytest.mark.parametrize(
    ("name", "arguments", "action"),
    [
        ("sac", {"target_entropy": 0.1}, CHOICE),
        ("tqc", {"target_entropy_scale": 0.5}, UNIT),
        ("td3", {"noise_type": "ou", "noise_std": 0}, UNIT),
        ("ddpg", {"target_noise_clip": 0.1}, UNIT),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(name, arguments, action):
    with pytest.raises(ConfigError, match=f"^{next(iter(arguments))} would do nothing"):
        built(small(name, **arguments), action).refuse_idle_arguments()


def test_xqc_gives_a_relabelled_reward_its_size_before_the_env_has_paid_any():
    class Sparse(Line):
        def compute_reward(self, achieved, desired, info):
            return 1 + super().compute_reward(achieved, desired, info)

    arguments = {"hidden_sizes": [8], "warmup_steps": 16, "batch_size": 32}
    batches = batches_of(XQC, lambda: Sparse(continuous=True), 24, arguments, buffer=HindsightReplayBuffer())
    assert batches[-1]["reward"].max() == 1


def test_hindsight_refuses_actions_that_are_offsets_from_the_goal():
    relative = {"origin": "desired_goal", "action_limit": 1}
    with pytest.raises(ConfigError, match="offset from the goal"):
        fit(small("sac"), lambda: Line(continuous=True), 24, buffer=HindsightReplayBuffer(), relative=relative)


def test_hindsight_refuses_a_network_that_cannot_see_the_goal():
    model = small("sac", actor_observations=["observation"])
    with pytest.raises(ConfigError, match="add desired_goal to actor_observations"):
        fit(model, lambda: Line(continuous=True), 24, buffer=HindsightReplayBuffer())


def test_xqc_fine_tunes_in_the_units_that_its_critics_learned_in():
    fit(first := small("xqc"), "Pendulum-v1", 100).save_checkpoint("first.ckpt")
    (second := small("xqc")).load_weights("first.ckpt")
    fit(second, "Pendulum-v1", 30)
    assert second.policy.reward_unit.deviation == first.policy.reward_unit.deviation > 10
