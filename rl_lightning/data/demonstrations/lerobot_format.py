"""LeRobot datasets, v2.1 (files per episode) and v3.0 (episodes share files): parquet, with images or videos."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.data.demonstrations.hub import Download
from rl_lightning.data.demonstrations.lerobot_video import Clip, find_overlaps, restore_depth
from rl_lightning.data.demonstrations.parquet import EpisodeFile
from rl_lightning.data.demonstrations.recording import (
    NOT_NUMBERS,
    Recording,
    arrow_to_numpy,
    decode_image,
    is_hidden,
    reading,
    require,
)
from rl_lightning.data.demonstrations.video import read_video
from rl_lightning.envs.observations import has_channels_last
from rl_lightning.errors import DemonstrationError

VERSIONS = ("v3.0", "v2.1", "v2.0")
_NUMBERS = re.compile(r"bool|u?int(8|16|32|64)?|float(16|32|64)?|double")
_CLIP_KEYS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
_LFS_POINTER = b"version https://git-lfs"


class LeRobotRecording(Recording):
    is_a_robots = True

    def __init__(self, path: Path, download: Download | None = None) -> None:
        super().__init__(path)
        self._download, self.is_remote = download, download is not None
        self._info = json.loads((path / "meta/info.json").read_text(encoding="utf-8-sig"))
        if (version := self._info["codebase_version"]) not in VERSIONS:
            raise DemonstrationError(f"{path} is a LeRobot dataset {version}. Convert it to v2.1 or v3.0.")
        self.format, self.fps, self._shares_files = f"LeRobot {version}", self._info["fps"], version == "v3.0"
        self._episodes = {row["episode_index"]: row for row in self._read_episode_list()}
        self.lengths = {number: row["length"] for number, row in sorted(self._episodes.items())}
        self._features: dict[str, dict[str, Any]] = self._info["features"]
        for name, feature in self._features.items():
            shape, dtype = tuple(feature.get("shape") or ()), str(feature["dtype"])
            if dtype in ("video", "image"):
                # Some datasets list the channels first, but frames are decoded with them last.
                shape = (*shape, 1)[:3]
                self.images[name] = shape if has_channels_last(shape) else (*shape[1:], shape[0])
            elif _NUMBERS.fullmatch(dtype):
                self._add_numbers(name, shape, np.dtype(dtype))
                self.value_names[name] = _value_names(feature.get("names"))
            elif dtype == "string":
                self._add_text(name)
            else:
                self.unusable[name] = NOT_NUMBERS
        self._numbers_tasks = "task_index" in self.shapes and "task" not in self._features
        if self._numbers_tasks:
            self._add_text("task")
            self._features["task"] = {"dtype": "string"}
        self._files: dict[Path, EpisodeFile] = {}
        self._homes: dict[int, list[EpisodeFile]] = {}
        self._latest: dict[str, tuple[tuple[Path, range], Any]] = {}
        self._clips: dict[str, dict[int, Clip]] = {}
        self._times: dict[tuple[int, str], np.ndarray] = {}

    def _read_episode_list(self) -> Iterator[dict[str, Any]]:
        if not self._shares_files:
            lines = (self.path / "meta/episodes.jsonl").read_text(encoding="utf-8-sig").splitlines()
            yield from (json.loads(line) for line in lines if line.strip())
            return
        for path in _own_files(self.path / "meta/episodes"):
            with require("pyarrow.parquet").ParquetFile(self._present(path)) as file:
                yield from file.read([name for name in file.schema_arrow.names if "stats/" not in name]).to_pylist()

    @cached_property
    def _tasks(self) -> dict[int, str]:
        """Each one's text, by its index."""
        if not (path := self.path / f"meta/tasks.{'parquet' if self._shares_files else 'jsonl'}").exists():
            return {}
        if self._shares_files:
            rows = require("pyarrow.parquet").read_table(self._present(path), use_threads=False).to_pylist()
        else:
            rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        # LeRobot keeps the texts as a pandas index, which may have no name.
        return {row["task_index"]: row["task"] if "task" in row else row["__index_level_0__"] for row in rows}

    def may_vary(self, column: str) -> bool:
        if column != "task" or not self._numbers_tasks:
            return True
        with reading(f"the tasks of {self.path}", "Restore meta/tasks, or set --data.drop_observations '[task]'"):
            return len(self._tasks) != 1 and self.sample("task_index") is not None

    def _details(self, column: str) -> dict[str, Any]:
        feature = self._features[column]
        details = (feature.get("video_info") or {}) | (feature.get("info") or {})
        return {name.removeprefix("video."): value for name, value in details.items()}

    def is_depth(self, column: str) -> bool:
        return super().is_depth(column) or bool(self._details(column).get("is_depth_map"))

    def read(self, episode: int, column: str) -> np.ndarray:
        if column == "task" and self._numbers_tasks:
            indices = self.read(episode, "task_index").ravel().tolist()
            return np.array([self._tasks.get(index, f"task {index}") for index in indices], object)
        return np.concatenate([arrow_to_numpy(part) for part in self._cells(episode, column, slice(None))])

    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        rows, shape = slice(start, min(stop, self.lengths[episode])), self.images[column]
        if self._features[column]["dtype"] == "video":
            path, is_plane = self._present(self._path(episode, column)), shape[-1] == 1 or self.is_depth(column)
            frames = read_video(path, self._frame_times(episode, column, path)[rows], is_plane)
            return (
                frames[..., : shape[-1]] if frames.dtype == np.uint8 else restore_depth(frames, self._details(column))
            )
        parts = self._cells(episode, column, rows)
        if self._features[column]["dtype"] != "image":
            return np.concatenate([arrow_to_numpy(part).reshape(len(part), *shape) for part in parts])
        images = [image for part in parts for image in part.to_pylist()]
        files = (image["bytes"] or self._present(self._inside(image["path"])).read_bytes() for image in images)
        return np.stack([decode_image(file, shape) for file in files])

    def check(self, episode: int, column: str, is_action: bool) -> None:
        if self._features[column]["dtype"] != "video":
            return
        path = self._present(self._path(episode, column))
        for other in self._clip(episode, column).shared_with:
            if not self._is_copy(episode, other):
                raise DemonstrationError(
                    f"Episodes {episode} and {other} of {self.path} claim the same seconds of {path.name} for "
                    f"{column}, so one would get the other's pictures. A merge may have listed the wrong video: "
                    f"correct videos/{column}/file_index in meta/episodes."
                )

    def fetch(self, episodes: Sequence[int], columns: Collection[str]) -> None:
        if self._download:
            self._download.fetch(self._path(episode, column) for episode in episodes for column in columns)

    def _is_copy(self, episode: int, other: int) -> bool:
        names = [name for name in self.shapes if name.startswith(("action", "observation"))]
        return all(np.array_equal(self.read(episode, name), self.read(other, name)) for name in names)

    def _clip(self, episode: int, column: str) -> Clip:
        if column not in self._clips:
            clips = self._clips[column] = {}
            for number, row in self._episodes.items():
                chunk, file, start, stop = (row.get(f"videos/{column}/{key}") for key in _CLIP_KEYS)
                clips[number] = Clip((chunk, file), self.lengths[number], self._info["fps"], start, stop)
            find_overlaps(clips)
        return self._clips[column][episode]

    def _frame_times(self, episode: int, column: str, path: Path) -> np.ndarray:
        if (episode, column) not in self._times:
            has_clock = "timestamp" in self._home(episode)[0].columns
            timestamps = self.read(episode, "timestamp").ravel() if has_clock else None
            self._times[episode, column] = self._clip(episode, column).times_of_rows(path, timestamps)
        return self._times[episode, column]

    def _cells(self, episode: int, column: str, wanted: slice) -> Iterator[Any]:
        """Arrow arrays that together hold the wanted rows.

        A small column is read by the file, and images by the row group. Reads come in order, so the latest is kept.
        """
        files = self._home(episode)
        rows = [self._rows(file, episode) for file in files]
        owners = np.repeat(np.arange(len(files)), [len(each) for each in rows])[wanted]
        for owner in np.unique(owners):
            file, places = files[owner], np.concatenate(rows)[wanted][owners == owner]
            groups, places = file.locate(places) if column in self.images else (file.groups, places)
            if self._latest.get(column, [None])[0] != (file.path, groups):
                self._latest[column] = (file.path, groups), file.read(column, groups)
            span = self._latest[column][1][places.min() : places.max() + 1]
            yield span.combine_chunks().take(places - places.min())

    def _rows(self, file: EpisodeFile, episode: int) -> np.ndarray:
        if not self._shares_files and len(file.episodes) == 1:
            # Files that were renumbered often keep the old number inside.
            return next(iter(file.episodes.values()))
        return file.episodes.get(episode, np.arange(0))

    def _home(self, episode: int) -> list[EpisodeFile]:
        """The files with an episode's rows. Converters list some episodes under a neighbouring file."""
        if episode not in self._homes:
            listed = self._file(self._path(episode))
            files = [listed] if len(self._rows(listed, episode)) else []
            if sum(len(self._rows(file, episode)) for file in files) < self.lengths[episode] and self._shares_files:
                files += self._search(episode, listed.path, is_begun=bool(files))
            if not files:
                raise ValueError(f"no data file has its rows, though it is listed under {listed.path.name}")
            self._homes[episode] = sorted(files, key=lambda file: file.path)
        return self._homes[episode]

    def _search(self, episode: int, listed: Path, is_begun: bool) -> list[EpisodeFile]:
        """The nearest other file with rows of it. The rest of an episode that was cut can only be next door."""
        paths = sorted({*map(self._path, self._episodes), *_own_files(self.path / "data")})
        home = paths.index(listed)
        for place in sorted(range(len(paths)), key=lambda at: abs(at - home))[1 : 3 if is_begun else None]:
            with suppress(FileNotFoundError):
                if episode in self._file(paths[place]).episodes:
                    return [self._file(paths[place])]
        return []

    def _file(self, path: Path) -> EpisodeFile:
        if path not in self._files:
            self._files[path] = EpisodeFile(self._present(path))
        return self._files[path]

    def _path(self, episode: int, column: str | None = None) -> Path:
        """Where the metadata puts a column, or else the episode's rows."""
        is_video = column is not None and self._features[column]["dtype"] == "video"
        template, prefix = ("video_path", f"videos/{column}") if is_video else ("data_path", "data")
        if self._shares_files:
            fields = {name: int(self._episodes[episode][f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        else:
            fields = {"episode_chunk": episode // self._info["chunks_size"], "episode_index": episode}
        return self._inside(self._info[template].format(video_key=column, **fields))

    def _inside(self, name: str) -> Path:
        relative = os.path.normpath(name)
        if os.path.isabs(relative) or relative.startswith(os.pardir):
            raise ValueError(f"{name} leads out of the dataset's folder")
        return self.path / relative

    def _present(self, path: Path) -> Path:
        if self._download:
            self._download.fetch([path])
        if path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER):
            raise FileNotFoundError(f"{path} is only a pointer, which `git lfs pull` replaces with the file")
        return path

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": {}}


def _value_names(names: Any) -> list[str]:
    """They are a list, or lists under keys such as `motors`."""
    groups = names.values() if isinstance(names, dict) else [names]
    return [str(name) for group in groups if isinstance(group, list) for name in group]


def _own_files(folder: Path) -> list[Path]:
    """The parquet files in a folder's chunks, less hidden ones and such copies as `file-000 (1).parquet`."""
    paths = sorted(path for path in folder.glob("*/*.parquet") if not is_hidden(str(path.relative_to(folder))))
    return [path for path in paths if re.fullmatch(r"chunk-\d+/file-\d+", f"{path.parent.name}/{path.stem}")] or paths
