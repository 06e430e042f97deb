"""Teams really learn, on games whose answers are known."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from rl_lightning import PPO, QMIX, WQMIX
from rl_lightning.objectives.returns import lambda_return
from tests.support import batches_of, fit, score, small

UNIFORM = {"epsilon_end": 1.0, "warmup_steps": 64, "round_steps": 16, "replay_ratio": 0.25, "batch_size": 128}
# With a higher rate or no entropy bonus, a third of the seeds settle on one side for good.
EXPLORING = {"recurrent": True, "recurrent_size": 16, "lr": 3e-3, "entropy_coef": 0.03, "rollout_steps": 8, "epochs": 4}
QUICK = UNIFORM | {
    "hidden_sizes": [16],
    "optimizer": "adam",
    "lr": 1e-2,
    "lr_schedule": "linear",
    "target_update_every": 32,
}


class Relay(ParallelEnv):
    """Only `left` is shown a side, at the first step. At the second, 1 is paid if it names it and `right` plays 1."""

    possible_agents = ("left", "right")

    def __init__(self, endless=False):
        self.endless = endless

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.float32([0, 0] if self.endless else [self.side, self.time])

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.side = list(self.possible_agents), 0, np.random.default_rng(seed).integers(2)
        return {"left": [0 if self.endless else 2 * self.side - 1], "right": [0]}, {"left": {}, "right": {}}

    def step(self, actions):
        self.time += 1
        over = self.time == 2
        reward = self.endless or (over and actions == {"left": self.side, "right": 1})
        self.agents = [] if over else self.agents
        values = [0], reward / 2, over and not self.endless, over and self.endless, {}
        return tuple(dict.fromkeys(self.possible_agents, value) for value in values)


def first_step_values(model):
    """Q_tot of every joint action in the matrix game."""
    columns = {"observation.own": torch.ones(9, 2, 1), "observation.agent": torch.arange(2).expand(9, 2)}
    actions = torch.cartesian_prod(torch.arange(3), torch.arange(3))
    return model.online(columns | {"global_state": torch.ones(9, 1)}, action=actions).total_q


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(("weighting", "elsewhere"), [("optimistic", -12 * 0.1 / 1.1), ("central", -6)])
def test_both_weightings_find_the_payoff_of_eight(weighting, elsewhere, seed):
    torch.manual_seed(seed)
    model = WQMIX(weighting=weighting, star_size=32, **QUICK)
    assert score(fit(model, "matrix-game", 3200, num_envs=16, test_episodes=1, seed=seed)) == 8
    best, *rest = first_step_values(model).tolist()
    assert best == pytest.approx(8, abs=0.5)
    assert rest == pytest.approx([elsewhere] * 8, abs=1.2)


def test_a_sum_cannot_represent_that_game():
    model = QMIX(mixer="vdn", **QUICK)
    assert score(fit(model, "matrix-game", 1600, num_envs=16, test_episodes=1)) == 0


@pytest.mark.parametrize(
    "model",
    [
        partial(QMIX, **QUICK),
        partial(QMIX, mixer="vdn", double=False, td_lambda=0.6, **QUICK),
        partial(WQMIX, star_size=16, **QUICK),
        partial(PPO, **EXPLORING),
        partial(PPO, central_critic=True, **EXPLORING),
    ],
    ids=["qmix", "vdn", "wqmix", "ippo", "mappo"],
)
def test_agents_remember_and_play_different_parts(model):
    assert score(fit(model(), Relay, 1600, num_envs=8, test_episodes=20)) == 1


@pytest.mark.parametrize("model", [QMIX, partial(WQMIX, star_size=16)])
def test_team_values_bootstrap_through_truncation(model):
    model = model(gamma=0.9, **QUICK | {"batch_size": 8, "target_update_every": 16, "replay_ratio": 0.5, "lr": 0.02})
    # Actions are random, so the agents could tell the steps apart by them, but not the mixer's state.
    trainer = fit(model, partial(Relay, endless=True), 1600, num_envs=8)
    assert trainer.callback_metrics["train/q"] == pytest.approx(10, abs=1.5)


def test_a_central_critic_learns_standardised_targets_that_stand_for_the_true_values():
    model = PPO(central_critic=True, gamma=0.9, lr=1e-2, rollout_steps=8, batch_size=128, epochs=4, hidden_sizes=[8])
    learn, values = model.with_advantages, []

    def with_advantages(rollout):
        decisions = learn(rollout)
        values.append([decisions["target"].mean(), model.value_scale.restore(decisions["target"]).mean()])
        return decisions

    model.with_advantages = with_advantages
    fit(model, partial(Relay, endless=True), 3200, num_envs=8)
    standardised, true = values[-1]
    assert (abs(standardised) < 1.5, true) == (True, pytest.approx(10, abs=0.5))


def test_acting_and_learning_compute_the_same_utilities():
    """With no exploration, the replayed greedy actions are those that were taken."""
    model, agreements = small("qmix", epsilon_start=0, epsilon_end=0, warmup_steps=0, hidden_sizes=[32]), []

    def learn(round):
        for batch in round:
            greedy = model.online(model.with_previous_actions(batch)).greedy_action
            agreements.append((greedy == batch["action"][..., 0])[batch["valid"][..., None] & batch["alive"]])

    model.learn = learn
    fit(model, "tests.probes:small_hunt", 200, num_envs=2, frame_stack=2)
    assert len(agreements) > 40
    assert torch.cat(agreements).all()


def test_batches_are_padded_to_their_longest_episode_and_padding_costs_nothing():
    arguments = {"warmup_steps": 600, "replay_ratio": 0.1, "batch_size": 3}
    hunt = {"size": 2, "predators": 2, "prey": 1}
    batches = batches_of(QMIX, "predator-prey", 700, arguments, env_kwargs=hunt)
    assert all(batch["valid"].sum(1).max() + 1 == batch["valid"].shape[1] for batch in batches)
    model, batch = QMIX(td_lambda=0.5), batches[0]
    fit(model, "predator-prey", 0, env_kwargs=hunt)
    longer = {name: torch.cat([column, column[:, -1:]], 1) for name, column in batch.items()}
    torch.testing.assert_close(model.loss(longer)[0], model.loss(batch)[0])


def test_lambda_returns_lie_between_one_step_and_the_whole_episode():
    reward, value = torch.tensor([[1.0, 2, 0]]), torch.tensor([[9.0, 4, 100]])
    terminated, valid = torch.tensor([[False, True, False]]), torch.tensor([[True, True, False]])
    first = [lambda_return(reward, value, terminated, valid, 0.5, weight)[0, 0].item() for weight in (0, 0.5, 1)]
    assert first == [3, 2.5, 2]
