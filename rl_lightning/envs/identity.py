"""What an env is, whatever made it."""

import inspect
from functools import partial
from types import FunctionType
from typing import Any

import gymnasium as gym

from rl_lightning.describing import INCIDENTAL, describe_value, digest, importable_name, ingredients, kept_arguments

_ADDED_BY_MAKE = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def describe_env(env: Any) -> dict[str, Any]:
    """Plain data that is equal for two copies of one env: its `name`, `arguments`, `wrappers` and `packages`.

    `is_whole` is false if a layer does not tell all that it was given.
    """
    layers = [env]
    while hasattr(inner := getattr(layers[-1], "__dict__", {}).get("env"), "step") and inner not in layers:
        layers.append(inner)
    *outer, bare = [each for each in layers[:-1] if not _is_ours(each)] + layers[-1:]
    spec = getattr(bare, "__dict__", {}).get("spec")
    known = gym.registry.get(getattr(spec, "id", ""))
    if spec and known:
        given, usual = describe_value(spec.kwargs), describe_value(known.kwargs)
        arguments = {key: value for key, value in given.items() if key not in INCIDENTAL and usual.get(key) != value}
        name, is_whole = spec.id, True
    else:
        name, (arguments, is_whole) = importable_name(type(bare), ":") or type(bare).__name__, kept_arguments(bare)
    wrappers, limit = [], None
    for layer in reversed(outer):
        recorded = vars(layer).get("_saved_kwargs")
        own, tells_all = kept_arguments(layer) if recorded is None else (describe_value(recorded), True)
        is_whole &= tells_all
        if type(layer) is gym.wrappers.TimeLimit and limit is None:
            limit = own["max_episode_steps"]
        elif not isinstance(layer, _ADDED_BY_MAKE):
            wrappers.append({type(layer).__name__: own})
    if limit != (known and known.max_episode_steps):
        arguments["max_episode_steps"] = limit or -1
    packages = sorted({type(each).__module__.partition(".")[0] for each in (*outer, bare)} - {"rl_lightning"})
    return {"name": name, "arguments": arguments, "wrappers": wrappers, "is_whole": is_whole, "packages": packages}


def _is_ours(layer: Any) -> bool:
    return type(layer).__module__.startswith("rl_lightning.")


def describe_maker(maker: Any, made: dict[str, Any] | None) -> dict[str, Any]:
    """The `name` and `arguments` of an env. Where no import path says what `maker` is, also its `wrappers` and `code`.

    Args:
        maker: An id or a callable.
        made: What `describe_env` says of an env that it made, if there is one.
    """
    if name := maker if isinstance(maker, str) else importable_name(maker, ":"):
        return {"name": name, "arguments": {}}
    if isinstance(maker, partial) and not maker.args and (name := importable_name(maker.func, ":")):
        given = {key: value for key, value in maker.keywords.items() if key not in INCIDENTAL}
        return {"name": name, "arguments": describe_value(given)}
    code = digest(describe_value(maker))
    if made is None:
        return {"name": f"callable {code}", "arguments": {}}
    return made | {"code": None if made["is_whole"] and _only_constructs(maker) else code}


def _only_constructs(maker: Any) -> bool:
    """Any other function may change an env that it has made, as in `env.unwrapped.gravity = 3`."""
    if isinstance(maker, FunctionType) and maker.__name__ == "<lambda>":
        called = [each for each in ingredients(maker) if callable(each) or str(each).startswith("LOAD_")]
    else:
        called = [maker.func if isinstance(maker, partial) else maker]
    return all(
        each is gym.make or each is gym.make_vec or (inspect.isclass(each) and importable_name(each)) for each in called
    )
