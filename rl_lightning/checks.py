"""Range checks for constructor arguments. Each returns the value, so it reads as an assignment."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, TypeVar

from rl_lightning.errors import ConfigError, did_you_mean

T = TypeVar("T")

MAX_LAYER_WIDTH = 65_536
MAX_ROWS = 10_000_000


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and -math.inf < float(value) < math.inf


def count(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """A whole number in a range; `1e5` is as good as `100_000`."""
    if not _is_finite(value) or value != int(value) or value < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if maximum is not None and value > maximum:
        raise ConfigError(f"{name} must be at most {maximum:,}, not {int(value):,}.")
    return int(value)


def odd(name: str, value: Any, minimum: int = 1) -> int:
    if count(name, value, minimum, MAX_LAYER_WIDTH) % 2 == 0:
        raise ConfigError(f"{name} must be odd, not {value}.")
    return int(value)


def number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """A finite number in a closed range."""
    if not _is_finite(value) or not minimum <= value <= maximum:
        if maximum < math.inf:
            wanted = f"between {minimum:g} and {maximum:g}"
        else:
            wanted = f"a number of at least {minimum:g}" if minimum > -math.inf else "a finite number"
        raise ConfigError(f"{name} must be {wanted}, not {value!r}.")
    return float(value)


def fraction(name: str, value: Any) -> float:
    return number(name, value, 0, 1)


def positive(name: str, value: Any) -> float:
    if not _is_finite(value) or value <= 0:
        raise ConfigError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def positive_fraction(name: str, value: Any) -> float:
    return fraction(name, positive(name, value))


def one_of(name: str, value: T, options: Iterable[Any]) -> T:
    options = list(options)
    if value not in options:
        hint = did_you_mean(str(value), map(str, options))
        raise ConfigError(f"{name} must be one of {', '.join(map(str, options))}, not {value!r}.{hint}")
    return value


def widths(name: str, value: Any) -> tuple[int, ...]:
    """Layer widths, such as `[64, 64]`."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise ConfigError(f"{name} must be a list of layer widths such as [64, 64], not {value!r}.")
    return tuple(count(f"Each of {name}", width, maximum=MAX_LAYER_WIDTH) for width in value)
