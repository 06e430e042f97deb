"""Check that a policy does the task that it is told, also in words that it never trained on.

    python scripts/check_tasks.py --seeds 0 1 2

A point must reach a ball or a box, which lie at random. Every layout is demonstrated for both tasks, so only the text
tells them apart. It needs the pretrained extra, and takes under two minutes for each seed on one core.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import lightning as L
import numpy as np

from rl_lightning import ConfigError, DiffusionPolicy, EnvDataModule

TASKS = ("go to the red ball", "go to the blue box")
NEW_WORDINGS = (
    ("move to the red ball", "move to the blue box"),
    ("reach the red sphere", "reach the blue cube"),
    ("head over to the ball", "head over to the box"),
    ("please touch the crimson ball", "please touch the navy box"),
    ("drive towards the round red thing", "drive towards the square blue thing"),
)
NO_TASKS = (
    *("make me a sandwich", "empty the dishwasher", "where are my glasses", "halt", "turn around", "qqq zzz"),
    *("book a flight to Rome", "go to bed", "go to the green door", "go to the red box", "go to either of them"),
    "touch the ball and the box",
)
MODEL = {"lr": 2e-3, "lr_warmup_steps": 100, "batch_size": 64, "n_obs_steps": 1, "horizon": 4, "n_action_steps": 2}
MODEL |= {"hidden_sizes": [32], "level_size": 16, "prediction": "velocity", "sampler": "ddim", "sampling_steps": 10}
LAYOUTS, TEST_LAYOUTS, STEPS, SPEED, NEAR = 100, 100, 16, 0.1, 0.1


def layouts(count: int, seed: int) -> np.ndarray:
    """[count, object, xy], from the point. The two lie at least 60° apart."""
    rng = np.random.default_rng(seed)
    angles = np.cumsum([rng.uniform(0, 2 * np.pi, count), rng.uniform(np.pi / 3, 5 * np.pi / 3, count)], 0).T
    return rng.uniform(0.6, 1, (count, 2, 1)) * np.stack([np.cos(angles), np.sin(angles)], -1)


def demonstrate(path: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    for layout in layouts(LAYOUTS, seed=0):
        for goal, task in enumerate(TASKS):
            objects = layout
            for step in range(STEPS):
                action = objects[goal] / max(SPEED, np.linalg.norm(objects[goal]))
                rows.append((objects.ravel(), action, task, step == STEPS - 1))
                objects = objects - SPEED * (action + rng.normal(0, 0.2, 2))
    np.savez(path, **dict(zip(("obs.objects", "actions", "task", "timeouts"), zip(*rows, strict=True), strict=True)))


def train(path: Path, steps: int, seed: int, drop: list[str], text_encoder: str | None = None):
    L.seed_everything(seed, verbose=False)
    model = DiffusionPolicy(**MODEL, text_encoder=text_encoder)
    trainer = L.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer.fit(model, EnvDataModule(demonstrations=path, drop_observations=drop, total_steps=steps, val_every=0))
    return model.policy


def success(policy, wordings: tuple[str, str]) -> float:
    """The share of episodes that end at the object that was named, over new layouts and both tasks."""
    objects, goals = np.tile(layouts(TEST_LAYOUTS, seed=1), (2, 1, 1)), np.repeat([0, 1], TEST_LAYOUTS)
    policy.reset(seed=range(len(goals)))
    for _ in range(STEPS):
        actions = policy.act_batch({"objects": objects.reshape(-1, 4), "task": np.take(wordings, goals)})
        objects = objects - SPEED * actions[:, None]
    return np.mean(np.linalg.norm(objects[np.arange(len(goals)), goals], axis=-1) < NEAR)


def is_refused(policy, text: str) -> bool:
    try:
        policy.texts.taken_for(text)
    except ConfigError:
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text_encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options, is_met = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as folder:
        demonstrate(path := Path(folder, "tasks.npz"))
        for seed in options.seeds:
            told, untold = (success(train(path, options.steps, seed, drop), TASKS) for drop in ([], ["task"]))
            policy = train(path, options.steps, seed, [], options.text_encoder)
            new = [success(policy, wordings) for wordings in NEW_WORDINGS]
            refused = sum(is_refused(policy, text) for text in NO_TASKS)
            print(
                f"Seed {seed}: {told:.1%} with the task and {untold:.1%} without. With the text encoder, "
                f"{success(policy, TASKS):.1%}, and {np.mean(new):.1%} in new words: {np.round(new, 3).tolist()}. "
                f"It refuses {refused} of {len(NO_TASKS)} texts that mean neither task.",
                flush=True,
            )
            is_met &= told >= 0.9 and untold < 0.6 and np.mean(new) > 0.8
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
