"""Check that DreamerV3's open-loop prediction follows the ball in MinAtar Breakout.

    rl-lightning fit --config dreamerv3/minatar-breakout --run_dir runs/breakout
    python scripts/check_imagination.py runs/breakout/last.ckpt --picture imagination.png

The model sees an episode's first steps, and then only its actions. A hit is the ball's likeliest cell being its cell.
"""

import argparse
import sys

import numpy as np
import torch

from rl_lightning import DreamerV3, rollout
from rl_lightning.envs.making import EnvRecipe
from rl_lightning.runtime.pictures import comparison

CONTEXT, AHEAD, EPISODES = 5, 10, 200
BALL = 1


def as_batch(model: DreamerV3, observations: list[np.ndarray], actions: list[int]) -> dict[str, torch.Tensor]:
    """One window [1, time, ...]. Its first row stands for the step before the episode."""
    rows = len(observations) + 1
    columns = {
        "observation": np.stack([observations[0], *observations]),
        "action": np.array([0, *actions, 0], np.float32)[:, None],
        "first": np.arange(rows) == 1,
    }
    batch = model.policy.prepare_batch(columns) | model.policy.initial_memory(rows)
    return {name: column[None] for name, column in batch.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--picture", help="where to draw the first episode that lasts long enough")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, env = DreamerV3.load_from_checkpoint(options.checkpoint).eval(), EnvRecipe("MinAtar/Breakout-v1").make()
    hits: list[list[bool]] = [[] for _ in range(AHEAD)]
    for seed in range(EPISODES):
        played = rollout(env, model.policy, max_steps=CONTEXT + AHEAD - 1, seed=seed, deterministic=False)
        observations = [*played.observations, played.final_observation]
        if len(observations) <= CONTEXT:
            continue
        real, imagined = model.predict_open_loop(as_batch(model, observations, played.actions), CONTEXT)
        grids = (each["observation"][0, CONTEXT:].view(-1, 100, 4) for each in (real, imagined))
        for tally, hit in zip(hits, torch.eq(*(grid[..., BALL].argmax(1) for grid in grids)).tolist(), strict=False):
            tally.append(hit)
        if options.picture and len(observations) == CONTEXT + AHEAD:
            comparison(model.policy.spaces, real, imagined, CONTEXT).savefig(options.picture, dpi=90)
            options.picture = None
    for ahead, tally in enumerate(hits, 1):
        print(f"{ahead:2} steps ahead: {np.mean(tally):.0%} of {len(tally)} episodes")
    print(f"All: {(share := np.mean(np.concatenate(hits))):.0%}. A guess would hit 1%.")
    sys.exit(int(share < 0.5))


if __name__ == "__main__":
    main()
