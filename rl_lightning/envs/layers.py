"""Reaching through an env's wrappers. `Envs.apply` runs these wherever the env lives."""

import copy
from typing import Any, NamedTuple

from gymnasium import ObservationWrapper
from gymnasium.vector import AutoresetMode, VectorEnv, VectorObservationWrapper
from gymnasium.wrappers import FrameStackObservation

from rl_lightning.errors import ConfigError, did_you_mean

DECLARE_AUTORESET = "Set metadata['autoreset_mode'] to one of gymnasium.vector.AutoresetMode"
# The names under which envs and wrappers keep a time limit.
_LIMITS = ("_max_episode_steps", "max_episode_steps", "max_episode_length", "max_steps", "max_cycles", "horizon")


def layers(env: Any) -> list[Any]:
    """The env's wrappers from the outside in, then the env itself."""
    if env is getattr(env, "unwrapped", env):
        return [env]
    # PettingZoo's converters and ManiSkill's vector env keep what they wrap under other names.
    inner = next((vars(env)[name] for name in ("env", "aec_env", "_env") if name in vars(env)), env.unwrapped)
    return [env, *layers(inner)]


def stacks(env: Any) -> list[list[Any]]:
    """The layers of each env that this one steps: its own, and inside them those of a `SyncVectorEnv`'s envs."""
    held = getattr(env.unwrapped, "envs", ()) if isinstance(env, VectorEnv) else ()
    return [[*layers(env), *layers(each)] for each in held] or [layers(env)]


def changes_observations(env: Any) -> bool:
    """Whether a wrapper does, which an observation inside an info gets past."""
    kinds = ObservationWrapper | VectorObservationWrapper | FrameStackObservation
    return any(isinstance(layer, kinds) for layer in layers(env))


def has(layer: Any, name: str) -> bool:
    """Unlike `hasattr`, not fooled by a wrapper that forwards reads but would keep what is set on it."""
    return name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name)


def owner(env: Any, name: str) -> Any:
    """The outermost layer that has an attribute."""
    for layer in layers(env):
        if has(layer, name) or (layer is getattr(env, "unwrapped", env) and hasattr(layer, name)):
            return layer
    known = {known for layer in layers(env) for known in dir(layer)}
    raise ConfigError(f"The env has no attribute or method {name!r}.{did_you_mean(name, known)}")


def found(env: Any, name: str) -> Any:
    """The outermost layer's attribute of that name, or None."""
    return next((getattr(layer, name) for layer in layers(env) if has(layer, name)), None)


def assign(env: Any, name: str, value: Any) -> None:
    if isinstance(env, VectorEnv) and hasattr(env.unwrapped, "call"):
        env.unwrapped.set_attr(name, [value] * env.num_envs)  # type: ignore[attr-defined]
    else:
        # Each env gets its own list or array, as it would in a worker or after a resume.
        setattr(owner(env, name), name, copy.deepcopy(value))


def bare_ids(env: Any) -> set[int]:
    return {id(stack[-1]) for stack in stacks(env)}


def declared_autoreset(env: Any) -> AutoresetMode | None:
    # Gymnasium's vector envs write their mode into metadata that every env of the class shares.
    metadata = getattr(env, "metadata", None) or {}
    given = getattr(layers(env)[-1], "autoreset_mode", None) or metadata.get("autoreset_mode")
    spelled = "".join(filter(str.isalpha, str(getattr(given, "value", given)))).lower()
    mode = next((each for each in AutoresetMode if each.value.lower() == spelled), None)
    if given and not mode:
        raise ConfigError(f"The vector env's autoreset mode, {given!r}, is unknown. {DECLARE_AUTORESET}.")
    return mode


class Declared(NamedTuple):
    """What an env says of itself. `time_limit` is 0 if it names none."""

    is_deterministic: bool
    time_limit: int


def declared(env: Any) -> Declared:
    stack = stacks(env)[0]
    specs = [vars(layer).get("spec") or getattr(type(layer), "spec", None) for layer in stack]
    limits = [getattr(layer, name) for layer in stack for name in _LIMITS if has(layer, name)]
    is_deterministic = not any(getattr(spec, "nondeterministic", False) for spec in specs)
    return Declared(is_deterministic, max((each for each in limits if type(each) is int), default=0))
