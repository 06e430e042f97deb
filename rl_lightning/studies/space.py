"""What a sweep varies."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rl_lightning import checks
from rl_lightning.errors import ConfigError

Settings = dict[str, Any]
MAX_GRID = 100_000
_RESERVED = ("seed_everything", "run_dir", "name", "experiment", "resources", "monitor", "monitor_mode")


@dataclass
class Range:
    """Whole numbers if both ends are."""

    low: float
    high: float
    log: bool = False

    def suggest(self, trial: Any, key: str) -> float:
        is_whole = isinstance(self.low, int) and isinstance(self.high, int)
        return (trial.suggest_int if is_whole else trial.suggest_float)(key, self.low, self.high, log=self.log)


class Space:
    """A grid, a search, or neither, which is one trial. Each maps the key of a flag to a list or a range."""

    def __init__(self, grid: Mapping[str, Any], search: Mapping[str, Any]) -> None:
        if grid and search:
            raise ConfigError("A sweep has a grid or a search, not both. A search takes lists too.")
        self.is_search = bool(search)
        self.axes: dict[str, Any] = dict(_axes(search or grid, "search" if search else "grid"))
        for key, axis in self.axes.items():
            if key.partition(".")[0] in _RESERVED or key == "data.seed":
                raise ConfigError(f"A sweep cannot vary {key}.{' Use --seeds.' * ('seed' in key)}")
            if isinstance(axis, Range) and not search:
                raise ConfigError(f"grid.{key} must be a list. For a range, use --search.{key}.")
        self.size = None if search else checks.count("The grid", math.prod(map(len, self.axes.values())), 1, MAX_GRID)

    def samples(self) -> Iterator[Settings]:
        """A few points that between them have every choice and both ends of every range."""
        lists = {key: [axis.low, axis.high] if isinstance(axis, Range) else axis for key, axis in self.axes.items()}
        for index in range(max(map(len, lists.values()), default=1)):
            yield {key: values[min(index, len(values) - 1)] for key, values in lists.items()}

    def choose(self, trial: Any) -> Settings:
        """A grid goes by the trial's number, which the storage gives out once across all machines."""
        if not self.is_search:
            point = next(itertools.islice(itertools.product(*self.axes.values()), trial.number, None))
            return dict(zip(self.axes, point, strict=True))
        # Optuna stores only scalar choices.
        return {
            key: axis.suggest(trial, key)
            if isinstance(axis, Range)
            else json.loads(trial.suggest_categorical(key, [json.dumps(choice) for choice in axis]))
            for key, axis in self.axes.items()
        }


def _axes(tree: Mapping[str, Any], section: str, prefix: str = "") -> Iterator[tuple[str, list[Any] | Range]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, list) and value:
            yield key, value
        elif isinstance(value, dict) and value and not any(isinstance(each, list | dict) for each in value.values()):
            if not {"low", "high"} <= value.keys() <= {"low", "high", "log"}:
                raise _neither(f"{section}.{key}.{next(iter(value))}" if len(value) == 1 else f"{section}.{key}")
            checks.number(f"{section}.{key}.high", value["high"], checks.number(f"{section}.{key}.low", value["low"]))
            if checks.one_of(f"{section}.{key}.log", value.get("log", False), (True, False)):
                checks.positive(f"With log, {section}.{key}.low", value["low"])
            yield key, Range(**value)
        elif isinstance(value, dict) and value:
            yield from _axes(value, section, f"{key}.")
        else:
            raise _neither(f"{section}.{key}")


def _neither(key: str) -> ConfigError:
    return ConfigError(f"{key} must be a list such as '[32, 64]', or a range such as '{{low: 1, high: 9, log: true}}'.")
