"""Demonstrations as one table of rows, and the windows that are cut from it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rl_lightning.data.columns import select
from rl_lightning.data.demonstrations.cameras import Camera
from rl_lightning.data.demonstrations.episodes import EpisodeReader
from rl_lightning.data.demonstrations.joining import JoinedReader, origin
from rl_lightning.data.layout import Imitation, Replay, is_observation
from rl_lightning.envs.observations import Columns
from rl_lightning.errors import DemonstrationError


class DemonstrationTable:
    """Holds the small columns of some episodes, and decodes their images on demand.

    Attributes:
        episodes: Their numbers in the recording, or their joint numbers in several.
        columns: The small columns [rows, ...], episode after episode.
        cameras: The image columns.
        anchors: The row at which each window lies.
    """

    def __init__(
        self,
        reader: EpisodeReader | JoinedReader,
        episodes: Sequence[int],
        experience: Imitation | Replay,
        cache_bytes: int,
        memory: Mapping[str, tuple[int, ...]],
    ) -> None:
        self.spaces, self._experience = reader.spaces, experience
        self._recorded = {name: memory[name] for name in getattr(experience, "recorded", ())}
        self.episodes, self.columns = reader.read_all(episodes)
        self._places = {episode: index for index, episode in enumerate(self.episodes)}
        self._starts = np.append(np.flatnonzero(self.columns["first"]), len(self.columns["first"]))
        # Each row's episode, and that episode's first and final row.
        self._owner = np.cumsum(self.columns["first"]) - 1
        self._first, self._final = self._starts[self._owner], self._starts[self._owner + 1] - 1
        self.shapes = {entry.name: entry.shape for entry in self.spaces.observation.entries}
        share = cache_bytes // max(1, len(reader.cameras))
        self.cameras = {name: Camera(each, self.episodes, self._starts, share) for name, each in reader.cameras.items()}
        self.anchors = self._find_anchors()

    def __len__(self) -> int:
        return len(self.anchors)

    def _find_anchors(self) -> np.ndarray:
        experience, rows = self._experience, np.arange(len(self._owner))
        if isinstance(experience, Imitation):
            padding = rows - experience.lead + experience.actions - self._final
            # An episode shorter than a window still gives its first.
            return np.flatnonzero(self.columns["valid"] & (padding <= experience.max_padding) | self.columns["first"])
        if not experience.whole_episodes:
            return np.flatnonzero(self.columns["valid"])
        sizes, limit = np.diff(self._starts), experience.window.length
        if limit and sizes.max() > limit:
            _, longest = origin(self.episodes[sizes.argmax()])
            raise DemonstrationError(
                f"Episode {longest} has {sizes.max() - 1} steps, and the algorithm takes at most {limit - 1}. "
                "Raise its max_episode_steps, or leave the episode out with demo_episodes."
            )
        return self._starts[:-1]

    def anchors_by_dataset(self) -> list[np.ndarray]:
        datasets = np.array([origin(number)[0] for number in self.episodes])[self._owner[self.anchors]]
        return np.split(self.anchors, np.flatnonzero(np.diff(datasets)) + 1)

    def gather(self, anchors: np.ndarray, images: bool = True) -> Columns:
        """The windows at `anchors`, shaped as the algorithm declared."""
        experience, at = self._experience, anchors[:, None]
        if isinstance(experience, Imitation):
            wanted = at - experience.lead + np.arange(experience.actions)
            acted = np.clip(wanted, self._first[at], self._final[at] - 1)
            batch = {"action": self.columns["action"][acted], "valid": wanted == acted}
            batch |= {"action_mask": self.columns["action_mask"][anchors]} if self.spaces.masked else {}
            return self._observe(anchors, images) | batch
        window = experience.window
        wanted = at + np.arange(window.length or (self._final[anchors] - anchors).max() + 1)
        rows = wanted % len(self._owner) if window.edge == "cross" else np.minimum(wanted, self._final[at])
        batch = {name: column[rows] for name, column in self.columns.items() if not is_observation(name)}
        if window.edge == "repeat":
            batch["action"] = self.columns["action"][np.minimum(wanted, self._final[at] - 1)]
        return batch | self._observe(rows, images) | self._blank_memory(rows.shape)

    def _blank_memory(self, shape: tuple[int, ...]) -> Columns:
        """No policy was there to remember anything."""
        return {name: np.zeros((*shape, *own), np.float32) for name, own in self._recorded.items()}

    def _observe(self, rows: np.ndarray, images: bool) -> Columns:
        if (frames := self.spaces.frame_stack) > 1:
            rows = np.maximum(rows[..., None] + np.arange(1 - frames, 1), self._first[rows[..., None]])
        small = {name: column[rows] for name, column in self.columns.items() if is_observation(name)}
        return small | {name: camera.take(rows) for name, camera in self.cameras.items() if images}

    def anchors_of(self, episode: int) -> np.ndarray:
        index = self._places[episode]
        return self.anchors[slice(*np.searchsorted(self.anchors, self._starts[index : index + 2]))]

    def batches(self, size: int, episode: int | None = None, images: bool = True) -> Iterator[Columns]:
        """Every window in order, or those of the episode with this number."""
        anchors = self.anchors if episode is None else self.anchors_of(episode)
        return (self.gather(anchors[start : start + size], images) for start in range(0, len(anchors), size))

    def rows_of(self, episode: int) -> Columns:
        """An episode's rows, as a collector would have written them."""
        index = self._places[episode]
        rows = np.arange(*self._starts[index : index + 2])
        images = {name: camera.take(rows) for name, camera in self.cameras.items()}
        return select(self.columns, rows) | images | self._blank_memory(rows.shape)
