"""The options that robot simulators' users give PPO, on known answers."""

import math
import runpy
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import distributions

from rl_lightning import PPO, ConfigError, export_onnx, load_policy, make_policy
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.distributions import ActionDistribution, Categoricals, Gaussian
from rl_lightning.optim.adapting import adapt_rate
from rl_lightning.optim.update import Update
from rl_lightning.policies.normalizers import ObservationNormalizer
from tests.conftest import ROOT
from tests.probes import Strict
from tests.runtime.two_ranks import results
from tests.support import RECIPE, fit, quiet_trainer, same_weights, small, small_data

LINE = Spaces.of(*[gym.spaces.Box(-np.inf, np.inf, (1,))] * 2)


def normal(mean=0.0, std=1.0):
    return Gaussian(torch.tensor([mean]), torch.tensor([math.log(std)]))


def adapted(lr, kl):
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)], lr)
    adapt_rate(optimizer, torch.as_tensor(kl), 0.01)
    return optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("shift", "kl", "lr"), [(0.3, 0.045, 1e-3 / 1.5), (0.15, 0.01125, 1e-3), (0.05, 0.00125, 1.5e-3), (0.0, 0, 1e-3)]
)
def test_the_rate_follows_the_kl(shift, kl, lr):
    found = normal(shift).kl_from(normal().flat())
    assert (found.item(), adapted(1e-3, found).item()) == pytest.approx((kl, lr))


def test_the_rate_keeps_its_limits_and_waits_for_no_device():
    rates = [adapted(*case).item() for case in ((1.2e-5, 1.0), (9e-3, 1e-4), (1e-6, 1.0), (1e-3, 1e-9))]
    assert rates == pytest.approx([1e-5, 1e-2, 1e-6, 1e-3])
    assert adapted(1e-3, torch.zeros((), device="meta")).is_meta


def test_the_kl_runs_from_the_old_policy_to_the_new():
    assert normal(std=2).kl_from(normal().flat()).item() == pytest.approx(0.318, abs=1e-3)
    logits, mask = torch.randn(2, 5), torch.tensor([True, True, True, False, True])
    old, new = (ActionDistribution(Categoricals(logits[i], (2, 3), mask), normal(std=1 + i)) for i in range(2))
    wanted = sum(
        distributions.kl_divergence(*(distributions.Categorical(logits=each) for each in logits[:, legal]))
        for legal in ([0, 1], [2, 4])
    )
    assert new.kl_from(old.flat()).item() == pytest.approx(wanted.item() + 0.318, abs=1e-3)


def test_each_update_takes_the_rate_that_its_own_kl_gave_and_a_resume_keeps_it():
    def train(steps, path=None, **arguments):
        model, seen = small("ppo", **RECIPE | {"adaptive_kl": 1.0, "lr": 1e-3} | arguments), []
        note = LambdaCallback(
            on_before_optimizer_step=lambda *given: seen.append(float(given[2].param_groups[0]["lr"]))
        )
        trainer = quiet_trainer(callbacks=note)
        trainer.fit(model, small_data("ppo", env="Pendulum-v1", total_steps=steps), ckpt_path=path)
        trainer.save_checkpoint(f"{steps}.ckpt")
        return seen

    assert train(16) == pytest.approx([1e-3 * 1.5**n for n in range(4)])
    assert train(32, "16.ckpt") == pytest.approx([1e-3 * 1.5**n for n in (3, 4, 5)] + [1e-2])
    assert train(32, "16.ckpt", lr=2e-3)[0] == pytest.approx(2e-3)


@pytest.mark.parametrize(("target", "loss", "slope"), [(2.0, 3.24, 0), (-1.0, 4, 4)])
def test_a_clipped_value_takes_the_worse_error(target, loss, slope):
    value = torch.ones((), requires_grad=True)
    error = PPO(value_clip_range=0.2).value_error(value, {"value": torch.zeros(()), "target": torch.tensor(target)})
    assert (error.item(), torch.autograd.grad(error, value)[0].item()) == pytest.approx((loss, slope))


def test_advantages_are_standardised_once_for_a_rollouts_minibatches():
    seen = []

    class Watching(PPO):
        def combined_loss(self, policy_loss, output, batch):
            seen.append((batch["advantage"].flatten(), policy_loss.item()))
            return super().combined_loss(policy_loss, output, batch)

    fit(Watching(rollout_steps=8, num_minibatches=4, epochs=1, **RECIPE), "Pendulum-v1", 24, num_envs=3)
    advantages = torch.stack([each for each, _ in seen])
    assert advantages.shape == (4, 6)
    assert (advantages.mean().item(), advantages.std().item()) == pytest.approx((0, 1), abs=1e-5)
    assert seen[0][1] == pytest.approx(-advantages[0].mean().item(), abs=1e-5) != 0


def test_a_large_gradient_of_the_critic_does_not_shrink_the_actors():
    model = PPO(clip_gradients_apart=True, hidden_sizes=[], orthogonal_init=False)
    model.build_for(LINE)
    critic, actor = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))

    def loss(batch):
        return (critic * torch.tensor([30, 40]) + actor * torch.tensor([0.3, 0.4])).sum(), {}

    Update("total", loss, torch.optim.SGD([critic, actor], lr=1), max_grad_norm=1, apart=[critic])({})
    assert [*critic.tolist(), *actor.tolist()] == pytest.approx([-0.6, -0.8, -0.3, -0.4])
    assert set(model.clipped_apart()) == set(model.policy.network.critic.parameters())


def test_unclipped_statistics_add_a_hundredth_to_the_deviation():
    normalizer = ObservationNormalizer(replace(LINE, normalize_observations="unclipped"))
    normalizer.update({"observation": np.float32([[1], [3]]), "valid": np.ones(2, bool)})
    found = normalizer({"observation": torch.tensor([[3.0], [103]])})["observation"]
    assert found.flatten().tolist() == pytest.approx([1 / 1.01, 100])


def test_actions_with_no_bounds_reach_the_env_as_they_were_drawn():
    sent = []

    class Recording(Strict):
        def step(self, action):
            sent.append(abs(action[0]))
            return super().step(action)

    fit(small("ppo", initial_std=30, **RECIPE), partial(Recording, LINE.action.space, LINE.action.space), 16)
    assert max(sent) > 20


@pytest.mark.parametrize(
    "arguments",
    [
        {"adaptive_kl": 0.01, "lr_schedule": "linear"},
        {"num_minibatches": 4, "batch_size": 32},
        {"clip_gradients_apart": True, "max_grad_norm": None},
    ],
)
def test_options_that_cancel_out_are_refused(arguments):
    with pytest.raises(ConfigError, match="would do nothing"):
        make_policy("ppo", "CartPole-v1", **arguments)


def test_ranks_adapt_one_rate_from_their_mean_kl():
    def run(rank):
        trainer = quiet_trainer(devices=2)
        trainer.fit(model := small("ppo", **RECIPE), small_data("ppo", total_steps=192))
        return trainer.optimizers[0].param_groups[0]["lr"].item(), model.state_dict()

    (rate, weights), (other_rate, other_weights) = results(run)
    assert rate == other_rate != pytest.approx(3e-4)
    assert same_weights(weights, other_weights)


def test_go1_trains_resumes_and_exports_only_its_state(cli):
    short = "--data.num_envs 8 --data.val_every 0 --trainer.logger false --run_dir run"
    assert cli(f"fit --config ppo/go1 {short} --data.total_steps 384")[0] == 0
    assert cli("fit --ckpt_path run/last.ckpt --data.total_steps 768")[0] == 0
    assert cli(f"fit --config ppo/go1 {short}2 --data.total_steps 768")[0] == 0
    policy = load_policy("run/last.ckpt")
    assert same_weights(policy, load_policy("run2/last.ckpt"))
    assert policy.network.critic.encoder.mlp[0].in_features == 123
    assert export_onnx(policy, "go1.onnx") == {
        "observation.state": "float32[batch, 48]",
        "action": "float32[batch, 12]",
    }


def symmetric(**arguments):
    return runpy.run_path(str(ROOT / "docs/examples/symmetry.py"))["SymmetricPPO"](**arguments)


@pytest.mark.parametrize(("bias", "loss"), [(0, 0), (1, 4)])
def test_the_mirror_loss_is_zero_for_an_odd_policy(bias, loss):
    model, seen = symmetric(hidden_sizes=[]), torch.randn(5, 1)
    model.build_for(LINE)
    (layer,) = model.policy.network.actor.head.output_layers
    layer.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.tensor([float(bias)])})
    assert model.mirror_loss({"observation": seen}, {"observation": -seen}).item() == pytest.approx(loss)


def test_mirror_images_change_what_is_learned_and_need_raw_observations():
    arguments, models = {"rollout_steps": 8, "batch_size": 8, "epochs": 2, "compile": False} | RECIPE, []
    for model in (PPO(**arguments), *(symmetric(augment=each, **arguments) for each in (False, True))):
        torch.manual_seed(0)
        fit(model, "Pendulum-v1", 16, normalize_observations=False)
        models.append(model)
    assert [same_weights(models[0], each) for each in models[1:]] == [True, False]
    with pytest.raises(ConfigError, match="mirror image"):
        fit(symmetric(), "Pendulum-v1", 16)


def test_a_resume_without_adaptive_kl_goes_back_to_the_models_rate():
    (trainer := quiet_trainer()).fit(small("ppo", adaptive_kl=0.01), small_data("ppo", total_steps=32))
    trainer.save_checkpoint("adapted.ckpt")
    assert trainer.optimizers[0].param_groups[0]["lr"] > 1e-3
    (trainer := quiet_trainer()).fit(small("ppo"), small_data("ppo", total_steps=64), ckpt_path="adapted.ckpt")
    assert trainer.optimizers[0].param_groups[0]["lr"] == 3e-4
