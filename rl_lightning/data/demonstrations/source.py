"""What a user asked of their demonstrations, checked, and the tables that follow from it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning import checks
from rl_lightning.data.demonstrations import splitting, tasks
from rl_lightning.data.demonstrations.cameras import Augmentation
from rl_lightning.data.demonstrations.episodes import EpisodeReader
from rl_lightning.data.demonstrations.formats import open_recording
from rl_lightning.data.demonstrations.loader import FORKS, DemonstrationLoader
from rl_lightning.data.demonstrations.matching import action_columns
from rl_lightning.data.demonstrations.naming import DemoColumns, Naming, Sources
from rl_lightning.data.demonstrations.own_spaces import spaces_of
from rl_lightning.data.demonstrations.recording import Recording
from rl_lightning.data.demonstrations.selection import DemoEpisodes, Selection
from rl_lightning.data.demonstrations.table import DemonstrationTable
from rl_lightning.data.layout import Experience, Imitation, Replay, Rollouts
from rl_lightning.envs.images import Size
from rl_lightning.envs.making import task_class
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.tasks import TASKS
from rl_lightning.errors import ConfigError, DemonstrationError
from rl_lightning.policies.base import Policy
from rl_lightning.randomness import derive_seed

HELD_OUT_SHARE = 0.1


@dataclass
class Demonstrations:
    """`EnvDataModule` documents the arguments. Nothing is opened until it is needed, so a test in an env needs none.

    Attributes:
        task: The built-in task that they are for, if any.
        test_fraction: None is a tenth of a dataset that can spare it.
        env_limit: Gives the time limit of the env beside them, if that is known.
    """

    path: str | None
    task: str | None
    offline_steps: int
    ratio: float | None
    prefill: bool
    episodes: DemoEpisodes
    columns: DemoColumns
    val_fraction: float
    test_fraction: float | None
    augmentation: Augmentation
    cache_gb: float
    num_workers: int | None
    env_limit: Callable[[], int | None] = lambda: None

    def __post_init__(self) -> None:
        self.offline_steps = checks.count("offline_steps", self.offline_steps, 0)
        if self.ratio is not None and checks.fraction("demo_ratio", self.ratio) == 1:
            raise ConfigError("A demo_ratio of 1 would never use a collected step. Lower it, or use offline_steps.")
        checks.number("demo_cache_gb", self.cache_gb, 0)
        held = checks.fraction("demo_val_fraction", self.val_fraction)
        spare = HELD_OUT_SHARE if 0 < held <= 0.5 else 0
        test = spare if self.test_fraction is None else checks.fraction("demo_test_fraction", self.test_fraction)
        if held + test >= 1:
            raise ConfigError("demo_val_fraction and demo_test_fraction leave nothing to train on. Lower them.")
        self._shares = {"val": held, "test": test}
        self._selection = Selection(self.episodes)
        self._naming = Naming.of(self.columns)
        self.recall({}, {})

    def check_use(self, algorithm: str, experience: Experience, collects: bool, total_steps: int) -> None:
        """Refuse a fit in which some setting could have no effect."""
        for_replay = {"demo_ratio": self.ratio, "demo_prefill": self.prefill}
        others: dict[str, object] = {"offline_steps": self.offline_steps}
        others |= {"demo_episodes": self.episodes, "demo_columns": self.columns}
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
                "Choose BC or IQL, and start from its checkpoint with --init_from."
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
        """With its episodes chosen."""
        assert self.path is not None
        recording = open_recording(self.path, replace(self._naming, env_limit=self.env_limit()), self._hint)
        recording.chosen = self._selection.of(recording, self.path)
        return recording

    @property
    def _sources(self) -> Sources:
        return {key: columns for key, columns in self._naming.columns.items() if key not in self.recording.own_keys}

    def spaces(self, drop: Sequence[str], size: Size | None, trained: Spaces | None = None) -> Spaces:
        return spaces_of(self.recording, self._sources, drop, size, trained)

    def untold_tasks(self, spaces: Spaces, drop: Sequence[str]) -> str:
        return tasks.untold_tasks(self.recording, self._sources, spaces, drop) if self.path else ""

    def reader(self, spaces: Spaces, needs_rewards: bool | None) -> EpisodeReader:
        derive = getattr(task_class(self.task), "derive_columns", None) if self.task else None
        return EpisodeReader(self.recording, spaces, self._sources, needs_rewards, derive)

    @property
    def name(self) -> str:
        """What they are called in a checkpoint, wherever they are moved."""
        return Path(self.path or "").name

    @cached_property
    def _fingerprints(self) -> dict[int, str]:
        """Of the chosen episodes."""
        recording = self.recording
        named = [column for columns in action_columns(recording, self._sources).values() for column in columns]
        actions = recording.shapes.keys() & named
        recording.fetch(recording.chosen, actions)
        with recording.opened():
            return splitting.fingerprints(recording, actions)

    @cached_property
    def _copies(self) -> list[int] | None:
        """Episodes that are there twice, and so cannot be held out. None if a toy task repeats nearly all of them."""
        counts, total = Counter(self._fingerprints.values()), len(self._fingerprints)
        copies = [number for number, mark in self._fingerprints.items() if counts[mark] > 1]
        return None if copies and total - len(copies) < 2 + sum(self._shares.values()) * total else copies

    def recall(self, trained_on: Mapping[str, list[int]], uses: splitting.Uses, resumes: bool = False) -> None:
        """Split for a model with these records. A resumed run holds out no more, so that its losses compare."""
        self._doubtful, self._uses, self._grows = set(trained_on.get(self.name, ())), uses, not resumes
        vars(self).pop("split", None)

    def _served(self) -> dict[int, str]:
        return splitting.served(self._uses, self.name, self.recording.lengths, self._fingerprints)

    @cached_property
    def split(self) -> splitting.Split:
        """The episodes of `train`, `val` and `test`. They are the same for every seed, so that runs compare."""
        chosen, before = list(self._fingerprints), self._served() | dict.fromkeys(self._copies or (), "train")
        return splitting.divide(
            chosen,
            self._shares,
            before,
            doubtful=self._doubtful,
            grows=self._grows,
            needs_test=bool(self.test_fraction),
        )

    def note_use(self, trained_on: dict[str, list[int]], uses: splitting.Uses) -> bool:
        """Add the split to a model's records. Returns whether it trains on an episode for the first time."""
        split, before, own = self.split, self._served(), uses.setdefault(self.name, {})
        trained_on[self.name] = sorted({*trained_on.get(self.name, ()), *split["train"]})
        for stage, numbers in split.items():
            own |= {number if self._copies is None else self._fingerprints[number]: stage for number in numbers}
        return any(before.get(number) != "train" for number in split["train"])

    def unseen_by(self, uses: splitting.Uses) -> list[int]:
        """The chosen episodes that have not trained a model with these records."""
        seen = splitting.trained(uses, self.name, self.recording.lengths, self._fingerprints) if uses else set()
        if not (episodes := [number for number in self.recording.chosen if number not in seen]):
            raise DemonstrationError(
                f"Every episode of {self.path} trained the policy, and an estimate on those is far too high. "
                "Give other logs, or train again with a demo_test_fraction."
            )
        return episodes

    def holds_out(self, stage: str, is_needed: bool) -> bool:
        """Whether `val` or `test` scores demonstrations. With no env, it is needed."""
        if not (is_needed or (self.path and self._shares[stage])):
            return False
        if not self.split[stage]:
            setting = f"demo_{stage}_fraction"
            if self._shares[stage] and self._served():
                use = "trained on" if stage == "val" else "trained or validated on"
                mend = f"Record more, or {'train from the start with a' if stage == 'test' else 'give 0 as'} {setting}"
                raise DemonstrationError(f"No episode of {self.path} can give {stage}/loss: all were {use}. {mend}.")
            raise ConfigError(f"There is no env and no held-out episode to evaluate on. Set {setting}.")
        return True

    def check_count(self, split: splitting.Split | None = None) -> None:
        """Refuse too few episodes for a split, which by default is that of a new model."""
        chosen = self.recording.chosen
        if not (split or splitting.divide(chosen, self._shares, {}, needs_test=bool(self.test_fraction)))["train"]:
            cut = " Or cut them shorter, with a time_limit in demo_columns." if self.recording.own_keys else ""
            raise DemonstrationError(
                f"{self.path} gives {len(chosen)} episodes, and none is left to train on. "
                f"Record more, or lower demo_val_fraction.{cut}"
            )

    def table(self, stage: str, policy: Policy, experience: Imitation | Replay, clip: bool) -> DemonstrationTable:
        """The stages share the cache in proportion to their episodes. `clip` keeps only the sign of rewards."""
        if stage == "train":
            self.check_count(self.split)
        reader = self.reader(policy.spaces, isinstance(experience, Replay))
        share = len(self.split[stage]) / sum(map(len, self.split.values()))
        if stage == "train" and not FORKS:
            # Each worker has a cache of its own, beside the one that a prefill uses.
            share /= (self.num_workers or 0) + 1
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
        self.holds_out("val", is_needed=False)
        workers = (2 if table.cameras and FORKS else 0) if self.num_workers is None else self.num_workers
        return DemonstrationLoader(table, self.augmentation, workers, derive_seed(seed, "demonstrations"), rank)


def saved_uses(record: Mapping[str, Any]) -> splitting.Uses:
    """A checkpoint's `episode_uses`, which one of 0.1.0 lacks."""
    if "episode_uses" in record or not record["trained_on"]:
        return record.get("episode_uses", {})
    data = record["config"]["data"]
    # An env that a config cannot hold is left out of it.
    usual = 0 if data.get("env", True) or data.get("val_every") == 0 else HELD_OUT_SHARE
    val, episodes = data.get("demo_val_fraction"), data.get("demo_episodes")
    shares = {"val": usual if val is None else val, "test": data.get("demo_test_fraction") or 0}
    chosen = Selection(episodes).numbers or None
    return {name: splitting.uses_by_number(each, shares, chosen) for name, each in record["trained_on"].items()}


def _set(settings: Mapping[str, object]) -> list[str]:
    return [name for name, value in settings.items() if value]
