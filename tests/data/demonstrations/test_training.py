"""Demonstrations in real fits: alone, before collected steps, and among them."""

import csv
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import (
    DQN,
    SAC,
    ConfigError,
    EnvDataModule,
    PrioritizedReplayBuffer,
    ReservoirReplayBuffer,
    collect,
    load_policy,
    make_policy,
    make_trainer,
    rollout,
)
from rl_lightning.runtime.checkpoint import read_checkpoint
from tests.data.demonstrations.writing import counting, write_zarr
from tests.probes import Masked, Mimic, Strict
from tests.runtime.two_ranks import results
from tests.support import RECORDED, batches_of, fit, quiet_trainer, same_weights, score, small, small_data

QUIET = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
UNIT = spaces.Box(-1, 1, (1,))
# Every recorded observation is above 1, and none of the env's is.
ENV = partial(Strict, UNIT, UNIT)
# Each episode's last frame is its final observation.
REPLAYED = [0, 1, 2, 3, 100, 101, 200, 201, 202, 203, 204]
REPLAY = {"batch_size": 8, "warmup_steps": 0, "hidden_sizes": [4]}


def shown():
    return write_zarr(state=counting()[:, None] + 10, reward=counting())


def demonstrations_in(batches):
    return [int((batch["observation"][:, 0, 0] > 1).sum()) for batch in batches]


@pytest.mark.parametrize(("ratio", "share"), [(None, 4), (0.25, 2), (0.01, 1), (0, 0)])
def test_offline_steps_come_first_and_then_a_set_share(ratio, share):
    data = {"demonstrations": shown(), "offline_steps": 10, "demo_ratio": ratio, "normalize_observations": False}
    batches = batches_of(SAC, ENV, 30, REPLAY, **data)
    # The first collected step has no next observation yet.
    assert demonstrations_in(batches) == [8] * 10 + [share] * 19


@pytest.mark.parametrize("buffer", [None, ReservoirReplayBuffer(100)])
def test_a_prefilled_buffer_holds_each_row_once(buffer):
    data = EnvDataModule(ENV, total_steps=1, demonstrations=shown(), demo_prefill=True, val_every=0, buffer=buffer)
    quiet_trainer().fit(SAC(**REPLAY), data)
    assert len(data.buffer) == len(REPLAYED)
    sample = data.buffer.sample(500)
    assert set((sample["observation"][:, 0, 0] - 10).tolist()) == set(sample["reward"][:, 0]) == set(REPLAYED)


def test_priorities_reach_only_the_collected_steps():
    buffer = PrioritizedReplayBuffer(100)
    fit(SAC(**REPLAY), ENV, 30, demonstrations=shown(), offline_steps=3, buffer=buffer)
    masses = buffer.state_dict()["masses"]
    # A demonstration's error is its reward, which is mostly over 100.
    assert len(set(masses.tolist())) > 5
    assert masses.max() < 3


def test_statistics_start_from_the_demonstrations():
    model = SAC(**REPLAY)
    fit(model, ENV, 2, demonstrations=shown(), offline_steps=2, normalize_observations=True)
    assert model.policy.normalizer.standardizers[0].mean.item() == pytest.approx(np.mean(REPLAYED) + 10)


def test_dqn_learns_from_a_collected_dataset_alone():
    env = partial(Mimic, "discrete")
    collect(EnvDataModule(env, num_envs=3), make_policy("ppo", env), "random", 60, deterministic=False)
    model = DQN(lr=1e-2, hidden_sizes=[16], batch_size=32)
    assert score(fit(model, env, 100, demonstrations="random", offline_steps=100)) == 1


@pytest.mark.parametrize("has_env", [True, False])
def test_masks_are_recorded_and_come_back(has_env):
    env = partial(Masked, "info")
    collect(EnvDataModule(env), make_policy("ppo", env), "masked", 3, deterministic=False)
    arguments = {"batch_size": 32, "hidden_sizes": [4]}
    (batch,) = batches_of(DQN, env if has_env else None, 1, arguments, demonstrations="masked", offline_steps=1)
    assert batch["action_mask"][:, 0].sum(-1).tolist() == [2] * 32
    assert batch["action_mask"][:, 0].gather(1, batch["action"][:, 0].long()).all()


def test_a_team_learns_from_whole_recorded_episodes():
    env = "tests.probes:small_hunt"
    collect(EnvDataModule(env), make_policy("qmix", env), "hunt", 5, deterministic=False)
    model = small("qmix", max_episode_steps=None)
    quiet_trainer().fit(model, small_data("qmix", demonstrations="hunt", offline_steps=16))
    assert model.updates["total"].optimizer.state_dict()["state"][0]["step"] >= 16 + 18


def test_minari_opens_what_collect_wrote_and_the_env_agrees(monkeypatch):
    policy = make_policy("sac", "Pendulum-v1")
    data = EnvDataModule("Pendulum-v1", env_kwargs={"max_episode_steps": 7}, num_envs=2)
    returns = collect(data, policy, "store/swing-v2", 3, noise=0.3)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "store")
    dataset = minari.load_dataset("swing-v2")
    assert (dataset.total_episodes, dataset.total_steps, dataset.id) == (3, 21, "swing-v2")
    assert [episode.rewards.sum() for episode in dataset] == pytest.approx(returns)
    env = gym.make("Pendulum-v1").unwrapped
    for episode in dataset:
        cos, sin, speed = episode.observations[0]
        env.state = np.array([np.arctan2(sin, cos), speed])
        replayed = np.array([env.step(action)[0] for action in episode.actions])
        assert replayed == pytest.approx(episode.observations[1:], abs=1e-4)
        assert episode.truncations.tolist() == [False] * 6 + [True]


def test_collect_overwrites_nothing_and_leaves_nothing_half_done():
    data = EnvDataModule("Pendulum-v1", eval_max_steps=5)
    Path("taken").mkdir()
    with pytest.raises(ConfigError, match="exists already"):
        collect(data, "scripted", "taken")
    with pytest.raises(ConfigError, match="scripted_action"):
        collect(data, "scripted", "new")
    with pytest.raises(ConfigError, match="has not ended after 5 steps"):
        collect(data, make_policy("sac", "Pendulum-v1"), "new")
    assert [path.name for path in Path().iterdir()] == ["taken"]


def test_columns_are_mapped_by_name_or_by_config():
    env = partial(Strict, spaces.Dict(arm=UNIT, speed=UNIT), UNIT)
    path = write_zarr(speed=-counting()[:, None], command=np.ones((14, 1)), reward=counting())
    run = partial(batches_of, SAC, env, 1, REPLAY, demonstrations=path, offline_steps=1)
    with pytest.raises(ConfigError, match=r"Episode 0 .* no column for arm.*demo_columns '\{arm: COLUMN\}'"):
        run()
    with pytest.raises(ConfigError, match="Did you mean 'arm'"):
        run(demo_columns={"arms": "state"})
    (batch,) = run(demo_columns={"arm": "state", "action": "command"})
    assert torch.equal(batch["observation.arm"], -batch["observation.speed"])
    assert batch["action"][:, 0].eq(1).all()


def test_a_mismatched_shape_is_named_and_images_can_be_resized():
    camera = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    path = write_zarr(img=np.full((14, 20, 30, 3), 9, np.uint8), agent_pos=np.zeros((14, 2)))
    run = partial(fit, total_steps=1, demonstrations=path, num_workers=0)
    with pytest.raises(
        ConfigError, match=r"Episode 0 .* column agent_pos has rows of \[2\], but agent_pos needs \[1\]"
    ):
        run(small("diffusion"), partial(Strict, spaces.Dict(agent_pos=UNIT)), demo_columns={"agent_pos": "agent_pos"})
    env = partial(Strict, spaces.Dict(pixels=camera))
    with pytest.raises(ConfigError, match=r"column img has rows of \[20, 30, 3\].*image_size"):
        run(small("diffusion"), env)
    trainer = run(small("diffusion"), env, image_size=[8, 10])
    policy = trainer.lightning_module.policy
    assert policy.spaces.observation.entries[0].shape == (8, 10, 3)
    assert len(rollout(env, policy, 3)) == 3


@pytest.mark.filterwarnings("error:.*actions")
def test_actions_a_little_outside_the_bounds_are_clipped_and_other_units_are_refused():
    def run(actions):
        path = write_zarr(lengths=[20] * 20, action=actions, reward=np.ones(400))
        return batches_of(SAC, ENV, 1, REPLAY | {"batch_size": 64}, demonstrations=path, offline_steps=1)

    noise = np.random.default_rng(0).normal(size=(400, 1))
    assert run(noise)[0]["action"].max() == 1
    one_in_degrees = np.where(np.arange(400)[:, None] // 20 == 7, 57, 1) * noise.clip(-1, 1)
    for actions, message in [(3 * noise, "of 380 actions"), (1.3 + noise / 10, "units"), (one_in_degrees, "episode 7")]:
        with pytest.raises(ConfigError, match=message):
            run(actions)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("diffusion", {"demonstrations": None}, "DiffusionPolicy needs demonstrations"),
        ("diffusion", {"demo_ratio": 0.5}, "only imitates"),
        ("diffusion", {"offline_steps": 5}, "only imitates"),
        ("diffusion", {"buffer": ReservoirReplayBuffer(10)}, "cannot use a replay buffer"),
        ("diffusion", {"frame_stack": 3}, "n_obs_steps"),
        ("sac", {"offline_steps": 5}, "offline_steps needs demonstrations"),
        ("sac", {"demonstrations": RECORDED / "pendulum-v0", "demo_ratio": 0}, "go unused"),
        ("tdmpc", {"env": None, "demonstrations": RECORDED / "pendulum-v0", "demo_prefill": True}, "there is no env"),
        ("tdmpc", {"demo_prefill": True, "buffer": ReservoirReplayBuffer(40)}, "prefilled with 52 rows"),
        ("ppo", {"demonstrations": RECORDED / "pendulum-v0"}, "cannot use demonstrations"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(name, arguments, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer(**QUIET).fit(small(name), small_data(name, **arguments))
    assert not Path("runs").exists()


def test_held_out_loss_is_reported_beside_the_return_and_changes_no_weight():
    weights = []
    for val_every in (0, 20):
        L.seed_everything(0)
        trainer, model = quiet_trainer(), small("diffusion")
        trainer.fit(model, small_data("diffusion", total_steps=40, val_every=val_every, demo_val_fraction=0.5))
        weights.append(model.state_dict())
    assert same_weights(*weights)
    (again,) = trainer.validate(model, trainer.datamodule, verbose=False)
    assert again.keys() == {"val/return", "val/return_std", "val/length", "val/loss"}
    assert [again] == trainer.validate(model, trainer.datamodule, verbose=False)


def test_a_test_in_the_env_needs_no_demonstrations():
    trainer, model = quiet_trainer(), small("diffusion")
    trainer.fit(model, small_data("diffusion", total_steps=2))
    assert trainer.test(model, small_data("diffusion", demonstrations="gone"), verbose=False)[0]["test/length"] == 25


def test_two_cameras_with_no_env_on_two_ranks():
    def data():
        settings = {
            "image_size": [24, 32],
            "num_workers": 1,
            "demo_shift": 1,
            "demo_val_fraction": 0.3,
            "demo_test_fraction": 0.1,
        }
        return EnvDataModule(demonstrations=RECORDED / "lerobot-v3.0-video", total_steps=60, val_every=10, **settings)

    def run(rank):
        losses = {}

        class Watch(L.Callback):
            def on_validation_end(self, trainer, model):
                losses[trainer.global_step] = trainer.callback_metrics["val/loss"].item()

        for folder, max_steps, path in [("whole", -1, None), ("cut", 25, None), ("cut", -1, "cut/last.ckpt")]:
            L.seed_everything(0, verbose=False)
            callbacks = [Watch()] if folder == "whole" else []
            trainer = make_trainer(folder, devices=2, max_steps=max_steps, callbacks=callbacks, **QUIET)
            trainer.fit(model := small("diffusion", lr=2e-2), data(), ckpt_path=path)
        return losses, model.state_dict()

    (losses, first), (_, second) = results(run)
    assert same_weights(first, second)
    assert same_weights(first, read_checkpoint("whole/last.ckpt")["state_dict"])
    assert list(losses) == [0, 10, 20, 30, 40, 50, 60]
    assert read_checkpoint("whole/best.ckpt")["global_step"] == min(losses, key=losses.get)
    assert min(losses.values()) < 0.9 * losses[10]

    # One rank finds the loss that two did.
    trainer, model = make_trainer("whole", **QUIET), small("diffusion")
    (found,) = trainer.validate(model, data(), ckpt_path="whole/best.ckpt", verbose=False)
    assert found["val/loss"] == pytest.approx(min(losses.values()), rel=1e-5)
    trainer.test(model, data(), ckpt_path="whole/best.ckpt", verbose=False)
    (row,) = csv.DictReader(Path("whole/test_episodes.csv").read_text().splitlines())
    assert [int(row["episode"])] == data().demonstrations.split["test"]

    raw = {"images.top": np.zeros((48, 64, 3), np.uint8), "images.wrist": np.zeros((32, 32, 3), np.uint8)}
    x, y, still = load_policy("whole/best.ckpt").act(raw | {"state": [60, 70]})
    assert (42 <= x <= 210, 40 <= y <= 190, still) == (True, True, 7)
