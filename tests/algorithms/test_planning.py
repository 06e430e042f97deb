from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import TDMPC2, ConfigError, make_policy
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.latent_models import LatentModel, SimNorm, two_of
from rl_lightning.networks.layers import Mish
from rl_lightning.policies.noise import NoiseSource
from rl_lightning.policies.planner import Planner, PlanningPolicy
from tests.data.demonstrations.writing import counting, write_zarr
from tests.probes import Constant, Strict
from tests.support import PLANNING, RECORDED, SMALL, batches_of, fit, score, small

BOTH = pytest.mark.parametrize("name", ["tdmpc", "tdmpc2"])
UNIT = spaces.Box(-1, 1, (1,))
LEARNS = {"lr": 5e-3, "hidden_sizes": [32], "batch_size": 32, "replay_ratio": 1.0, "tau": 0.3, "num_critics": 2}


class Line(LatentModel):
    """A known model: the latent is a position, which earns −(position − 2)² on arrival, and may end past a cliff."""

    num_critics = 2

    def __init__(self, cliff=None, wage=0.0):
        super().__init__(1, [1], False)
        self.encoder, self.wage = lambda observation: observation["observation"], wage
        self.termination = cliff and (lambda latent: latent - cliff)

    def next(self, latent, action):
        return latent + action

    def propose(self, latent, noise):
        return torch.zeros_like(noise)

    def planning_reward(self, latent, action):
        return self.wage - (latent + action - 2).square()[..., 0]

    def planning_value(self, latent, action, lots):
        return torch.full_like(latent[..., 0], self.wage)


def planner(**changes):
    settings = {"iterations": 8, "num_samples": 256, "num_policy_samples": 1, "num_elites": 16, "momentum": 0}
    return Planner(**{"horizon": 3, "gamma": 0.5, "temperature": 0.5} | settings | changes)


def noise(count, deterministic=False):
    return NoiseSource().stream({}, torch.zeros(count), deterministic)


def test_a_score_is_the_discounted_rewards_and_value_up_to_a_termination():
    candidates = torch.tensor([[1.0, 0, 1], [1, 1, 1]]).view(1, 2, 3, 1)
    scores = [planner().score(Line(cliff, wage=8), torch.zeros(1, 1), candidates, noise(1)) for cliff in (None, 1.5)]
    assert scores[0].tolist() == [[7 + 3.5 + 2 + 1, 7 + 4 + 1.75 + 1]]
    assert scores[1].tolist() == [[7 + 3.5 + 2, 7 + 4]]


def test_each_env_gets_its_own_best_plan():
    plans = planner()(Line(), torch.tensor([[0.5], [4.0], [2.0]]), torch.zeros(3, 3, 1), noise(3))
    assert plans.mean[..., 0].numpy() == pytest.approx(np.array([[1, 0.5, 0], [-1, -1, 0], [0, 0, 0]]), abs=0.1)


def test_a_plan_stops_short_of_a_termination_that_would_cost_it():
    plans = planner()(Line(cliff=1.5, wage=10), torch.zeros(1, 1), torch.zeros(1, 3, 1), noise(1))
    assert 1.3 < plans.elites[0, 0].cumsum(0).max() <= 1.5


def test_a_deterministic_plan_does_not_depend_on_the_other_envs():
    plan, starts = planner(iterations=2), torch.tensor([[0.5], [4.0]])
    together = plan(Line(), starts, torch.zeros(2, 3, 1), noise(2, deterministic=True))
    alone = plan(Line(), starts[1:], torch.zeros(1, 3, 1), noise(1, deterministic=True))
    torch.testing.assert_close(together.mean[1:], alone.mean)


def test_the_next_plan_starts_from_the_rest_of_this_one():
    policy = PlanningPolicy(Spaces.of(UNIT, UNIT), 1, Line(), planner(), explores=False)
    assert policy.act([-0.5]) == pytest.approx(1, abs=0.05)
    assert policy._own_memory["plan"].ravel().tolist() == pytest.approx([1, 0.5, 0], abs=0.1)


@BOTH
def test_it_plans_without_the_policys_proposals(name):
    policy = make_policy(name, "Pendulum-v1", hidden_sizes=[8], **PLANNING | {"num_policy_samples": 0})
    assert -2 <= policy.act([1, 0, 0]) <= 2


def test_candidates_keep_within_max_std_or_to_the_policys_proposals():
    def first_actions(**changes):
        everything = planner(iterations=1, num_elites=changes["num_samples"] + 1, **changes)
        return everything(Line(), torch.zeros(1, 1), torch.zeros(1, 3, 1), noise(1)).elites[0, :, 0, 0]

    assert (first_actions(num_samples=2000).abs() == 1).float().mean() == pytest.approx(0.62, abs=0.04)
    assert first_actions(num_samples=2000, max_std=0.2).std() == pytest.approx(0.2, abs=0.02)
    assert first_actions(num_samples=0).tolist() == [0]


@pytest.mark.parametrize("detach_actor", [True, False])
def test_imitation_reaches_the_encoder_and_the_dynamics_only_if_it_is_not_detached(detach_actor):
    model = small("tdmpc", detach_actor=detach_actor)
    batch = batches_of(type(model), "Pendulum-v1", 32, dict(model.hparams))[-1]
    fit(model, "Pendulum-v1", 0)
    model.loss(batch)[1]["loss/actor"].backward()
    for part in (model.online.encoder, model.online.dynamics):
        assert any(weight.grad is not None and weight.grad.any() for weight in part.parameters()) != detach_actor


def test_two_of_the_critics_are_picked_for_each_env():
    values = torch.arange(3.0).view(3, 1, 1).expand(3, 2, 4)
    assert two_of(values, torch.tensor([[0.9, 0.1], [0.5, 0.2], [0.1, 0.3]]))[..., 0].tolist() == [[0, 2], [1, 1]]


@pytest.mark.parametrize("shape", [(5,), (5, 3)])
def test_running_two_critics_gives_what_picking_them_from_all_does(shape):
    q = make_policy("tdmpc2", "Pendulum-v1", hidden_sizes=[8], latent_size=8).model.q.eval().requires_grad_()
    for weight in q.parameters():
        torch.nn.init.normal_(weight)
    inputs, lots = torch.randn(3, 4, 9), torch.rand(shape)
    outputs = [q.two(inputs, lots), two_of(q(inputs), lots)]
    torch.testing.assert_close(*outputs)
    gradients = [torch.autograd.grad(each.sum(), [*q.parameters()]) for each in outputs]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_quick_mish_is_torchs():
    values = torch.linspace(-30, 30, 601)
    torch.testing.assert_close(Mish()(values), torch.nn.functional.mish(values))


def test_simnorm_makes_each_group_of_eight_a_distribution():
    assert SimNorm()(torch.randn(3, 16)).view(3, 2, 8).sum(-1).numpy() == pytest.approx(np.ones((3, 2)))


@BOTH
@pytest.mark.parametrize(("ending", "value"), [("truncated", 5), ("terminated", 1)])
def test_values_bootstrap_through_a_time_limit_and_not_through_a_termination(name, ending, value):
    unplanned = {key: PLANNING[key] for key in PLANNING if "samples" not in key and key != "num_elites"}
    model = SMALL[name][0](**unplanned | LEARNS | {"gamma": 0.8, "iterations": 0})
    trainer = fit(model, partial(Constant, 1 if ending == "terminated" else 3, ending, continuous=True), 300)
    assert trainer.callback_metrics["train/q"].item() == pytest.approx(value, rel=0.1)
    latent = model.online.encoder({"observation": torch.as_tensor(Constant().reset()[0])[None]})
    logit = model.online.termination_logit(model.online.next(latent, torch.zeros(1, 1)))
    assert (logit.item() > 0) == (ending == "terminated")


class Detour(gym.Env):
    """Two steps. The first action costs what it is, and the second step pays three times that, if it matched a sign."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.choice([-1, 1]), 0], np.float32)
        return self.state, {}

    def step(self, action):
        sign, banked = self.state
        self.state = np.array([0, sign * action[0]], np.float32)
        return self.state, float(-sign * action[0] if sign else 3 * banked), not sign, False, {}


@BOTH
def test_it_pays_now_to_earn_later(name):
    planning = {"iterations": 3, "num_samples": 32, "num_elites": 4, "latent_size": 16, "warmup_steps": 60}
    model = small(name, **LEARNS, **planning, **{"bins": 101} if name == "tdmpc2" else {})
    assert score(fit(model, Detour, 400, num_envs=4, test_episodes=20)) > 1.6


def test_the_warm_up_earns_its_updates_when_it_ends():
    rounds = []

    class Counting(TDMPC2):
        def learn(self, round):
            rounds.append(len(list(round)))

    fit(Counting(hidden_sizes=[8], **PLANNING | {"replay_ratio": 1.0}), "Pendulum-v1", 32)
    assert rounds == [0] * 5 + [24, 4, 4]


@BOTH
def test_padding_teaches_nothing(name):
    model = small(name, batch_size=16)
    env = partial(Constant, 1, continuous=True)
    batch = batches_of(type(model), env, 32, dict(model.hparams))[-1]
    fit(model, env, 32)
    assert not batch["valid"][:, 1:].any()
    changed = {name: column.clone() for name, column in batch.items()}
    changed["reward"][:, 1:], changed["action"][:, 1:], changed["observation"][:, 2:] = 50, 0.7, 9
    losses = []
    for each in (batch, changed):
        torch.manual_seed(0)
        losses.append(model.held_out_loss(each).item())
    assert losses[0] == losses[1]


def test_each_of_tdmpc2s_optimisers_has_its_own_parameters():
    model = small("tdmpc2", lr=1.0)
    world, actor = fit(model, "Pendulum-v1", 0).optimizers
    sizes = [sum(p.numel() for p in group["params"]) for group in world.param_groups + actor.param_groups]
    parts = (model.online, model.online.encoder, model.online.actor)
    everything, encoder, policy = (sum(p.numel() for p in part.parameters()) for part in parts)
    assert sizes == [everything - encoder - policy, encoder, policy]
    assert [group["lr"] for group in world.param_groups] == [1, 0.3]


@BOTH
def test_images_and_a_robots_own_units_with_no_env(name):
    model = small(name, iterations=2, num_samples=32, conv_size=2)
    trainer = fit(model, None, 4, demonstrations=RECORDED / "lerobot-v3.0-video", val_every=4, num_workers=0)
    assert trainer.callback_metrics["val/loss"].isfinite()
    frames = {"images.top": np.zeros((48, 64, 3), np.uint8), "images.wrist": np.zeros((32, 32, 3), np.uint8)}
    actions = np.array([model.policy.act(frames | {"state": [60, 70]}, deterministic=False) for _ in range(20)])
    assert 42 <= actions[:, 0].min() < actions[:, 0].max() <= 210
    assert (actions[:, 2] == 7).all()


def test_unbounded_actions_need_demonstrations():
    env = partial(Strict, UNIT, spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf])))
    with pytest.raises(ConfigError, match=r"action\[1\] lacks them"):
        make_policy("tdmpc", env, hidden_sizes=[8])
    path = write_zarr(action=np.stack([counting() * 0, counting()], 1), reward=counting())
    fit(model := small("tdmpc"), env, 1, demonstrations=path, offline_steps=1)
    assert model.policy.action_scaler.restore(torch.tensor([[-1.0, -1], [1, 1]])).tolist() == [[-1, 0], [1, 204]]
    more = write_zarr("more.zarr", action=np.tile([0, 300.0], (14, 1)), reward=counting())
    fit(model, env, 2, demonstrations=more, offline_steps=2)
    assert model.policy.action_scaler.restore(torch.tensor([[-1.0, -1], [1, 1]])).tolist() == [[-1, 0], [1, 300]]
