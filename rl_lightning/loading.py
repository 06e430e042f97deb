"""A policy with no Trainer: from a checkpoint, or new."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from os import PathLike
from typing import Any

import torch

from rl_lightning import ALGORITHMS, checks
from rl_lightning.algorithms.base import Algorithm
from rl_lightning.envs.making import EnvRecipe, start_envs
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.naming import import_named, look_up, parameters
from rl_lightning.policies.base import Policy
from rl_lightning.policies.games.lineup import Lineup
from rl_lightning.runtime.persistence import check_spaces
from rl_lightning.sb3_names import refuse_arguments


def load_policy(ckpt_path: str | PathLike[str], device: str | torch.device = "cpu", trust: bool = False) -> Policy:
    """Open a checkpoint's policy. It needs no environment, Trainer or MLflow, and never reads a replay buffer.

    Args:
        ckpt_path: Any checkpoint of a run.
        device: Where the policy computes.
        trust: Import and run the code that the checkpoint names, such as a user's encoder or algorithm.
    """
    policy = Algorithm.load_from_checkpoint(ckpt_path, map_location=device, trust=trust).policy
    return policy.eval().requires_grad_(False)


def make_policy(
    name: str,
    env: str | Callable[..., Any] | None = None,
    device: str | torch.device = "cpu",
    *,
    env_kwargs: dict[str, Any] | None = None,
    ckpt_path: str | PathLike[str] | None = None,
    trust: bool = False,
    **overrides: Any,
) -> Policy:
    """An algorithm's policy, ready to act: untrained and scaled by the env's bounds, or with a checkpoint's weights.

    Args:
        name: An algorithm, such as `diffusion` or `tdmpc`, in any letter case.
        env: What it is to act in, as `EnvDataModule` takes it. A checkpoint needs none, and is checked against one.
        device: Where the policy computes.
        env_kwargs: Passed to the env.
        ckpt_path: Any checkpoint of a run of that algorithm.
        trust: Import and run the code that the checkpoint names.
        overrides: The algorithm's arguments, such as `n_action_steps`. They replace a checkpoint's.
    """
    algorithm = import_named(look_up(str(name), ALGORITHMS) or checks.one_of("name", name, ALGORITHMS), "algorithm")
    refuse_arguments(algorithm, overrides.keys() - parameters(algorithm).keys())
    recipe = None if env is None else EnvRecipe(env, env_kwargs or {})
    if ckpt_path is not None:
        model = algorithm.load_from_checkpoint(ckpt_path, trust=trust, **overrides)
        if recipe is not None:
            saved = model.policy.spaces
            recipe = replace(recipe, image_size=saved.image_size, is_game=bool(saved.sides))
            check_spaces(saved, _spaces_of(recipe), training=False)
    elif recipe is None:
        raise ConfigError("A policy takes its shapes from an env or a checkpoint. Give env or ckpt_path.")
    else:
        model, spaces = algorithm(**overrides), _spaces_of(recipe)
        model.build_for(model.adapt_spaces(replace(spaces, normalize_observations=True)))
        model.refuse_idle_arguments()
        model.policy.normalizer.start_from_bounds(spaces)
        for side in model.policy.sides if isinstance(model.policy, Lineup) else ():
            side.policy.normalizer.start_from_bounds(side.policy.spaces)
        model.load_pretrained()
        model.initialize([])
    return model.policy.to(device).eval().requires_grad_(False)


def _spaces_of(recipe: EnvRecipe) -> Spaces:
    with closing(start_envs(recipe, 1)) as envs:
        return replace(envs.spaces, masked="action_mask" in envs.reset([0] * envs.num_envs))
