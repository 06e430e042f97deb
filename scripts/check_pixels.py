"""Check that a small Diffusion Policy learns from PushT's images: compare its held-out loss with a blind one's.

    python scripts/check_pixels.py pusht.zip

Both see the agent's position. It takes about a quarter of an hour on one core.
"""

import argparse
import sys

import lightning as L

from rl_lightning import DiffusionPolicy, EnvDataModule, StepProgressBar

MODEL = {
    "lr": 2e-3,
    "lr_warmup_steps": 100,
    "batch_size": 32,
    "n_obs_steps": 1,
    "hidden_sizes": [32, 64],
    "level_size": 32,
    "activation": "silu",
    "prediction": "velocity",
    "scaling": "standard",
    "action_origin": "agent_pos",
    "channels": [16, 32],
    "num_keypoints": 16,
    "crop_fraction": 1.0,
}


def held_out_loss(path: str, drop: list[str], steps: int, seed: int, **arguments: object) -> float:
    L.seed_everything(seed)
    data = EnvDataModule(
        "pusht",
        env_kwargs={"obs_type": "pixels", "max_steps": 1},
        image_size=[48, 48],
        drop_observations=drop,
        demonstrations=path,
        demo_val_fraction=0.1,
        num_workers=0,
        total_steps=steps,
        val_every=steps,
    )
    trainer = L.Trainer(logger=False, enable_checkpointing=False, num_sanity_val_steps=0, callbacks=StepProgressBar())
    trainer.fit(DiffusionPolicy(**MODEL | arguments), data)
    return trainer.callback_metrics["val/loss"].item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("demonstrations")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    seeing, blind = (
        held_out_loss(options.demonstrations, drop, options.steps, options.seed) for drop in ([], ["pixels"])
    )
    print(f"Held-out loss: {seeing:.4f} with images, {blind:.4f} without: {1 - seeing / blind:.0%} lower.")
    sys.exit(seeing > 0.9 * blind)


if __name__ == "__main__":
    main()
