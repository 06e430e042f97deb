"""Named arrays in one npz or HDF5 file: D4RL's keys, and the layouts of Stable Baselines and imitation."""

import zipfile
from pathlib import Path

import numpy as np

from rl_lightning.data.demonstrations.flat import EPISODE_COLUMNS, FlatRecording
from rl_lightning.data.demonstrations.hdf5 import Hdf5File, Listing, list_arrays
from rl_lightning.data.demonstrations.matching import refuse_unusable
from rl_lightning.data.demonstrations.naming import Naming, setting
from rl_lightning.data.demonstrations.recording import ACTIONS, WHOLE_OBSERVATIONS, is_hidden
from rl_lightning.errors import DemonstrationError


def is_npz(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


class NpzRecording(FlatRecording):
    """An array in a group, such as `infos/goal`, is the column `infos.goal`. Pickled arrays are never read."""

    format = "npz"

    def __init__(self, path: Path, naming: Naming) -> None:
        super().__init__(path, naming)
        listing = self._list()
        self._names = {name.replace("/", "."): name for name in listing}
        arrays = {column: listing[name] for column, name in self._names.items()}
        steps = self._count_steps(arrays)
        # imitation lists where each episode starts, and keeps its final observation among the others.
        self._cuts = self._whole("indices") if {"indices", "acts"} <= arrays.keys() else None
        if self._cuts is not None:
            # `terminal` is true of every whole episode, even one that ran out of time.
            arrays.pop("terminal", None)
        self._longer: set[str] = set()
        for column, (shape, dtype) in arrays.items():
            if self._cuts is not None and column == "obs" and shape[:1] == (steps + len(self._cuts) + 1,):
                self._longer.add(column)
            elif shape[:1] != (steps,):
                self.unusable[column] = f"it has {shape[0] if shape else 0:,} rows for {steps:,} steps"
                continue
            # A task is not passed over in silence: reading it says that it is pickled.
            if dtype.hasobject and self.format == "npz" and column != "task":
                self.unusable[column] = "it is pickled, and so is never read"
            else:
                self._add_array(column, shape[1:], dtype)
        self.layout.update(column for column in arrays if column.startswith(("infos", "metadata")))
        seen = [column for column in self.shapes if column.partition(".")[0] in WHOLE_OBSERVATIONS]
        self._divide(steps, self._edges(steps), seen)

    def _count_steps(self, arrays: Listing) -> int:
        actions = self._naming.columns.get("action", ())
        actions += tuple(name for name in arrays if name.partition(".")[0] in ACTIONS)
        for column in actions:
            if column in arrays and arrays[column][0]:
                return arrays[column][0][0]
        raise DemonstrationError(
            f"{self.path} has no array of actions. Name one with {setting('action: COLUMN')}. "
            f"It has: {', '.join(list(arrays)[:20]) or 'none'}."
        )

    def _edges(self, steps: int) -> np.ndarray | None:
        if self._cuts is not None:
            self._has_rollouts, self.format = True, "imitation's npz"
            if (np.diff([0, *self._cuts, steps]) < 1).any():
                raise DemonstrationError(f"The indices of {self.path} must rise, and stay below its {steps:,} steps.")
            return np.isin(np.arange(1, steps + 1), self._cuts)
        if columns := self._named("episode", EPISODE_COLUMNS):
            ids = np.column_stack([self._whole(column) for column in columns])
            return np.append((ids[1:] != ids[:-1]).any(1), True)
        if "episode_starts" in self.shapes:
            self._has_rollouts, self.format = True, "Stable Baselines' npz"
            self.layout.add("episode_starts")
            return np.roll(self._flags("episode_starts"), -1)
        self.format = f"D4RL's keys in {self.format}"
        return None

    def _list(self) -> Listing:
        """From the arrays' headers alone."""
        found, headers = {}, {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
        with zipfile.ZipFile(self.path) as archive:
            for name in archive.namelist():
                if name.endswith(".npy") and not is_hidden(name):
                    with archive.open(name) as file:
                        shape, _, dtype = headers[min(2, np.lib.format.read_magic(file)[0])](file)
                    found[name.removesuffix(".npy")] = shape, dtype
        return found

    def _whole(self, column: str) -> np.ndarray:
        with np.load(self.path, allow_pickle=False) as arrays:
            return arrays[self._names[column]]

    def _steps(self, column: str) -> np.ndarray:
        refuse_unusable(self, [] if column in self.texts else [column])
        values = self._whole(column)
        return np.delete(values, self._final_rows(len(values)), axis=0) if column in self._longer else values

    def _finals(self, column: str) -> tuple[np.ndarray, np.ndarray] | None:
        if column not in self._longer:
            return super()._finals(column)
        assert self._cuts is not None
        values = self._whole(column)
        return values[self._final_rows(len(values))], np.isin(self._stops, [*self._cuts, self._stops[-1]])

    def _final_rows(self, rows: int) -> np.ndarray:
        assert self._cuts is not None
        return np.append(self._cuts + np.arange(len(self._cuts)), rows - 1).astype(int)


class Hdf5Recording(NpzRecording):
    """Its images stay in the file until they are needed."""

    format = "HDF5"

    def __init__(self, path: Path, naming: Naming) -> None:
        self._file = Hdf5File(path)
        super().__init__(path, naming)

    def _list(self) -> Listing:
        with self._file as file:
            return list_arrays(file)

    def _whole(self, column: str) -> np.ndarray:
        with self._file as file:
            return file[self._names[column]][()]

    def has_final_frame(self, episode: int, column: str) -> bool:
        return f"next_{column}" in self.images

    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        length, end = self.lengths[episode], self._stops[self._places[episode]]
        with self._file as file:
            frames = file[self._names[column]][end - length + start : end - length + min(stop, length)]
            if stop > length and self.has_final_frame(episode, column):
                frames = np.concatenate([frames, file[self._names[f"next_{column}"]][end - 1 : end]])
        return frames.reshape(-1, *self.images[column])
