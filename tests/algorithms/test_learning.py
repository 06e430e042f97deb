"""Each algorithm really learns, on probes whose answers are known."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import A2C, DQN, PPO, SAC, TD3, TQC, XQC, PrioritizedReplayBuffer, ReplayBuffer, ReservoirReplayBuffer
from rl_lightning.envs.actions import ActionCodec
from tests.probes import Constant, Masked, Mimic, Putt, Recall, Strict
from tests.support import fit, score

ONE = {"observation": torch.ones(1, 1)}
CRITICS = {"lr": 1e-2, "tau": 0.3, "batch_size": 32, "hidden_sizes": [16], "replay_ratio": 0.25}
QUICK = {
    "a2c": partial(A2C, lr=5e-3, rollout_steps=4, hidden_sizes=[16]),
    "ppo": partial(PPO, lr=1e-2, rollout_steps=16, batch_size=64, epochs=3, hidden_sizes=[16]),
    "dqn": partial(DQN, lr=1e-2, target_update_every=16, hidden_sizes=[16], epsilon_end=0.5),
    "sac": partial(SAC, **CRITICS),
    "td3": partial(TD3, **CRITICS),
    "tqc": partial(TQC, **CRITICS, num_quantiles=5, dropped_quantiles=1),
    "xqc": partial(XQC, **CRITICS, warmup_steps=100),
}


def value_of(model):
    if isinstance(model, DQN):
        return model.policy.network(ONE).mean().item()
    if isinstance(model, SAC | TD3):
        return model.critic(ONE, torch.zeros(1, 1)).mean().item() * model.policy.reward_unit.of_values()
    return model.policy.network.compute_critic(ONE).value.item()


BOOTSTRAPPING = {
    "a2c": ("a2c", {"lr": 2e-2}, False),
    "ppo": ("ppo", {"lr": 3e-2, "rollout_steps": 4}, False),
    "dqn": ("dqn", {"n_step": 4}, False),
    "quantiles": ("dqn", {"n_step": 4, "num_quantiles": 3}, False),
    "sac": ("sac", {"entropy_coef": 0}, True),
    "discrete-sac": ("sac", {"entropy_coef": 0}, False),
    "td3": ("td3", {"tau": 0.8}, True),
    "tqc": ("tqc", {"entropy_coef": 0, "n_step": 4}, True),
    "xqc": ("xqc", {"entropy_coef": 0, "n_step": 4, "lr": 0.1}, True),
}


@pytest.mark.parametrize(
    ("case", "ending"),
    [*product(BOOTSTRAPPING, ["truncated"]), *product(["a2c", "ppo", "dqn", "sac"], ["both"]), ("ppo", "terminated")],
)
def test_values_bootstrap_through_truncation_only(case, ending):
    name, arguments, continuous = BOOTSTRAPPING[case]
    model = QUICK[name](gamma=0.9, lr_schedule="linear", **arguments)
    fit(model, partial(Constant, ending=ending, continuous=continuous), 1200, num_envs=4)
    if ending == "truncated":
        assert value_of(model) == pytest.approx(10, abs=0.5)
    else:
        assert 2 < value_of(model) < 4.5


@pytest.mark.parametrize("name", ["a2c", "ppo"])
@pytest.mark.parametrize("actions", Mimic.ACTIONS)
def test_on_policy_algorithms_learn_every_kind_of_action(name, actions):
    model = QUICK[name](
        lr_schedule="linear", initial_std=0.4 if ActionCodec(Mimic(actions).action_space).num_continuous else None
    )
    assert score(fit(model, partial(Mimic, actions), 3200, num_envs=8)) > 0.85


def test_hybrid_actions_solve_a_task_that_no_fixed_sequence_does():
    """Three strokes that ignore the ball can hole it from at most 30% of its starts."""
    model = QUICK["ppo"](lr_schedule="linear", initial_std=0.5, gamma=0.5)
    score(fit(model, Putt, 6400, num_envs=8, test_episodes=100, num_eval_envs=10))
    assert np.mean([episode["success"] for episode in model.episodes]) > 0.9


@pytest.mark.parametrize(
    ("arguments", "buffer"),
    [
        ({}, ReplayBuffer),
        ({"double": True, "dueling": True, "n_step": 3}, PrioritizedReplayBuffer),
        ({}, ReservoirReplayBuffer),
    ],
)
def test_dqn_learns_from_every_buffer(arguments, buffer):
    assert score(fit(QUICK["dqn"](**arguments), Mimic, 400, buffer=buffer(200))) == 1


def test_sac_learns_within_shifted_bounds_and_tunes_its_temperature():
    trainer = fit(QUICK["sac"](initial_entropy_coef=0.1, replay_ratio=0.5), partial(Mimic, "box"), 900)
    assert trainer.callback_metrics["train/entropy"] == pytest.approx(-1, abs=0.5)
    assert score(trainer) > 0.85


@pytest.mark.parametrize("name", ["td3", "tqc", "xqc"])
def test_the_other_critics_learn_from_prioritised_replay(name):
    model = QUICK[name](lr_schedule="linear", replay_ratio=1, **{"initial_entropy_coef": 0.01} if name == "tqc" else {})
    assert score(fit(model, partial(Mimic, "box"), 900, num_envs=4, buffer=PrioritizedReplayBuffer(900))) > 0.85


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_learning_from_images(name):
    model = QUICK[name](lr=3e-3, channels=[4], image_features=16)
    assert score(fit(model, partial(Mimic, image=True), 800, num_envs=4)) == 1


@pytest.mark.parametrize(("name", "shared"), [("ppo", True), ("ppo", False), ("a2c", False)])
def test_a_gru_solves_a_masked_memory_task(name, shared):
    model = QUICK[name](recurrent=True, recurrent_size=16, share_encoder=shared)
    assert score(fit(model, Recall, 4000, num_envs=8)) == 1


def test_the_memory_task_needs_memory_or_stacked_frames():
    assert score(fit(QUICK["ppo"](), Recall, 3000, num_envs=8)) < 0.65
    assert score(fit(QUICK["ppo"](), Recall, 3000, num_envs=8, frame_stack=3)) == 1
    assert score(fit(QUICK["dqn"](), Recall, 800, num_envs=4, frame_stack=3)) == 1


@pytest.mark.parametrize(
    ("name", "source"), [*product(["a2c", "ppo", "dqn"], ["observation", "info", "method"]), ("sac", "info")]
)
def test_no_illegal_action_in_warm_up_exploration_or_test(name, source):
    model = QUICK[name](**{"epsilon_end": 1.0} if name == "dqn" else {})
    # The best of two random choices among 0 to 4 averages 3, and a random one 2.
    assert score(fit(model, partial(Masked, source), 1200, num_envs=4)) > 4 * 2.6


def dqn_with_values(online, target, **arguments):
    model = DQN(hidden_sizes=[], gamma=0.5, **arguments)
    fit(model, partial(Strict, action_space=spaces.Discrete(len(online))), 0)
    for network, values in ((model.policy.network, online), (model.target, target)):
        network.head.weight.data.zero_()
        network.head.bias.data.copy_(torch.tensor(values))
    return model


def transition(**columns):
    flags = {"terminated": torch.tensor([[False, False]]), "valid": torch.tensor([[True, True]])}
    zeros = {"observation": torch.zeros(1, 2, 1), "action": torch.zeros(1, 2, 1), "reward": torch.zeros(1, 2)}
    return zeros | flags | columns


@pytest.mark.parametrize("double", [False, True])
def test_dqn_bootstraps_from_legal_actions_only(double):
    model = dqn_with_values([0.0, -5.0], [100.0, 1.0], double=double)
    _, metrics = model.loss(transition(action_mask=torch.tensor([[[1, 1], [0, 1]]])))
    assert metrics["td_error"].item() == 0.5 * 1


@pytest.mark.parametrize(("double", "expected"), [(False, 50), (True, 0.5)])
def test_double_dqn_lets_the_online_network_choose(double, expected):
    _, metrics = dqn_with_values([0.0, 5.0], [100.0, 1.0], double=double).loss(transition())
    assert metrics["td_error"].item() == expected


def test_importance_weights_scale_the_loss():
    model = dqn_with_values([0.0, 0.0], [6.0, 6.0])
    assert model.loss(transition())[0].item() == 2.5
    assert model.loss(transition(weight=torch.tensor([0.2])))[0].item() == pytest.approx(0.5)


def test_priorities_are_written_back():
    class Jackpot(Constant):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 50.0 * (self.np_random.random() < 0.05), *rest

    buffer = PrioritizedReplayBuffer(2000, alpha=1.0)
    fit(DQN(gamma=0, replay_ratio=0.5, hidden_sizes=[8]), Jackpot, 600, buffer=buffer, normalize_rewards=False)
    assert np.mean(buffer.sample(1000)["reward"][:, 0] > 0) > 0.5


@pytest.mark.parametrize("num_envs", [1, 3, 16])
@pytest.mark.parametrize(("ratio", "updates"), [(0.1, 14), (1.5, 216)])
def test_the_replay_ratio_holds_for_any_number_of_envs(num_envs, ratio, updates):
    model = DQN(replay_ratio=ratio, warmup_steps=48, hidden_sizes=[4], batch_size=2)
    trainer = fit(model, "CartPole-v1", 192, num_envs=num_envs)
    assert {state["step"].item() for state in trainer.optimizers[0].state.values()} == {updates}


@pytest.mark.parametrize(("target_kl", "updates"), [(None, 12), (1e-9, 1)])
def test_ppo_stops_a_rollout_once_the_policy_has_moved_too_far(target_kl, updates):
    trainer = fit(PPO(lr=0.1, rollout_steps=32, batch_size=8, epochs=3, target_kl=target_kl), "CartPole-v1", 32)
    assert {state["step"].item() for state in trainer.optimizers[0].state.values()} == {updates}


@pytest.mark.parametrize("shared", [True, False])
def test_ppo_starts_each_rollout_at_ratio_one(shared):
    """Acting and learning agree on stacked frames, running statistics, masks and memory."""
    ratios = []

    class Watching(PPO):
        def loss(self, batch):
            ratios.append(self.unroll(batch).distribution.log_probs(batch["action"]) - batch["log_probs"])
            return super().loss(batch)

    model = Watching(
        lr=0.05, rollout_steps=16, batch_size=48, epochs=1, recurrent=True, sequence_length=8, share_encoder=shared
    )
    fit(model, "CartPole-v1", 48 * 5, num_envs=3, frame_stack=2)
    assert len(ratios) == 5
    assert torch.stack(ratios).abs().max() < 1e-5


def test_a_target_network_never_drops_out():
    model = DQN(encoder=torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Dropout()), warmup_steps=16)
    fit(model, Constant, 20, val_every=8, val_episodes=1)
    assert torch.equal(model.target(ONE), model.target(ONE))
    assert not torch.equal(model.policy.network(ONE), model.policy.network(ONE))
