"""Which episodes train, validate and test, given what a model's weights have met already."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from rl_lightning.data.demonstrations.matching import is_bookkeeping
from rl_lightning.data.demonstrations.recording import Recording, reading

Split = dict[str, list[int]]
# For each dataset's name, the stage that each episode has served, by its fingerprint or else its number.
Uses = dict[str, dict[str | int, str]]

# An episode that has served one stage can never serve an earlier one.
STAGES = ("test", "val", "train")
_FEW_VALUES = 8


def fingerprints(recording: Recording, action_columns: Collection[str]) -> dict[int, str]:
    """Known by its actions, an episode stays the same when it is renumbered, converted or given more columns.

    One that may repeat by chance is a new sample each time, and so is told apart by its count: `MARK+1`.
    """
    others = [name for name in recording.shapes.keys() - action_columns if not is_bookkeeping(recording, name)]
    # How a log's episodes end depends on settings too.
    others = [name for name in others if not (recording.is_log and name == "terminated")]
    marks, seen = {}, Counter[str]()
    for episode in recording.chosen:
        with reading(f"episode {episode} of {recording.path}"):
            parts = [recording.read(episode, name).astype(np.float32) for name in action_columns]
        if not any(map(_has_many_values, parts)):
            # Another episode may well have the same actions.
            for name in others:
                with suppress(Exception):
                    parts.append(recording.read(episode, name).astype(np.float32))
        mark = hashlib.blake2b(b"".join(sorted(each.tobytes() for each in parts)), digest_size=8).hexdigest()
        is_chance = seen[mark] and _may_repeat(parts[: len(action_columns)], parts[len(action_columns) :])
        marks[episode] = f"{mark}+{seen[mark]}" if is_chance else mark
        seen[mark] += 1
    return marks


def _may_repeat(actions: list[np.ndarray], others: list[np.ndarray]) -> bool:
    """Discrete actions do, in a short episode or among few states. Only the reward may then be a fraction."""
    if not others or any((values % 1).any() for values in actions):
        return False
    return len(others[0]) <= _FEW_VALUES or sum(bool((values % 1).any()) for values in others) < min(2, len(others))


def _has_many_values(values: np.ndarray) -> bool:
    """A set is quicker for a short episode, and settles most long ones from their start."""
    start = values.ravel()[:64].tolist()
    return len(set(start)) > _FEW_VALUES or (values.size > len(start) and len(np.unique(values)) > _FEW_VALUES)


def furthest(stages: Iterable[str | None]) -> str | None:
    return max(filter(None, stages), key=STAGES.index, default=None)


def served(
    uses: Uses, name: str, known: Collection[int], fingerprints: Mapping[int, str], beside: Mapping[str, set[str]]
) -> dict[int, str]:
    """The stage that each episode of the dataset `name` has served, if any.

    Args:
        known: All of its numbers.
        beside: For each of the run's other datasets, the fingerprints on which its record has no say.
    """
    found: dict[int, str] = {}
    for other, stages in uses.items():
        # Numbers count for any dataset that could be that one under a new name.
        by_number = other == name or (
            other not in beside and all(key in known for key in stages if isinstance(key, int))
        )
        for number, mark in fingerprints.items():
            by_mark = None if mark in beside.get(other, ()) else stages.get(mark)
            if stage := furthest([found.get(number), by_mark, stages.get(number) if by_number else None]):
                found[number] = stage
    return found


def trained(uses: Uses, name: str, lengths: Mapping[int, int], fingerprints: Mapping[int, str]) -> set[int]:
    """The episodes of the dataset `name` that have trained the weights, less mere coincidences.

    With few states, episodes repeat by chance, and leaving those out would skew the rest. So matches in other logs
    count only if one is longer than any that those logs repeat themselves.
    """
    used = {key for stages in uses.values() for key, stage in stages.items() if stage == "train"}
    matches = {number for number, mark in fingerprints.items() if mark in used}
    keys = set(fingerprints), set(fingerprints.values())
    same = [stages for other, stages in uses.items() if other == name or stages.keys() in keys]
    repeated = max((lengths[number] for number, mark in fingerprints.items() if "+" in mark), default=0)
    if not same and all(lengths[number] <= repeated for number in matches):
        return set()
    return matches | {number for stages in same for number in fingerprints if stages.get(number) == "train"}


def divide(
    episodes: Sequence[int],
    shares: Mapping[str, float],
    before: Mapping[int, str],
    *,
    doubtful: Collection[int] = (),
    grows: bool = True,
    needs_test: bool = True,
) -> Split:
    """Episodes keep the stage that they served `before`, and only new ones can join `val` or `test`.

    Args:
        shares: Of `val` and `test`.
        doubtful: Numbers that were trained on. An episode there that seems new may only have been edited.
        grows: Whether a stage that has episodes already takes its share of the new ones.
        needs_test: Whether `test` gets an episode even if its share rounds to none, as `val` does.
    """
    # The legacy generator, whose stream NumPy never changes.
    order = np.random.RandomState(0).permutation(episodes).tolist()
    new = sorted((number for number in order if number not in before), key=doubtful.__contains__)
    count, split = len(new), {}
    for stage in STAGES[:2]:
        most = max(1, round(shares[stage] * len(order))) if shares[stage] else 0
        kept = [number for number in order if before.get(number) == stage][:most]
        wanted = round(shares[stage] * count) if grows or not kept else 0
        more = min(most - len(kept), max(wanted, not kept and (stage == "val" or needs_test)))
        split[stage], new = sorted(kept + new[:more]), new[more:]
    return split | {"train": sorted(set(order).difference(*split.values()))}


def uses_by_number(trained: list[int], shares: Mapping[str, float], chosen: list[int] | None) -> dict[str | int, str]:
    """0.1.0 saved only the numbers that it trained on. The others follow from the settings that drew them."""
    uses: dict[str | int, str] = dict.fromkeys(range(max(trained)), "val")
    counts = range(max(trained) + 1, int((len(trained) + 2) / (1 - sum(shares.values()))) + 1)
    for episodes in [chosen] if chosen else map(range, counts):
        if (split := divide(episodes, shares, {}))["train"] == trained:
            uses = {number: stage for stage, numbers in split.items() for number in numbers}
            break
    return uses | dict.fromkeys(trained, "train")
