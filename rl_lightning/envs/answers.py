"""Reading what `reset` and `step` return, and saying whose fault it is when that fails."""

import re
import traceback
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from rl_lightning.errors import EnvError, RLLightningError, Stopped

RESET = "reset(seed=..., options=...) must return (observation, info), as Gymnasium envs do"
STEP = "step() must return (observation, reward, terminated, truncated, info), as Gymnasium envs do"
# Where an env that resets within a step leaves the observation that ended the episode.
FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_SCALARS = (float, int, np.floating, np.integer, np.bool_)
_READERS = re.compile(r"rl_lightning\.(?!envs\.tasks)|gymnasium\.spaces\.|numpy\.|torch\.|contextlib")


def as_numbers(name: str, value: Any) -> np.ndarray:
    """An array on the host, from lists or from tensors on any device."""
    try:
        array = value if type(value) is np.ndarray and value.dtype.kind != "O" else np.asarray(_on_host(value))
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise EnvError(f"{name} must hold numbers, but is {' '.join(repr(value).split()):.80}")
    return array


def _on_host(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # NumPy has no bfloat16.
        return (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
    if isinstance(value, np.ndarray):
        return _on_host(value.tolist()) if value.dtype == object else value
    if isinstance(value, list | tuple) and value and not isinstance(value[0], _SCALARS):
        return [_on_host(item) for item in value]
    return value.get() if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get") else value


def one_number(name: str, value: Any) -> Any:
    """Envs with an action of shape (1,) often return rewards and flags of that shape too."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, Number) or (value is None and name != "reward"):
        return float(value or 0)  # type: ignore[arg-type]
    array = as_numbers(f"step()'s {name}", value)
    if array.size != 1:
        raise several_values(name, array)
    return array.item()


def several_values(name: str, values: np.ndarray) -> EnvError:
    objectives = " Weight and sum several objectives in a wrapper, such as TransformReward." * (name == "reward")
    return EnvError(
        f"step() gave {values.tolist()!r:.60} as {name}, where one value belongs.{objectives} "
        "For several agents, set multi_agent to true"
    )


def read_reset(answer: Any) -> tuple[Any, Any]:
    """The observation and the info. The info of several envs or agents may be a list."""
    if type(answer) is tuple and len(answer) == 2 and type(answer[1]) is dict:
        return answer
    if not (isinstance(answer, tuple | list) and len(answer) == 2 and _is_info(answer[1])):
        raise EnvError(f"{RESET}, but gave {_summary(answer)}")
    return answer[0], answer[1] or {}


def read_step(answer: Any) -> tuple[Any, Any, Any, Any, Any]:
    if type(answer) is tuple and len(answer) == 5 and type(answer[4]) is dict:
        return answer
    if not (isinstance(answer, tuple | list) and len(answer) == 5):
        old = ". Split old Gym's `done` into terminated and truncated" * (_summary(answer) == "4 values")
        raise EnvError(f"{STEP}, but gave {_summary(answer)}{old}")
    if not _is_info(answer[4]):
        raise EnvError(f"step()'s info must be a dict, but is {answer[4]!r:.60}")
    return answer[0], answer[1], answer[2], answer[3], answer[4] or {}


def _is_info(value: Any) -> bool:
    each = value if isinstance(value, list | tuple) else [value]
    return all(info is None or isinstance(info, Mapping) for info in each)


def _summary(answer: Any) -> str:
    return f"{len(answer)} values" if isinstance(answer, tuple | list) else f"one {type(answer).__name__}"


def blame(subject: str, error: BaseException, contract: str = "") -> BaseException:
    """An error that names the env, and says that it raised only if it did. `contract` is what the call must return."""
    if isinstance(error, Stopped):
        return error
    if isinstance(error, SystemExit):
        return EnvError(f"{subject} called sys.exit({error.code!r}) before the run was over")
    if isinstance(error, RLLightningError):
        blamed = EnvError(f"{subject}: {error}")
        blamed.__suppress_context__ = True
        return blamed
    what = f"{type(error).__name__}: {error}"
    is_misread = contract and _is_misread(error)
    blamed = EnvError(
        f"{subject}: {contract}. Reading it failed ({what})" if is_misread else f"{subject} raised {what}"
    )
    blamed.__cause__ = error
    return blamed


def _is_misread(error: BaseException) -> bool:
    """None of the env's code was running, or one of Gymnasium's wrappers could not call or unpack what it wraps."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_misfit = re.search(r"values to unpack|cannot unpack|\breset\(\) got an unexpected keyword", str(error))
    is_wrapper = modules[-1].startswith(
        ("gymnasium.core", "gymnasium.wrappers", "gymnasium.vector", "pettingzoo.utils")
    )
    return all(map(_READERS.match, modules)) or bool(is_misfit and is_wrapper)
