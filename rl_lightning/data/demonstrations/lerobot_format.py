"""LeRobot datasets, v2.1 (files per episode) and v3.0 (episodes share files): parquet, with images or videos."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.recording import Recording, arrow_to_numpy, decode_image, require
from rl_lightning.data.demonstrations.video import read_video
from rl_lightning.envs.observations import Columns, has_channels_last
from rl_lightning.errors import DemonstrationError

VERSIONS = ("v3.0", "v2.1", "v2.0")
_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


class LeRobotRecording(Recording):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._info = json.loads((path / "meta/info.json").read_text(encoding="utf-8"))
        if (version := self._info["codebase_version"]) not in VERSIONS:
            raise DemonstrationError(f"{path} is a LeRobot dataset {version}. Convert it to v2.1 or v3.0.")
        self._shares_files = version == "v3.0"
        self._episodes = {row["episode_index"]: row for row in self._read_episode_list()}
        self.lengths = {number: row["length"] for number, row in sorted(self._episodes.items())}
        self.shapes, self.images = {}, {}
        for name, feature in self._info["features"].items():
            shape = tuple(feature["shape"])
            if feature["dtype"] in ("video", "image"):
                # Some datasets list the channels first, but frames are decoded with them last.
                self.images[name] = shape if has_channels_last(shape) else (*shape[1:], shape[0])
            elif feature["dtype"] != "string" and name not in _BOOKKEEPING:
                self.shapes[name] = shape
        self._stored = tuple(self.shapes)
        if "next.reward" in self.shapes:
            self.shapes["reward"] = ()

    def _read_episode_list(self) -> list[dict[str, Any]]:
        if not self._shares_files:
            lines = (self.path / "meta/episodes.jsonl").read_text(encoding="utf-8").splitlines()
            return [json.loads(line) for line in lines if line.strip()]
        files = [require("pyarrow.parquet").ParquetFile(path) for path in self.path.glob("meta/episodes/*/*.parquet")]
        return [
            row
            for file in files
            for row in file.read([name for name in file.schema_arrow.names if "stats/" not in name]).to_pylist()
        ]

    def read(self, episode: int) -> Columns:
        table, columns = self._rows(episode, self._stored), {}
        for name in self._stored:
            try:
                columns[name] = arrow_to_numpy(table[name].combine_chunks())
            except (KeyError, ValueError) as error:
                raise ValueError(f"column {name}: {error}") from None
        if "next.reward" in columns:
            columns["reward"] = columns["next.reward"].ravel()
        # `next.done` marks every episode's last frame, so alone it does not tell an ending from a time limit.
        if "next.done" in columns and "next.success" in columns:
            columns["terminated"] = np.logical_and(columns["next.done"], columns["next.success"]).ravel()
        return columns

    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        stop, fps = min(stop, self.lengths[episode]), self._info["fps"]
        if video := self._video(episode, column):
            begins = self._episodes[episode].get(f"videos/{column}/from_timestamp", 0.0)
            return read_video(video, begins + np.arange(start, stop) / fps, tolerance=0.49 / fps)
        images = self._rows(episode, (column,))[column][start:stop].to_pylist()
        return np.stack([decode_image(image["bytes"], self.images[column]) for image in images])

    def check(self, episode: int, column: str, is_action: bool) -> None:
        if column in self.images and (video := self._video(episode, column)):
            video.stat()

    def _video(self, episode: int, column: str) -> Path | None:
        is_video = self._info["features"][column]["dtype"] == "video"
        return self._file("video_path", episode, f"videos/{column}", video_key=column) if is_video else None

    def _rows(self, episode: int, columns: tuple[str, ...]) -> Any:
        path = self._file("data_path", episode, "data")
        table, episodes = _read_parquet(path, columns, path.stat().st_mtime_ns)
        rows = np.flatnonzero(episodes == episode)
        return table.slice(rows[0] if len(rows) else 0, len(rows))

    def _file(self, template: str, episode: int, prefix: str, **fields: Any) -> Path:
        if self._shares_files:
            fields |= {name: self._episodes[episode][f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        else:
            fields |= {"episode_chunk": episode // self._info["chunks_size"], "episode_index": episode}
        relative = os.path.normpath(self._info[template].format(**fields))
        if os.path.isabs(relative) or relative.startswith(os.pardir):
            raise ValueError(f"its {template} leads out of the dataset's folder")
        return self.path / relative


@lru_cache(maxsize=4)
def _read_parquet(path: Path, columns: tuple[str, ...], modified: int) -> tuple[Any, np.ndarray]:
    """Some columns of a file, and each row's episode. Arrow's threads would not survive a fork."""
    table = require("pyarrow.parquet").ParquetFile(path).read([*columns, "episode_index"], use_threads=False)
    return table, table["episode_index"].to_numpy()
