"""Minari datasets, in HDF5, Arrow or parquet.

Minari's own reader decodes every image of an episode at once, and may run the env that a dataset names.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Text

from rl_lightning.data.demonstrations.hdf5 import Hdf5File
from rl_lightning.data.demonstrations.recording import NOT_NUMBERS, Recording, arrow_to_numpy, decode_image, require
from rl_lightning.envs import trees
from rl_lightning.envs.observations import entry_of
from rl_lightning.errors import DemonstrationError

log = logging.getLogger(__name__)

_OUTCOMES = {"reward": ("rewards",), "terminated": ("terminations",)}
_MASK = ("infos", "action_mask")
_EPISODE = re.compile(r"(?:episode_)?(\d+)")


class MinariRecording(Recording):
    def __init__(self, path: Path) -> None:
        super().__init__(path / "data" if (path / "data/metadata.json").is_file() else path)
        metadata = json.loads((self.path / "metadata.json").read_text(encoding="utf-8-sig"))
        self._format = metadata.get("data_format", "hdf5")
        self._hdf5 = Hdf5File(self.path / "main_data.hdf5")
        self.format = f"Minari ({self._format})"
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise DemonstrationError(f"{path} does not record its spaces. Write it again with Minari 0.5 or later.")
        deserialize = require("minari.serialization").deserialize_space
        self.spaces = deserialize(metadata["observation_space"]), deserialize(metadata["action_space"])
        self._places: dict[str, trees.Path] = dict(_OUTCOMES)
        for root, space in zip(("observation", "action"), self.spaces, strict=True):
            for place, leaf in trees.leaves(space):
                name = trees.dotted(root, place).replace("observation.action_mask", "action_mask")
                self._places[name] = (f"{root}s", *place)
                if isinstance(leaf, Text) and root == "observation":
                    self._add_text(name)
                if not isinstance(leaf, trees.LEAF_SPACES):
                    self.unusable[name] = NOT_NUMBERS
                    continue
                entry = entry_of(place, leaf)
                is_image = entry.kind == "pixels" or (entry.is_picture and self.is_depth(name))
                (self.images if root == "observation" and is_image else self.shapes)[name] = entry.shape
        self.shapes |= dict.fromkeys(_OUTCOMES, ())
        self.lengths = dict(self._find_lengths(total := metadata["total_episodes"]))
        if len(self.lengths) < total:
            log.warning("%s lists %d episodes, and holds %d of them.", path, total, len(self.lengths))
        if self.lengths and "action_mask" not in self.shapes:
            self._places["action_mask"] = _MASK
            with suppress(KeyError, ValueError):
                self.shapes["action_mask"] = self._whole(min(self.lengths), "action_mask").shape[1:]

    def _find_lengths(self, total: int) -> Iterator[tuple[int, int]]:
        """An episode beyond the total was still being written."""

        def numbers(names: Any) -> list[int]:
            return sorted(int(found[1]) for found in map(_EPISODE.fullmatch, names) if found)[:total]

        if self._format == "hdf5":
            with self._hdf5 as file:
                yield from ((number, len(file.get(f"episode_{number}/rewards", ()))) for number in numbers(file))
            return
        for number in numbers(folder.name for folder in self.path.iterdir() if folder.is_dir()):
            try:
                yield number, json.loads((self.path / f"{number}/metadata.json").read_bytes())["total_steps"]
            except (OSError, KeyError, ValueError):
                yield number, len(self._whole(number, "reward")) - 1

    def read(self, episode: int, column: str) -> np.ndarray:
        values = self._whole(episode, column)
        # Arrow flattens rows, and pads every column to the observations' length.
        is_padded = self._format != "hdf5" and not column.startswith(("observation", "action_mask"))
        return values.reshape(len(values), *self.shapes.get(column, ()))[: self.lengths[episode] if is_padded else None]

    def _whole(self, episode: int, column: str) -> np.ndarray:
        with self._open(episode, column) as leaf:
            return leaf[()] if self._format == "hdf5" else arrow_to_numpy(leaf)

    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        shape = self.images[column]
        with self._open(episode, column) as leaf:
            rows = leaf[start:stop]
        if self._format == "hdf5":
            encoded = None if rows.shape[1:] == shape else [row.tobytes() for row in rows]
        else:
            encoded = None if hasattr(rows, "value_lengths") else rows.to_pylist()
        if encoded is not None:
            return np.stack([decode_image(image, shape) for image in encoded])
        return rows if self._format == "hdf5" else arrow_to_numpy(rows).reshape(-1, *shape)

    def has_final_frame(self, episode: int, column: str) -> bool:
        # Arrow's columns are all as long, and a parquet file's frames would have to be read to be counted.
        with self._open(episode, column if self._format == "hdf5" else "reward") as leaf:
            return len(leaf) > self.lengths[episode]

    def opened(self) -> AbstractContextManager[Any]:
        return self._hdf5 if self._format == "hdf5" else super().opened()

    @contextmanager
    def _open(self, episode: int, column: str) -> Iterator[Any]:
        place = self._places[column]
        if self._format == "hdf5":
            keys = (f"_index_{key}" if isinstance(key, int) else key for key in place)
            with self._hdf5 as file:
                yield file["/".join([f"episode_{episode}", *keys])]
            return
        path = self.path / str(episode) / f"part-0.{self._format}"
        if self._format == "parquet":
            file = require("pyarrow.parquet").ParquetFile(path)
            table = file.read([".".join(map(str, place))], use_threads=False)
        else:
            table = require("pyarrow.feather").read_table(path, memory_map=True, use_threads=False)
        values = table[place[0]].combine_chunks()
        for key in place[1:]:
            values = values.field(str(key))
        yield values
