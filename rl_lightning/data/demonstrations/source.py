"""What a user asked of their demonstrations, checked, and the tables that follow from it."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rl_lightning import checks
from rl_lightning.data.demonstrations.cameras import Augmentation
from rl_lightning.data.demonstrations.episodes import EpisodeReader
from rl_lightning.data.demonstrations.formats import open_recording
from rl_lightning.data.demonstrations.loader import DemonstrationLoader
from rl_lightning.data.demonstrations.matching import spaces_of
from rl_lightning.data.demonstrations.recording import Recording
from rl_lightning.data.demonstrations.table import DemonstrationTable
from rl_lightning.data.layout import Experience, Imitation, Replay, Rollouts
from rl_lightning.envs.images import Size
from rl_lightning.envs.making import task_class
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.tasks import TASKS
from rl_lightning.errors import ConfigError, DemonstrationError
from rl_lightning.policies.base import Policy
from rl_lightning.randomness import derive_seed

_SPAN = re.compile(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?")


@dataclass
class Demonstrations:
    """`EnvDataModule` documents the arguments. Nothing is opened until it is needed, so a test in an env needs none.

    Attributes:
        task: The built-in task that they are for, if any.
    """

    path: str | None
    task: str | None
    offline_steps: int
    ratio: float | None
    prefill: bool
    episodes: str | int | Sequence[int] | None
    columns: Mapping[str, str]
    val_fraction: float
    test_fraction: float
    augmentation: Augmentation
    cache_gb: float
    num_workers: int | None

    def __post_init__(self) -> None:
        self.offline_steps = checks.count("offline_steps", self.offline_steps, 0)
        if self.ratio is not None and checks.fraction("demo_ratio", self.ratio) == 1:
            raise ConfigError("A demo_ratio of 1 would never use a collected step. Lower it, or use offline_steps.")
        checks.number("demo_cache_gb", self.cache_gb, 0)
        held = checks.fraction("demo_val_fraction", self.val_fraction)
        if held + checks.fraction("demo_test_fraction", self.test_fraction) >= 1:
            raise ConfigError("demo_val_fraction and demo_test_fraction leave nothing to train on. Lower them.")
        self._spans = None if self.episodes is None else _read_spans(self.episodes)

    def check_use(self, algorithm: str, experience: Experience, collects: bool, total_steps: int) -> None:
        """Refuse a fit in which some setting could have no effect."""
        for_replay = {"demo_ratio": self.ratio, "demo_prefill": self.prefill}
        others: dict[str, object] = {"offline_steps": self.offline_steps}
        others |= {"demo_episodes": self._spans, "demo_columns": self.columns}
        others |= {"demo_val_fraction": self.val_fraction, "demo_test_fraction": self.test_fraction}
        others |= {"demo_shift": self.augmentation.shift, "demo_jitter": self.augmentation.jitter}
        if self.path is None:
            asking = [algorithm] if isinstance(experience, Imitation) else [*_set(for_replay), *_set(others)]
            if asking:
                raise DemonstrationError(
                    f"{asking[0]} needs demonstrations. Add --data.demonstrations PATH.{self._hint}"
                )
        elif isinstance(experience, Rollouts):
            raise ConfigError(
                f"{algorithm} learns only from its own latest steps, so it cannot use demonstrations. "
                "Choose DiffusionPolicy, or an off-policy algorithm such as SAC."
            )
        elif not collects:
            for name in _set(for_replay | {"offline_steps": 0 < self.offline_steps < total_steps}):
                reason = f"{algorithm} only imitates" if isinstance(experience, Imitation) else "there is no env"
                raise ConfigError(f"{name} is for runs that go on to collect steps, but {reason}. Leave it out.")
        elif self.ratio == 0 and not (self.prefill or self.offline_steps):
            raise ConfigError("With a demo_ratio of 0 the demonstrations go unused. Set offline_steps or demo_prefill.")

    @property
    def _hint(self) -> str:
        return f" {TASKS[self.task].demonstrations}".rstrip() if self.task else ""

    @cached_property
    def recording(self) -> Recording:
        assert self.path is not None
        return open_recording(self.path, self._hint)

    def spaces(self, drop: Sequence[str], size: Size | None) -> Spaces:
        return spaces_of(self.recording, self.columns, drop, size)

    @cached_property
    def split(self) -> dict[str, list[int]]:
        """The episodes of `train`, `val` and `test`. They are the same for every seed, so that runs compare."""
        known = self.recording.lengths
        for span in self._spans or ():
            if absent := [number for number in span[: len(known) + 1] if number not in known]:
                raise DemonstrationError(
                    f"demo_episodes names episode {absent[0]}, but {self.path} has {len(known)}, counted from 0."
                )
        chosen = sorted(known if self._spans is None else {number for span in self._spans for number in span})
        test, val = (share and max(1, round(share * len(chosen))) for share in (self.test_fraction, self.val_fraction))
        if len(chosen) <= test + val:
            raise DemonstrationError(
                f"{self.path} gives {len(chosen)} episodes, and none is left to train on. "
                "Record more, or lower demo_val_fraction."
            )
        # The legacy generator, whose stream NumPy never changes.
        parts = np.split(np.random.RandomState(0).permutation(chosen), [int(test), int(test + val)])
        return {stage: sorted(part.tolist()) for stage, part in zip(("test", "val", "train"), parts, strict=True)}

    def held_out_stage(self, stage: str, is_needed: bool) -> str | None:
        """The part of the split that `val` or `test` scores, if there is one."""
        if self.path and (self.val_fraction if stage == "val" else self.test_fraction):
            return stage
        if is_needed and not self.val_fraction:
            raise ConfigError("There is no env and no held-out episode to evaluate on. Set demo_val_fraction.")
        if is_needed:
            warnings.warn(
                "The test scores the validation episodes, which chose best.ckpt. Train with demo_test_fraction "
                "to keep others for it.",
                stacklevel=1,
            )
        return "val" if is_needed else None

    @property
    def name(self) -> str:
        """What they are known by in a checkpoint, wherever they are moved."""
        return Path(self.path or "").name

    def warn_if_seen(self, stage: str, trained_on: Mapping[str, list[int]]) -> None:
        if seen := sorted(set(self.split[stage]).intersection(trained_on.get(self.name, ()))):
            warnings.warn(
                f"The policy was trained on {len(seen)} of the held-out episodes, such as {seen[0]}, so their loss "
                "flatters it. Keep demo_episodes, demo_val_fraction and demo_test_fraction as they were in training.",
                stacklevel=1,
            )

    def table(self, stage: str, policy: Policy, experience: Imitation | Replay, clip: bool) -> DemonstrationTable:
        """The stages share the cache in proportion to their episodes. `clip` keeps only the sign of rewards."""
        derive = getattr(task_class(self.task), "derive_columns", None) if self.task else None
        reader = EpisodeReader(self.recording, policy.spaces, self.columns, isinstance(experience, Replay), derive)
        share = len(self.split[stage]) / sum(map(len, self.split.values()))
        table = DemonstrationTable(
            reader, self.split[stage], experience, int(self.cache_gb * 1e9 * share), policy.memory_shapes()
        )
        if clip:
            np.sign(table.columns["reward"], out=table.columns["reward"])
        return table

    def loader(
        self, policy: Policy, experience: Imitation | Replay, clip: bool, seed: int, rank: int
    ) -> DemonstrationLoader:
        table = self.table("train", policy, experience, clip)
        workers = (2 if table.cameras else 0) if self.num_workers is None else self.num_workers
        return DemonstrationLoader(table, self.augmentation, workers, derive_seed(seed, "demonstrations"), rank)


def _set(settings: Mapping[str, object]) -> list[str]:
    return [name for name, value in settings.items() if value]


def _read_spans(episodes: str | int | Sequence[int]) -> list[range]:
    if isinstance(episodes, int | float):
        return [range(checks.count("demo_episodes", episodes))]
    parts = episodes.split(",") if isinstance(episodes, str) else map(str, episodes)
    found = [_SPAN.fullmatch(part) for part in parts]
    spans = [range(int(each[1]), int(each[2] or each[1]) + 1) if each else range(0) for each in found]
    if not spans or not all(spans):
        raise ConfigError(f"demo_episodes must be a count, a list, or ranges such as 0-49,60, not {episodes!r}.")
    return spans
