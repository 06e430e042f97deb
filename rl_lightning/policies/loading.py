"""A trained policy from a checkpoint."""

from os import PathLike

import torch

from rl_lightning.algorithms.base import Algorithm
from rl_lightning.policies.base import Policy


def load_policy(path: str | PathLike[str], device: str | torch.device = "cpu", trust: bool = False) -> Policy:
    """Open a checkpoint's policy. It needs no environment, Trainer or MLflow, and never reads a replay buffer.

    Args:
        path: Any checkpoint of a run.
        device: Where the policy computes.
        trust: Import and run the code that the checkpoint names, such as a user's encoder or algorithm.
    """
    policy = Algorithm.load_from_checkpoint(path, map_location=device, trust=trust).policy
    return policy.eval().requires_grad_(False)
