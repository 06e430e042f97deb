"""robomimic's HDF5, which MimicGen and LIBERO write too: a group `data/demo_N` for each episode."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.hdf5 import Hdf5File, list_arrays
from rl_lightning.data.demonstrations.naming import Naming
from rl_lightning.data.demonstrations.recording import Recording
from rl_lightning.errors import DemonstrationError

_EPISODE = re.compile(r"demo_(\d+)")


def is_robomimic(path: Path) -> bool:
    with Hdf5File(path) as file:
        return hasattr(file.get("data"), "keys") and any(map(_EPISODE.fullmatch, file["data"]))


class RobomimicRecording(Recording):
    """`obs/KEY` is the column `obs.KEY`, and its final observation comes from `next_obs/KEY`.

    `dones` marks successes, after which an episode may go on. Named as `terminated`, the first of them ends it.
    """

    format, is_log, is_a_robots = "robomimic", True, True

    def __init__(self, path: Path, naming: Naming) -> None:
        super().__init__(path)
        self._file = Hdf5File(path)
        with self._file as file:
            numbers = {name: int(found[1]) for name in file["data"] if (found := _EPISODE.fullmatch(name))}
            self._episodes = {numbers[name]: f"data/{name}" for name in sorted(numbers, key=numbers.__getitem__)}
            self._list_columns(file[next(iter(self._episodes.values()))])
            ending = [self._names[each] for each in naming.columns.get("terminated", ()) if each in self.shapes]
            self.lengths = {number: _count_steps(file[name], ending) for number, name in self._episodes.items()}
            for mask, names in file.get("mask", {}).items():
                self.groups[mask] = [numbers[name] for name in names[()].astype(str).tolist() if name in numbers]
            with suppress(KeyError, TypeError, ValueError):
                self.fps = float(json.loads(file["data"].attrs["env_args"])["env_kwargs"]["control_freq"])
        self.facts["Endings"] = f"at the first {' and '.join(ending)}" if ending else "none terminates"
        if self.groups:
            self.facts["Subsets"] = ", ".join(f"{name} ({len(each):,})" for name, each in self.groups.items())

    def _list_columns(self, episode: Any) -> None:
        arrays = {name: each for name, each in list_arrays(episode).items() if not name.startswith("next_obs/")}
        if not any(name.partition("/")[0] == "obs" for name in arrays):
            raise DemonstrationError(
                f"{self.path} is a raw robomimic file, with the simulator's states and no observations. Extract them "
                "with robomimic's dataset_states_to_obs.py."
            )
        self._names = {name.replace("/", "."): name for name in arrays}
        for column, name in self._names.items():
            self._add_array(column, arrays[name][0][1:], arrays[name][1])
        self.layout.add("states")

    def opened(self) -> Hdf5File:
        return self._file

    def read(self, episode: int, column: str) -> np.ndarray:
        return self._rows(episode, column, 0, self.lengths[episode] + self.has_final_frame(episode, column))

    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        return self._rows(episode, column, start, stop).reshape(-1, *self.images[column])

    def has_final_frame(self, episode: int, column: str) -> bool:
        return column.partition(".")[0] == "obs" and self._has(episode, f"next_{self._names[column]}")

    def _has(self, episode: int, name: str) -> bool:
        with self._file as file:
            return f"{self._episodes[episode]}/{name}" in file

    def _rows(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        group, name, length = self._episodes[episode], self._names[column], self.lengths[episode]
        with self._file as file:
            rows = file[f"{group}/{name}"][start : min(stop, length)]
            if stop > length and self.has_final_frame(episode, column):
                return np.concatenate([rows, file[f"{group}/next_{name}"][length - 1 : length]])
            return rows


def _count_steps(episode: Any, ending: list[str]) -> int:
    if ending and (is_over := np.all([episode[name][()].ravel() for name in ending], axis=0)).any():
        return int(is_over.argmax()) + 1
    return len(episode.get("actions", ()))
