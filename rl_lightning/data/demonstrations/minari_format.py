"""Minari datasets, in HDF5, Arrow or parquet.

Minari's own reader decodes every image of an episode at once, and may run the env that a dataset names.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.recording import Recording, arrow_to_numpy, decode_image, require
from rl_lightning.envs import trees
from rl_lightning.envs.observations import Columns, entry_of
from rl_lightning.errors import DemonstrationError

_OUTCOMES = {"reward": ("rewards",), "terminated": ("terminations",)}
_MASK = ("infos", "action_mask")


class MinariRecording(Recording):
    """`path` is the dataset's `data` folder."""

    has_final_observations = True

    def __init__(self, path: Path) -> None:
        self.path = path
        metadata = json.loads((path / "metadata.json").read_text(encoding="utf-8"))
        self._format = metadata["data_format"]
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise DemonstrationError(f"{path} does not record its spaces. Write it again with Minari 0.5 or later.")
        deserialize = require("minari.serialization").deserialize_space
        self.spaces = deserialize(metadata["observation_space"]), deserialize(metadata["action_space"])
        self._places: dict[str, trees.Path] = dict(_OUTCOMES)
        self.shapes, self.images = dict.fromkeys(_OUTCOMES, ()), {}
        for root, space in zip(("observation", "action"), self.spaces, strict=True):
            for place, leaf in trees.leaves(space):
                if isinstance(leaf, trees.LEAF_SPACES):
                    name = trees.dotted(root, place).replace("observation.action_mask", "action_mask")
                    is_image = root == "observation" and entry_of(place, leaf).kind == "pixels"
                    (self.images if is_image else self.shapes)[name] = tuple(leaf.shape or ())
                    self._places[name] = (f"{root}s", *place)
        self.lengths = {number: self._length(number) for number in range(metadata["total_episodes"])}
        if self.lengths and "action_mask" not in self.shapes:
            with suppress(KeyError):
                self.shapes["action_mask"] = self._small(0, {"action_mask": _MASK})["action_mask"].shape[1:]
                self._places["action_mask"] = _MASK

    def _length(self, episode: int) -> int:
        with self._open(episode, ["rewards"]) as source:
            return len(source["rewards"]) - (self._format != "hdf5")

    def read(self, episode: int) -> Columns:
        columns = self._small(episode, {name: self._places[name] for name in self.shapes})
        for name, values in columns.items():
            # Arrow flattens rows, and pads every column to the observations' length.
            rows = None if name.startswith(("observation", "action_mask")) else self.lengths[episode]
            columns[name] = values.reshape(len(values), *self.shapes[name])[:rows]
        return columns

    def _small(self, episode: int, places: dict[str, trees.Path]) -> Columns:
        with self._open(episode, [str(place[0]) for place in places.values()]) as source:
            leaves = {name: self._leaf(source, place) for name, place in places.items()}
            return {name: leaf[()] if self._format == "hdf5" else arrow_to_numpy(leaf) for name, leaf in leaves.items()}

    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        shape = self.images[column]
        with self._open(episode, ["observations"]) as source:
            rows = self._leaf(source, self._places[column])[start:stop]
        if self._format == "hdf5":
            encoded = None if rows.shape[1:] == shape else [row.tobytes() for row in rows]
        else:
            encoded = None if hasattr(rows, "value_lengths") else rows.to_pylist()
        if encoded is not None:
            return np.stack([decode_image(image, shape) for image in encoded])
        return rows if self._format == "hdf5" else arrow_to_numpy(rows).reshape(-1, *shape)

    @contextmanager
    def _open(self, episode: int, columns: list[str]) -> Iterator[Any]:
        if self._format == "hdf5":
            with require("h5py").File(self.path / "main_data.hdf5", "r") as file:
                yield file[f"episode_{episode}"]
            return
        path = self.path / str(episode) / f"part-0.{self._format}"
        if self._format == "parquet":
            yield require("pyarrow.parquet").ParquetFile(path).read(sorted(set(columns)), use_threads=False)
        else:
            yield require("pyarrow.feather").read_table(path, memory_map=True, use_threads=False)

    def _leaf(self, source: Any, place: trees.Path) -> Any:
        if self._format == "hdf5":
            return source["/".join(f"_index_{key}" if isinstance(key, int) else key for key in place)]
        values = source[place[0]].combine_chunks()
        for key in place[1:]:
            values = values.field(str(key))
        return values
