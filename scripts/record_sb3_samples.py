"""Writes tests/recorded/sb3.zip: tiny models that Stable-Baselines3 saved, and what it makes of 1,000 observations.

pip install --no-deps --target sb3 stable-baselines3 sb3-contrib
PYTHONPATH=sb3:. python scripts/record_sb3_samples.py
"""

import tempfile
import zipfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sb3_contrib import QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy
from torch import nn

from tests.sb3.envs import STEPS, Masked, Noise

OUTPUT = Path(__file__).parents[1] / "tests/recorded/sb3.zip"
INSPECTED = 20


class Doubling(FlattenExtractor):
    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return 2 * super().forward(observations)


def sample(algorithm: Any, kind: str, *wrappers: Any, policy: str = "Mlp", net: Any = None, **settings: Any) -> Any:
    env = DummyVecEnv([partial(Masked if algorithm is MaskablePPO else Noise, kind)] * settings.pop("envs", 1))
    for wrapper in wrappers:
        env = wrapper(env)
    net = {"net_arch": [8]} | (net or {})
    if policy in ("Cnn", "MultiInput"):
        net["features_extractor_kwargs"] = {"features_dim" if policy == "Cnn" else "cnn_output_dim": 6}
    short = {"n_steps": 16, "batch_size": 8} if algorithm in (PPO, MaskablePPO) else {}
    if issubclass(algorithm, OffPolicyAlgorithm):
        short = {"buffer_size": 500, "learning_starts": 16, "batch_size": 8}
    return algorithm(f"{policy}Policy", env, policy_kwargs=net, seed=0, **short | settings)


def supported() -> dict[str, Any]:
    """Each name ends in its env's."""
    apart, stacked = {"share_features_extractor": False}, partial(VecFrameStack, n_stack=3)
    uneven = {"net_arch": {"pi": [8, 6], "vf": [5]}}
    tuned = {"learning_rate": LinearSchedule(1e-3, 0, 1), "clip_range": 0.3, "n_epochs": 3, "ent_coef": 0.01}
    replay = {"train_freq": 4, "gradient_steps": 2, "envs": 2, "gamma": 0.9, "n_steps": 3}
    clipped = partial(VecNormalize, norm_obs_keys=["far"], clip_obs=1.5, epsilon=1e-4, norm_reward=False)
    drifting = {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, 0.5)), "envs": 2}
    smoothed = {"policy_delay": 3, "target_policy_noise": 0.3, "target_noise_clip": 0.4}
    goals = {"n_sampled_goal": 3, "goal_selection_strategy": GoalSelectionStrategy.FINAL}
    hindsight = {"policy": "MultiInput", "replay_buffer_class": HerReplayBuffer}
    lean = {"net_arch": [], "use_expln": True}
    return {
        "ppo-control": sample(PPO, "control", net=uneven | {"activation_fn": nn.ELU}, envs=2, **tuned),
        "ppo-angles": sample(PPO, "angles", learning_rate=lambda left: 1e-3 * left, clip_range_vf=0.5),
        "ppo-cell": sample(PPO, "cell", net={"net_arch": []}),
        "ppo-table": sample(PPO, "table", net={"activation_fn": nn.LeakyReLU}),
        "ppo-thumbnail": sample(PPO, "thumbnail"),
        "ppo-picture": sample(PPO, "picture", policy="Cnn", net={"net_arch": None}),
        "ppo-mixed": sample(PPO, "mixed", policy="MultiInput", net=uneven),
        "ppo-unscaled-far": sample(PPO, "far"),
        "ppo-normalized-far": sample(PPO, "far", VecNormalize),
        "ppo-normalized-far_entries": sample(PPO, "far_entries", clipped, policy="MultiInput"),
        "ppo-stacked-table": sample(PPO, "table", stacked),
        "ppo-stacked-normalized-far": sample(PPO, "far", VecNormalize, stacked),
        "a2c-vector": sample(A2C, "vector"),
        "a2c-planes": sample(A2C, "planes", policy="Cnn", net=apart),
        "a2c-heights": sample(A2C, "heights", policy="Cnn", net={"normalize_images": False}),
        "a2c-mixed_control": sample(A2C, "mixed_control", policy="MultiInput"),
        "maskable-vector": sample(MaskablePPO, "vector"),
        "maskable-cell": sample(MaskablePPO, "cell"),
        "maskable-table": sample(MaskablePPO, "table"),
        "maskable-picture": sample(MaskablePPO, "picture", policy="Cnn"),
        "maskable-mixed": sample(MaskablePPO, "mixed", policy="MultiInput"),
        "dqn-vector": sample(DQN, "vector", tau=0.5, target_update_interval=40, exploration_final_eps=0.1, **replay),
        "dqn-board": sample(DQN, "board"),
        "dqn-stacked-picture": sample(DQN, "picture", stacked, policy="Cnn", net={"net_arch": None}),
        "dqn-mixed": sample(DQN, "mixed", policy="MultiInput"),
        "sac-control": sample(SAC, "control", net={"net_arch": {"pi": [8], "qf": [6, 5]}, "n_critics": 3}, **replay),
        "sac-normalized-far": sample(SAC, "far", VecNormalize, ent_coef=0.2),
        "sac-planes": sample(SAC, "planes", policy="Cnn", net={"share_features_extractor": True}),
        "sac-mixed_control": sample(SAC, "mixed_control", policy="MultiInput"),
        "td3-control": sample(TD3, "control", net={"net_arch": {"pi": [8], "qf": [6, 5]}}, **drifting, **smoothed),
        "td3-mixed_control": sample(TD3, "mixed_control", policy="MultiInput"),
        "ddpg-control": sample(DDPG, "control", action_noise=NormalActionNoise(np.zeros(2), np.full(2, 0.25))),
        "ddpg-her-goal": sample(DDPG, "goal", net={"n_critics": 2}, **hindsight),
        "tqc-control": sample(TQC, "control", net={"n_quantiles": 5}, top_quantiles_to_drop_per_net=1),
        "tqc-her-normalized-goal": sample(TQC, "goal", VecNormalize, replay_buffer_kwargs=goals, **hindsight),
        "qrdqn-vector": sample(QRDQN, "vector", net={"n_quantiles": 4}),
        "ppo-sde-control": sample(PPO, "control", use_sde=True, sde_sample_freq=4),
        "ppo-sde-squashed-control": sample(PPO, "control", net={"squash_output": True}, use_sde=True),
        "a2c-sde-stacked-table_control": sample(
            A2C, "table_control", stacked, net=lean | {"full_std": False}, use_sde=True
        ),
        "sac-sde-control": sample(SAC, "control", use_sde=True, **replay),
        "tqc-sde-stacked-table_control": sample(TQC, "table_control", stacked, net=lean, use_sde=True),
    }


def unsupported() -> dict[str, Any]:
    return {
        "TRPO": sample(TRPO, "control"),
        "RecurrentPPO": sample(RecurrentPPO, "vector", policy="MlpLstm", net={"lstm_hidden_size": 2}),
        "clip_mean": sample(SAC, "control", net={"clip_mean": 3.0}, use_sde=True),
        "Doubling": sample(PPO, "vector", net={"features_extractor_class": Doubling}),
    }


@torch.no_grad()
def scramble(model: Any) -> None:
    """Make every layer matter, and targets differ. The values repeat, so that convolutions compress to little."""
    for weight in model.policy.parameters():
        values = torch.randn(251).repeat(weight.numel() // 251 + 1)[: weight.numel()].view_as(weight)
        weight.copy_(values * (1.2 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1))
    for optimizer in (getattr(module, "optimizer", None) for module in model.policy.modules()):
        for moments in optimizer.state.values() if optimizer else ():
            for value in moments.values():
                value.zero_()


@torch.no_grad()
def inspect(model: Any, observation: Any) -> torch.Tensor:
    """What only further learning would use."""
    policy = model.policy
    seen = policy.obs_to_tensor(observation)[0]
    if isinstance(model, DQN):
        return torch.cat([policy.q_net(seen), policy.q_net_target(seen)], 1)
    if isinstance(model, QRDQN):
        return torch.cat(
            [network(seen).mT.flatten(1) for network in (policy.quantile_net, policy.quantile_net_target)], 1
        )
    if isinstance(model, OffPolicyAlgorithm):
        action = policy._predict(seen, deterministic=True)
        is_td3 = isinstance(model, TD3)
        own = policy.actor_target(seen) if is_td3 else policy.actor.action_dist.distribution.stddev.log()
        values = [network(seen, action) for network in (policy.critic, policy.critic_target)]
        return torch.cat(
            [own, *(each.flatten(1) if isinstance(model, TQC) else torch.cat(each, 1) for each in values)], 1
        )
    distribution = policy.get_distribution(seen)
    # That of a squashed one is taken before tanh.
    entropy = distribution.distribution.entropy().sum(1) if model.use_sde else distribution.entropy()
    return torch.stack([policy.predict_values(seen)[:, 0], entropy], 1)


def answers(model: Any) -> dict[str, np.ndarray]:
    env, found = model.get_env(), defaultdict(list)
    env.env_method("rewind")
    observation = env.reset()
    for step in range(STEPS):
        masks = {"action_masks": np.stack(env.env_method("action_masks"))} if isinstance(model, MaskablePPO) else {}
        actions = model.predict(observation, deterministic=True, **masks)[0]
        found["actions"].append(actions[0])
        if step < INSPECTED:
            found["inspected"].append(inspect(model, observation)[0].numpy())
        observation = env.step(actions)[0]
    return {name: np.stack(values) for name, values in found.items()}


def record(folder: Path) -> None:
    for name, model in supported().items():
        model.learn(32)
        if normalizer := model.get_vec_normalize_env():
            normalizer.training = False
            normalizer.save(folder / f"{name}.pkl")
        # Until the policy has more than one answer.
        for _ in range(50):
            scramble(model)
            if len(np.unique((expected := answers(model))["actions"], axis=0)) > 1:
                break
        model.save(folder / name)
        np.savez(folder / name, **expected)
    for name, model in unsupported().items():
        model.save(folder / f"refused-{name}")
    envs, net = make_vec_env("CartPole-v1", 4, seed=0), {"net_arch": [16]}
    begun = PPO("MlpPolicy", envs, 3e-3, n_steps=64, batch_size=128, policy_kwargs=net, seed=0)
    begun.learn(1024).save(folder / "cartpole")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made, zipfile.ZipFile(OUTPUT, "w", zipfile.ZIP_LZMA) as archive:
        record(Path(made))
        for path in sorted(Path(made).iterdir()):
            archive.write(path, path.name)
