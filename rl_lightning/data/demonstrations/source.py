"""What a user asked of their demonstrations, checked, and the tables that follow from it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rl_lightning import checks
from rl_lightning.data.demonstrations import splitting, tasks
from rl_lightning.data.demonstrations.cameras import Augmentation
from rl_lightning.data.demonstrations.dataset import Dataset, Listed, read_datasets
from rl_lightning.data.demonstrations.episodes import EpisodeReader
from rl_lightning.data.demonstrations.joining import JoinedReader, joint_numbers
from rl_lightning.data.demonstrations.joint_spaces import joint_spaces
from rl_lightning.data.demonstrations.loader import FORKS, DemonstrationLoader
from rl_lightning.data.demonstrations.naming import DemoColumns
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
        given: The argument `demonstrations`.
        task: The built-in task that they are for, if any.
        test_fraction: None is a tenth of a dataset that can spare it.
        env_limit: Gives the time limit of the env beside them, if that is known.
        datasets: In the order given. Beyond the first, an episode goes by its `joint_numbers`.
    """

    given: Listed | Sequence[Listed] | None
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
        self.datasets = read_datasets(self.given, self.columns, self.episodes, lambda: self.env_limit(), self._hint)
        self.recall({}, {})

    @property
    def path(self) -> str | None:
        """What messages call them. None if there are none."""
        return ", ".join(each.path for each in self.datasets) or None

    @property
    def weights(self) -> list[float]:
        return [each.weight for each in self.datasets if each.weight]

    @property
    def names(self) -> list[str]:
        """Of the datasets, if there are several to tell apart."""
        return [each.name for each in self.datasets if len(self.datasets) > 1]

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
        elif self.weights and self.prefill and not (self.ratio or self.offline_steps):
            raise ConfigError("demo_prefill takes every episode once, so the weights go unused. Set a demo_ratio.")

    @property
    def _hint(self) -> str:
        return f" {TASKS[self.task].demonstrations}".rstrip() if self.task else ""

    @property
    def recording(self) -> Recording:
        """The first dataset's."""
        return self.datasets[0].recording

    def spaces(
        self, drop: Sequence[str], size: Size | None, trained: Spaces | None = None, is_continuous: bool = False
    ) -> Spaces:
        """With no env. `is_continuous` takes even an action of whole numbers for amounts."""
        return joint_spaces(self.datasets, drop, size, trained, is_continuous)

    def untold_tasks(self, spaces: Spaces, drop: Sequence[str]) -> str:
        return tasks.untold_tasks([(each.recording, each.sources) for each in self.datasets], spaces, drop)

    def own_reader(self, dataset: Dataset, spaces: Spaces, needs_rewards: bool | None) -> EpisodeReader:
        derive = getattr(task_class(self.task), "derive_columns", None) if self.task else None
        return EpisodeReader(dataset.recording, spaces, dataset.sources, needs_rewards, derive)

    def reader(self, spaces: Spaces, needs_rewards: bool | None) -> EpisodeReader | JoinedReader:
        readers = [self.own_reader(each, spaces, needs_rewards) for each in self.datasets]
        return readers[0] if len(readers) == 1 else JoinedReader(readers)

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(mark for each in self.datasets for mark in each.fingerprints.values())

    @cached_property
    def _copies(self) -> set[str] | None:
        """Episodes that are there twice, and so cannot be held out. None if a toy task repeats nearly all of them."""
        counts = self._counts
        by_chance = {mark.partition("+")[0] for mark in counts if "+" in mark}
        copies = {mark for mark, count in counts.items() if count > 1 and mark.partition("+")[0] not in by_chance}
        is_toy = copies and len(counts) - len(copies) < 2 + sum(self._shares.values()) * counts.total()
        return None if is_toy else copies

    def recall(self, trained_on: Mapping[str, list[int]], uses: splitting.Uses, resumes: bool = False) -> None:
        """Split for a model with these records. A resumed run holds out no more, so that its losses compare."""
        self._doubtful = {each.name: set(trained_on.get(each.name, ())) for each in self.datasets}
        self._uses, self._grows = uses, not resumes
        vars(self).pop("_splits", None)

    def _served(self, dataset: Dataset) -> dict[int, str]:
        # An episode that another dataset has too, by chance, goes by its own dataset's record alone.
        shared = {mark for mark in dataset.fingerprints.values() if self._counts[mark] > 1} - (self._copies or set())
        beside = dict.fromkeys(set(self.names) - {dataset.name}, shared)
        return splitting.served(self._uses, dataset.name, dataset.recording.lengths, dataset.fingerprints, beside)

    def _divide(self, dataset: Dataset) -> splitting.Split:
        copies = [number for number, mark in dataset.fingerprints.items() if mark in (self._copies or ())]
        split = splitting.divide(
            chosen := dataset.recording.chosen,
            self._shares,
            self._served(dataset) | dict.fromkeys(copies, "train"),
            doubtful=self._doubtful[dataset.name],
            grows=self._grows,
            needs_test=bool(self.test_fraction),
        )
        # Beside others, a dataset that is too small to spare an episode is only trained on.
        return split if split["train"] or not self.names else {"test": [], "val": [], "train": chosen}

    @cached_property
    def _splits(self) -> list[splitting.Split]:
        return list(map(self._divide, self.datasets))

    @property
    def split(self) -> splitting.Split:
        """The episodes of `train`, `val` and `test`. They are the same for every seed, so that runs compare."""
        return {stage: joint_numbers([each[stage] for each in self._splits]) for stage in splitting.STAGES}

    def note_use(self, trained_on: dict[str, list[int]], uses: splitting.Uses) -> bool:
        """Add the split to a model's records. Returns whether it trains on an episode for the first time."""
        is_new, served = False, list(map(self._served, self.datasets))
        for dataset, split, before in zip(self.datasets, self._splits, served, strict=True):
            trained_on[dataset.name] = sorted({*trained_on.get(dataset.name, ()), *split["train"]})
            own = uses.setdefault(dataset.name, {})
            for stage, numbers in split.items():
                own |= {number if self._copies is None else dataset.fingerprints[number]: stage for number in numbers}
            is_new |= any(before.get(number) != "train" for number in split["train"])
        return is_new

    def unseen_by(self, uses: splitting.Uses) -> list[int]:
        """The chosen episodes that have not trained a model with these records."""
        unseen = []
        for each in self.datasets:
            seen = splitting.trained(uses, each.name, each.recording.lengths, each.fingerprints) if uses else set()
            unseen.append([number for number in each.recording.chosen if number not in seen])
        if not (episodes := joint_numbers(unseen)):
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
            if self._shares[stage] and any(map(self._served, self.datasets)):
                use = "trained on" if stage == "val" else "trained or validated on"
                mend = f"Record more, or {'train from the start with a' if stage == 'test' else 'give 0 as'} {setting}"
                raise DemonstrationError(f"No episode of {self.path} can give {stage}/loss: all were {use}. {mend}.")
            raise ConfigError(f"There is no env and no held-out episode to evaluate on. Set {setting}.")
        return True

    def check_count(self, split: splitting.Split | None = None) -> None:
        """Refuse too few episodes for a split, which by default is that of a new model."""
        chosen = self.recording.chosen
        split = split or splitting.divide(chosen, self._shares, {}, needs_test=bool(self.test_fraction))
        if not (split["train"] or self.names):
            cut = " Or cut them shorter, with a time_limit in demo_columns." if self.recording.own_keys else ""
            raise DemonstrationError(
                f"{self.path} gives {len(chosen)} episodes, and none is left to train on. "
                f"Record more, or lower demo_val_fraction.{cut}"
            )

    def table(self, stage: str, policy: Policy, experience: Imitation | Replay, clip: bool) -> DemonstrationTable:
        """The stages share the cache in proportion to their episodes. `clip` keeps only the sign of rewards."""
        split = self.split
        if stage == "train":
            self.check_count(split)
        reader = self.reader(policy.spaces, isinstance(experience, Replay))
        share = len(split[stage]) / sum(map(len, split.values()))
        if stage == "train" and not FORKS:
            # Each worker has a cache of its own, beside the one that a prefill uses.
            share /= (self.num_workers or 0) + 1
        table = DemonstrationTable(
            reader, split[stage], experience, int(self.cache_gb * 1e9 * share), policy.memory_shapes()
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
        seed = derive_seed(seed, "demonstrations")
        return DemonstrationLoader(table, self.augmentation, workers, seed, rank, self.weights)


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
