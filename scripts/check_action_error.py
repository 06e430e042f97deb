"""Check that ACT and flow matching predict a robot's recorded actions better than repeating its current state does.

    python scripts/check_action_error.py my-arm/

The recording's `observation.state` must be in its actions' units, as commanded joint positions are. Cameras are left
out. The errors are mean absolute ones in those units, of the final weights, on the test episodes.
"""

import argparse
import sys

import lightning as L
import numpy as np
import torch

from rl_lightning import ACT, Algorithm, DiffusionPolicy, EnvDataModule, Imitation, StepProgressBar

CHUNK = 15
SHARED = {"lr_schedule": "cosine", "lr_warmup_steps": 100, "batch_size": 64, "n_obs_steps": 2, "n_action_steps": CHUNK}
SHARED |= {"scaling": "standard", "action_origin": "state", "frame_differences": True}
TRANSFORMER = {"lr": 1e-3, "horizon": CHUNK, "token_size": 64, "hidden_sizes": [128], "dropout": 0}
TRANSFORMER |= {"encoder_layers": 2, "posterior_layers": 1}
FLOW = {"lr": 2e-3, "objective": "flow", "sampling_steps": 4, "horizon": CHUNK + 1, "hidden_sizes": [64]}
FLOW |= {"level_size": 32, "kernel_size": 3, "activation": "silu"}
MODELS = {"ACT": (ACT, TRANSFORMER), "Flow": (DiffusionPolicy, FLOW)}


def errors(model: Algorithm, path: str, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The policy's and the repeated state's, at each step of a chunk."""
    data = EnvDataModule(
        demonstrations=path, demo_columns={"state": "observation.state"}, total_steps=steps, val_every=steps
    )
    trainer = L.Trainer(logger=False, enable_checkpointing=False, num_sanity_val_steps=0, callbacks=StepProgressBar())
    trainer.fit(model, data)
    policy = model.policy.eval()
    table = data.demonstrations.table("test", policy, Imitation(1, CHUNK), clip=False)
    batch = table.gather(table.anchors)
    with torch.inference_mode():
        chunks, _ = policy.predict(policy.prepare_batch(batch), policy.initial_memory(len(table)), deterministic=False)
    print(f"{len(table):,} chunks of {len(table.episodes)} test episodes.")
    # With no env, action vectors are in the recording's units.
    guesses = chunks.cpu().numpy(), batch["observation.state"][:, -1:]
    own, repeated = (np.abs(guess - batch["action"]).mean((0, 2)) for guess in guesses)
    return own, repeated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("demonstrations")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = {}
    for name, (algorithm, arguments) in MODELS.items():
        L.seed_everything(options.seed)
        rows[name], repeated = errors(algorithm(**SHARED | arguments), options.demonstrations, options.steps)
    print(f"| | The next action | The next {CHUNK} |\n|---|---|---|")
    for name, error in (rows | {"Repeating the state": repeated}).items():
        print(f"| {name} | {error[0]:.4f} | {error.mean():.4f} |")
    sys.exit(any((error >= repeated).any().item() for error in rows.values()))


if __name__ == "__main__":
    main()
