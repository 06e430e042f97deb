"""What a fresh interpreter needs in order to make the same envs as its parent would."""

import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym

from rl_lightning.envs.generators import GENERATORS
from rl_lightning.envs.making import EnvRecipe, making_seed
from rl_lightning.envs.workers.pickling import dump_for_worker, load_in_worker
from rl_lightning.errors import ConfigError
from rl_lightning.naming import resolve_factory


@dataclass(frozen=True)
class Handover:
    """The pickled recipe and Gymnasium registry, the command line, and a seed for what constructors draw."""

    recipe: bytes
    specs: dict[str, bytes]
    argv: list[str]
    seed: int

    @classmethod
    def of(cls, recipe: EnvRecipe) -> "Handover":
        recipe = _detached_from_main(recipe)
        try:
            pickled = dump_for_worker(recipe)
            if isinstance(recipe.env, str) and recipe.env in gym.registry:
                dump_for_worker(gym.registry[recipe.env])
        except Exception as error:
            raise ConfigError(
                f"The env cannot be sent to a worker: {error}. Create that object inside the env, or set "
                "--data.num_env_workers 0."
            ) from error
        # A callable may make any id, so all go, except those that cannot.
        specs = {}
        for name, spec in gym.registry.items():
            with suppress(Exception):
                specs[name] = dump_for_worker(spec)
        return cls(pickled, specs, sys.argv, making_seed())

    def accept(self) -> EnvRecipe:
        """Set the worker up, and return the recipe."""
        sys.argv = self.argv
        # For what a module draws as it is imported, which is then the same in every worker.
        for generator in GENERATORS.values():
            generator.seed(self.seed)
        # A module that is imported here registers its ids once more.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        for name, spec in self.specs.items():
            with suppress(Exception):
                gym.registry[name] = load_in_worker(spec)
        try:
            return load_in_worker(self.recipe)
        except Exception as error:
            raise ConfigError(
                f"A worker cannot load the env: {error}. Put its module on sys.path, or set --data.num_env_workers 0."
            ) from error


def _detached_from_main(recipe: EnvRecipe) -> EnvRecipe:
    """Look up the names that point into the user's script, which a worker never runs."""
    env = recipe.env
    if isinstance(env, str) and env.startswith("__main__:"):
        name = env.removeprefix("__main__:")
        env = found if callable(found := getattr(sys.modules["__main__"], name, None)) else name
    wrappers = [resolve_factory(each, "wrapper") if _is_in_main(each) else each for each in recipe.wrappers]
    return replace(recipe, env=env, wrappers=wrappers)


def _is_in_main(wrapper: Any) -> bool:
    path = wrapper.get("class_path") if isinstance(wrapper, Mapping) else wrapper
    return isinstance(path, str) and path.startswith(("__main__.", "__main__:"))


def environment(visible_devices: str | None) -> dict[str, str]:
    """A worker's environment variables."""
    variables = dict(os.environ)
    # OpenBLAS, MKL and torch follow OpenMP's setting unless they have their own. Apple's BLAS does not.
    variables.setdefault("VECLIB_MAXIMUM_THREADS", variables.setdefault("OMP_NUM_THREADS", "1"))
    if visible_devices is not None:
        variables["CUDA_VISIBLE_DEVICES"] = visible_devices
        # EGL does not hide devices, so MuJoCo has to be told which one to render on.
        variables.pop("MUJOCO_EGL_DEVICE_ID", None)
        if (first := visible_devices.partition(",")[0]).isdigit():
            variables["MUJOCO_EGL_DEVICE_ID"] = first
    return variables
