import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from rl_lightning import A2C, PPO, SAC, CheckpointError, ConfigError, EnvDataModule, load_policy
from tests.probes import Drift, Masked, Recall
from tests.support import fit, quiet_trainer, same_weights, score, small, small_data


def saved(model, env, steps=32, **arguments):
    fit(model, env, steps, **arguments).save_checkpoint("model.ckpt")
    return "model.ckpt"


def test_a_new_process_acts_the_same_from_raw_observations_without_mlflow():
    model = small("ppo", lr=0.01)
    saved(model, partial(Drift, 1000), 160, normalize_observations=True, frame_stack=2)
    observations = np.random.default_rng(0).normal(1000, 1, (40, 2)).tolist()
    expected = [int(model.policy.act(observation)) for observation in observations]
    script = (
        "import sys; from rl_lightning import load_policy; policy = load_policy('model.ckpt');"
        f"print([int(policy.act(observation)) for observation in {observations}], 'mlflow' in sys.modules)"
    )
    assert set(expected) == {0, 1}
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == f"{expected} False"


def test_a_loaded_policy_remembers_until_it_is_reset():
    model = PPO(lr=1e-2, rollout_steps=16, epochs=3, hidden_sizes=[16], recurrent=True, recurrent_size=16)
    policy, env = load_policy(saved(model, Recall, 3000, num_envs=8)), Recall()
    for seed in range(10):
        policy.reset()
        observation, _ = env.reset(seed=seed)
        for _ in range(3):
            observation, reward, *_ = env.step(policy.act(observation, env.action_masks()))
        assert reward == 1


def test_only_the_env_that_restarts_forgets():
    model = small("ppo", recurrent=True)
    fit(model, Drift, 0, frame_stack=2)
    policy, observation = model.policy, torch.ones(2, 2)
    memory = {name: torch.randn_like(value) for name, value in policy.initial_memory(2).items()}
    _, mixed = policy({"observation": observation, "first": torch.tensor([True, False])}, memory, True)
    _, fresh = policy({"observation": observation, "first": torch.tensor([True, True])}, memory, True)
    _, kept = policy({"observation": observation, "first": torch.tensor([False, False])}, memory, True)
    assert torch.equal(mixed["state"], torch.stack([fresh["state"][0], kept["state"][1]]))
    assert not torch.equal(fresh["state"][0], kept["state"][0])


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_policy_trained_with_masks_refuses_to_act_without_one(name):
    policy = load_policy(saved(small(name), partial(Masked, "info")))
    assert {policy.act([0.0], [0, 0, 0, 1, 0], deterministic=False) for _ in range(50)} == {3}
    with pytest.raises(ConfigError, match="trained with action masks"):
        policy.act([0.0])
    with pytest.raises(ConfigError, match="allows no action"):
        policy.act([0.0], [0] * 5)
    with pytest.raises(ConfigError, match="trained with action masks"):
        quiet_trainer().test(small(name), EnvDataModule(partial(Masked, "nowhere")), ckpt_path="model.ckpt")


@pytest.mark.parametrize(("observation", "message"), [([1.0], "has shape"), ([0, np.nan], r"observation\[1\] is nan")])
def test_a_bad_observation_is_refused(observation, message):
    with pytest.raises(ConfigError, match=message):
        load_policy(saved(small("a2c"), Drift)).act(observation)


def test_dropout_and_batch_statistics_rest_while_acting():
    model = small("ppo", encoder=nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.9)), share_encoder=True)
    fit(model, Drift, 16)
    assert model.policy.network.actor.encoder.custom[1].num_batches_tracked == 4
    assert len({model.policy.act([0.3, 0.1]) for _ in range(20)}) == 1


def test_testing_a_checkpoint_uses_its_own_preprocessing():
    model = small("ppo")
    trainer = fit(model, partial(Drift, 50), 32, normalize_observations=True, frame_stack=3, test_episodes=3)
    trainer.save_checkpoint("model.ckpt")
    plain = EnvDataModule(partial(Drift, 50), test_episodes=3)
    results = quiet_trainer().test(small("ppo"), plain, ckpt_path="model.ckpt", verbose=False)
    assert results[0]["test/return"] == score(trainer)


class Wider(PPO):
    def __init__(self, width=12, **kwargs):
        super().__init__(hidden_sizes=[width], rollout_steps=8, gamma=0.99, **kwargs)


def test_an_own_algorithm_opens_when_it_is_named_or_trusted():
    model = Wider(5, head_sizes=[3])
    path = saved(model, Drift)
    with pytest.raises(CheckpointError, match=r"test_loading\.Wider.*trust=True"):
        load_policy(path)
    assert same_weights(load_policy(path, trust=True), model.policy)
    assert same_weights(Wider.load_from_checkpoint(path), model)
    with pytest.raises(CheckpointError, match="not a SAC"):
        SAC.load_from_checkpoint(path, trust=True)


def test_an_encoder_object_opens_only_when_trusted():
    model = small("a2c", encoder=nn.Linear(2, 3))
    path = saved(model, Drift)
    with pytest.raises(CheckpointError, match="a pickled object"):
        load_policy(path)
    assert same_weights(load_policy(path, trust=True), model.policy)
    assert same_weights(A2C.load_from_checkpoint(path, encoder=nn.Linear(2, 3)), model)


@pytest.mark.parametrize(
    "change",
    [
        {"class_path": "marker.PPO"},
        {"class_path": "rl_lightning.naming.import_module"},
        {"init_args": {"encoder": "marker.Encoder"}},
        {"init_args": {"encoder": {"class_path": "marker.Encoder"}}},
    ],
)
def test_opening_a_checkpoint_imports_nothing_that_it_names(change, tmp_path, monkeypatch):
    Path("marker.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = torch.load(saved(small("ppo"), Drift), weights_only=True)
    checkpoint["rl_lightning"]["config"]["model"] |= change
    torch.save(checkpoint, "changed.ckpt")
    with pytest.raises(CheckpointError, match="trust=True"):
        load_policy("changed.ckpt")
    assert not Path("imported").exists()


def test_fine_tuning_starts_a_new_run_from_the_weights():
    source = small("dqn")
    path = saved(source, Drift, 48, normalize_observations=True)
    model = small("dqn", lr=0.5)
    model.load_weights(path)
    assert same_weights(model.policy, source.policy)
    trainer = quiet_trainer(max_steps=8)
    trainer.fit(model, small_data("dqn", env=partial(Drift, 1), normalize_observations=True))
    assert trainer.global_step == 8
    assert same_weights(model.policy.network, source.policy.network)
    with pytest.raises(ConfigError, match="differ in their observations"):
        fit(model, "CartPole-v1", 8)
    with pytest.raises(CheckpointError, match="Keep the saved hidden_sizes"):
        small("dqn", hidden_sizes=[9]).load_weights(path)


def test_weights_are_refused_under_another_activation():
    fit(small("ppo"), "CartPole-v1", 0).save_checkpoint("ppo.ckpt")
    with pytest.raises(CheckpointError, match="learned with activation tanh"):
        PPO.load_from_checkpoint("ppo.ckpt", activation="relu")
