"""The spaces that several datasets share when there is no env."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from rl_lightning.data.demonstrations.dataset import Dataset
from rl_lightning.data.demonstrations.matching import key_of
from rl_lightning.data.demonstrations.own_spaces import discrete, spaces_of, with_texts
from rl_lightning.data.demonstrations.recording import WHOLE_OBSERVATIONS
from rl_lightning.data.demonstrations.tasks import text_keys, varying_tasks
from rl_lightning.envs import trees
from rl_lightning.envs.images import Size
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.trees import squeezed
from rl_lightning.errors import DemonstrationError

Leaves = dict[str, Any]


def joint_spaces(
    datasets: Sequence[Dataset], drop: Sequence[str], size: Size | None, trained: Spaces | None, is_continuous: bool
) -> Spaces:
    """Each must have the same entries. Their choices and their bounds are joined, and so are their tasks."""
    strays = [key for key in drop if not any(_may_have(each, key) for each in datasets)]
    drops = [[key for key in drop if key in strays or _may_have(each, key)] for each in datasets]
    own = [
        spaces_of(d.recording, d.sources, keys, size, trained, is_continuous)
        for d, keys in zip(datasets, drops, strict=True)
    ]
    if len(own) == 1:
        return own[0]
    texts = [key for spaces in own for key in text_keys(spaces)]
    texts += [] if trained else varying_tasks([(each.recording, each.sources) for each in datasets], drop)
    observations = [trees.without(spaces.observation.space, set(texts)) for spaces in own]
    keys = [list(_leaves("observation", space)) for space in observations]
    if all(len(each) == 1 and each[0] in WHOLE_OBSERVATIONS for each in keys) and len(set(map(tuple, keys))) > 1:
        # One array under different names, such as a zarr's `state` and D4RL's `observations`.
        observations = [next(trees.leaves(space))[1] for space in observations]
    observation = with_texts(_join("observation", observations, datasets), list(dict.fromkeys(texts)))
    spaces = Spaces.of(observation, _join("action", [spaces.action.space for spaces in own], datasets))
    return replace(spaces, masked=bool(spaces.action.sizes) and any(each.masked for each in own))


def _may_have(dataset: Dataset, key: str) -> bool:
    names = [*dataset.recording.columns, *dataset.recording.unusable, *dataset.sources]
    return any(f".{key}." in f".{name}." for name in names)


def _leaves(root: str, space: gym.Space) -> Leaves:
    return {key_of(trees.dotted(root, path)): leaf for path, leaf in trees.leaves(space)}


def _join(root: str, spaces: list[gym.Space], datasets: Sequence[Dataset]) -> gym.Space:
    joint, first = _leaves(root, spaces[0]), datasets[0].path
    for space, dataset in zip(spaces[1:], datasets[1:], strict=True):
        leaves = _leaves(root, space)
        if unshared := sorted(joint.keys() ^ leaves.keys()):
            mend = f", or set --data.drop_observations '[{', '.join(unshared)}]'" * (root == "observation")
            raise DemonstrationError(
                f"{first} has {', '.join(joint)}, but {dataset.path} has {', '.join(leaves)}. Give them the same keys "
                f"by listing a dataset as {{path: PATH, columns: {{KEY: COLUMN}}}}{mend}."
            )
        for key, leaf in leaves.items():
            if (both := _covering(joint[key], leaf)) is None:
                is_image = root == "observation" and len(leaf.shape) == len(joint[key].shape) == 3
                mend = "Resize both with --data.image_size" if is_image else "Name other columns for one of them"
                raise DemonstrationError(
                    f"{key} is {_described(joint[key])} in {first}, but {_described(leaf)} in {dataset.path}. {mend}."
                )
            joint[key] = both
    return trees.with_leaves(spaces[0], iter(joint.values()))


def _covering(one: Any, other: Any) -> gym.Space | None:
    """A space that holds the values of both. Whole numbers are amounts if they are in either."""
    if trees.describe(one) == trees.describe(other):
        return one
    if isinstance(one, trees.Labels) and isinstance(other, trees.Labels):
        return trees.Labels(sorted({*one.labels, *other.labels}))
    if squeezed(one.shape) != squeezed(other.shape) or not (_is_numbers(one) and _is_numbers(other)):
        return None
    if boxes := [each for each in (one, other) if isinstance(each, gym.spaces.Box)]:
        return gym.spaces.Box(-np.inf, np.inf, boxes[0].shape, np.float32)
    sizes, starts = map(np.array, zip(trees.choices(one), trees.choices(other), strict=True))
    return discrete(starts.min(0), (starts + sizes - 1).max(0))


def _is_numbers(leaf: Any) -> bool:
    return not isinstance(leaf, trees.DepthMap | trees.Labels) and not (leaf.dtype == np.uint8 and len(leaf.shape) > 1)


def _described(leaf: Any) -> str:
    if isinstance(leaf, trees.Labels):
        return "text"
    if isinstance(leaf, trees.DepthMap):
        return f"{list(leaf.shape)} depths in {'millimetres' if leaf.per_metre == 1000 else 'metres'}"
    return f"{list(leaf.shape or (1,))} {'numbers' if _is_numbers(leaf) else 'pixels'}"
