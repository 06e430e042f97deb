"""One library on one work, in a process of its own: `python -m speed.runners LIBRARY WORK SEED DEVICE RETURNS_FILE`."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from speed.stopwatch import make_env
from speed.works import BUFFER_CAPACITY, DQN_TARGET_UPDATE_STEPS, TD3_NOISE, WARMUP_STEPS, WORKS, Work


def ours(work: Work, returns: Path, seed: int, device: str, compile: bool | str = "auto") -> None:
    import rl_lightning as rl

    # As for the command line, one of our names imports Lightning, which is the quicker order.
    make_trainer = rl.make_trainer
    import lightning as L

    L.seed_everything(seed)
    common: dict[str, Any] = {"lr": work.lr, "compile": compile}
    if not work.is_atari:
        common["hidden_sizes"] = [work.width] * 2
    replay = common | {"batch_size": work.batch_size, "warmup_steps": WARMUP_STEPS}
    replay |= {"round_steps": work.steps_per_round, "replay_ratio": work.updates / work.steps_per_round}
    model = {
        "a2c": partial(rl.A2C, rollout_steps=work.round_steps, **common),
        "ppo": partial(
            rl.PPO, rollout_steps=work.round_steps, batch_size=work.batch_size, epochs=work.updates, **common
        ),
        "dqn": partial(rl.DQN, target_update_every=DQN_TARGET_UPDATE_STEPS, **replay),
        "sac": partial(rl.SAC, **replay),
        "td3": partial(rl.TD3, noise_std=TD3_NOISE, **replay),
        "tqc": partial(rl.TQC, **replay),
    }[work.algorithm]()
    data = rl.EnvDataModule(
        partial(make_env, work, returns),
        num_envs=work.num_envs,
        num_env_workers=work.cores if work.is_atari else 0,
        total_steps=work.total_steps,
        frame_stack=4 if work.is_atari else 1,
        buffer=rl.ReplayBuffer(BUFFER_CAPACITY) if isinstance(model, rl.ReplayAlgorithm) else None,
        val_every=0,
    )
    trainer: Any = make_trainer(accelerator=device, devices=1)
    # MLflow would be imported by a thread during the first seconds of training. That is start-up, and is timed as such.
    trainer.logger.store.connect()
    trainer.fit(model, data)


def stable_baselines(work: Work, returns: Path, seed: int, device: str, package: str) -> None:
    from speed.sb3_vector import NativeVecEnv
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

    env = partial(make_env, work, returns)
    arguments: dict[str, Any] = {"learning_rate": work.lr, "seed": seed, "device": device}
    if work.is_atari:
        # Forking only shortens the start. Its image policies want an axis for channels.
        frames = [lambda: gym.wrappers.ReshapeObservation(env(), (84, 84, 1))] * work.num_envs
        envs: Any = VecFrameStack(SubprocVecEnv(frames, start_method="fork"), 4)
    else:
        envs = NativeVecEnv(env()) if work.is_vector else DummyVecEnv([env] * work.num_envs)
        arguments["policy_kwargs"] = {"net_arch": [work.width] * 2}
    replay = {"batch_size": work.batch_size, "train_freq": work.round_steps, "gradient_steps": work.updates}
    replay |= {"learning_starts": WARMUP_STEPS, "buffer_size": BUFFER_CAPACITY}
    arguments |= {
        "a2c": {"n_steps": work.round_steps},
        "ppo": {"n_steps": work.round_steps, "batch_size": work.batch_size, "n_epochs": work.updates},
        "dqn": replay | {"target_update_interval": DQN_TARGET_UPDATE_STEPS},
        "sac": replay,
        "td3": replay | {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, TD3_NOISE))},
        "tqc": replay,
    }[work.algorithm]
    package = "sb3_contrib" if (package, work.algorithm) == ("stable_baselines3", "tqc") else package
    algorithm = getattr(__import__(package), work.algorithm.upper())
    model = algorithm("CnnPolicy" if work.is_atari else "MlpPolicy", envs, **arguments)
    model.learn(work.total_steps - work.steps_per_round)
    # The last round's first step stops the clock, so the rest of it would only be a wait.
    envs.step(np.stack([envs.action_space.sample()] * work.num_envs))
    envs.close()


def torchrl(work: Work, returns: Path, seed: int, device: str) -> None:
    from speed.with_torchrl import train

    train(work, partial(make_env, work, returns), seed, device)


def rejax(work: Work, returns: Path, seed: int, device: str) -> None:
    from speed.with_rejax import train

    train(work, returns, seed)


RUNNERS: dict[str, Callable[..., None]] = {
    "ours": ours,
    "ours-compiled": partial(ours, compile=True),
    "ours-eager": partial(ours, compile=False),
    "sb3": partial(stable_baselines, package="stable_baselines3"),
    "sbx": partial(stable_baselines, package="sbx"),
    "torchrl": torchrl,
    "rejax": rejax,
}

if __name__ == "__main__":
    library, name, seed, device, path = sys.argv[1:]
    RUNNERS[library](WORKS[name], Path(path), int(seed), device)
