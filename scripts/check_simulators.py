"""Train, resume, test and export on a real simulator, on the CPU or a GPU, and print what each stage scored.

    python scripts/check_simulators.py mjlab [--steps 200000] [--num-envs 64] [--device cuda]

Each simulator pins its own packages, so install it with rl-lightning in a virtual environment of its own: `mjlab`,
`mani-skill` or `playground`. ManiSkill's CPU back end has one env.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import lightning as L
from speed.robots import recipe

import rl_lightning as rl


def mjlab(num_envs: int, device: str) -> Any:
    import mjlab.tasks  # noqa: F401
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg("Mjlab-Cartpole-Balance")
    config.scene.num_envs, config.episode_length_s = num_envs, 10.0
    return ManagerBasedRlEnv(config, device)


def maniskill(num_envs: int, device: str, is_wrapped: bool = False) -> Any:
    import gymnasium as gym
    import sapien.wrapper.urdf_loader

    if device == "cpu":
        # A material asks for a graphics card, even where nothing is drawn.
        for module in (sapien.render, sapien.pysapien.render, sapien.wrapper.urdf_loader):
            module.RenderMaterial = MagicMock
    import mani_skill.envs  # noqa: F401
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    env = gym.make("PushCube-v1", num_envs=num_envs, sim_backend=f"physx_{device}", render_backend="none")
    return ManiSkillVectorEnv(env) if is_wrapped else env


def playground(device: str) -> Any:
    from mujoco_playground import registry

    return registry.load("CartpoleBalance", config_overrides={"impl": "jax"})


MAKERS = {
    "mjlab": mjlab,
    "maniskill": maniskill,
    "maniskill-vector": partial(maniskill, is_wrapped=True),
    "playground": playground,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("simulator", choices=MAKERS)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--num-envs", type=int, default=64)
    parser.add_argument("--episodes", type=int, default=16)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    data = partial(
        rl.EnvDataModule,
        MAKERS[options.simulator],
        env_kwargs={"device": options.device},
        num_envs=options.num_envs,
        total_steps=options.steps,
        val_every=0,
        test_episodes=options.episodes,
        normalize_observations="unclipped",
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = partial(
            rl.make_trainer, accelerator=options.device, devices=1, logger=False, enable_progress_bar=False
        )
        last, returns = Path(folder, "ppo", "last.ckpt"), {}
        for stage, stop in (("after one round", 1), ("resumed to the end", -1)):
            L.seed_everything(0)
            model, fit = recipe([64, 64]), trainer(last.parent, max_steps=stop)
            fit.fit(model, data(), ckpt_path=last if last.exists() else None)
            curves = sorted(name for name in fit.callback_metrics if name.startswith("env/"))
            returns[stage] = fit.test(model, data(), verbose=False)[0]["test/return"]
        rl.export_onnx(rl.load_policy(last), Path(folder, "policy.onnx"))
        for other in (rl.A2C(), rl.SAC(batch_size=32, replay_ratio=1 / options.num_envs)):
            trainer(Path(folder, type(other).__name__)).fit(other, data(total_steps=300 * options.num_envs))
    print(f"PPO's test returns: {returns}\nThe simulator's curves: {curves}\nA2C and SAC ran, and PPO was exported.")


if __name__ == "__main__":
    main()
