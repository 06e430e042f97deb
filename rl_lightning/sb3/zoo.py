"""One env's entry in a hyperparameter file of RL Baselines3 Zoo. The zoo evaluates its text; here it is only parsed."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.yaml_text import read_scalar

_ATARI_MARKS = ("ALE/", "NoFrameskip-")


def read_entry(path: Path, env: str | None) -> tuple[str | None, dict[str, Any]]:
    """The env's id, unless the entry is for many, and its settings. A file with one entry needs no `env`."""
    try:
        entries = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not plain YAML: {' '.join(str(error).split()):.200}") from None
    entries = entries if isinstance(entries, dict) else {}
    entries = {str(name): entry for name, entry in entries.items() if isinstance(entry, dict)}
    if not any(entry.keys() & {"policy", "n_timesteps"} for entry in entries.values()):
        raise ConfigError(f"{path} is not a zoo file, which lists a policy and n_timesteps under each env's id.")
    if env is None and len(entries) > 1:
        raise ConfigError(f"{path} has entries for {', '.join(entries):.200}. Choose one with --data.env.")
    env = env or next(iter(entries))
    names = env, env.rpartition(":")[2], *["atari"] * any(mark in env for mark in _ATARI_MARKS), "default"
    entry = next((entries[name] for name in names if name in entries), None)
    if entry is None:
        hint = did_you_mean(env, entries) or f" It has: {', '.join(entries):.200}."
        raise ConfigError(f"{path} has no entry for {env}.{hint}")
    return None if env in ("atari", "default") else env, {str(name): _plain(value) for name, value in entry.items()}


def _plain(value: Any) -> Any:
    """Numbers, literals and `dict(...)` as data. Any other expression stays text."""
    if isinstance(value, str):
        value = read_scalar(value)
    if isinstance(value, str) and value.lstrip().startswith(("dict(", "{", "[", "(")):
        with suppress(SyntaxError, ValueError, RecursionError):
            return _parsed(ast.parse(value.strip(), mode="eval").body)
    return int(value) if isinstance(value, float) and value.is_integer() and value > 1 else value


def _parsed(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name("dict"), [], keywords):
            return {str(each.arg): _parsed(each.value) for each in keywords}
        case ast.Dict(keys, values):
            return {str(key and _parsed(key)): _parsed(value) for key, value in zip(keys, values, strict=True)}
        case ast.List(items) | ast.Tuple(items):
            return list(map(_parsed, items))
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return ast.literal_eval(node)
    return ast.unparse(node)
