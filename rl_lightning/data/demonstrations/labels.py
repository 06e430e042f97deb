"""Actions that a table records as text, such as `open` and `shut`."""

from zlib import crc32

import gymnasium as gym
import numpy as np

from rl_lightning.data.demonstrations.recording import Recording
from rl_lightning.envs.trees import Labels
from rl_lightning.errors import DemonstrationError


def code_of(word: str) -> int:
    """What `read` gives for it. An index would change, and so would episodes' hashes, when a log gains words."""
    return crc32(word.encode())


def labels_of(recording: Recording, column: str) -> Labels:
    """Those of the chosen episodes, sorted."""
    codes = set(np.unique(recording.read_many(recording.chosen, column).values).tolist())
    labels = sorted(word for word in recording.words[column] if code_of(word) in codes)
    spellings = {word.lower(): word for word in labels}
    for word in set(labels).difference(spellings.values()):
        raise DemonstrationError(
            f"Column {column} of {recording.path} has both {word!r} and {spellings[word.lower()]!r}. Spell them alike."
        )
    return Labels(labels or recording.words[column])


def check_labels(recording: Recording, columns: tuple[str, ...], space: gym.Space) -> None:
    """Only labels say which number a word stands for."""
    worded = recording.words.keys() & columns
    if worded and not isinstance(space, Labels):
        raise DemonstrationError(
            f"Column {min(worded)} of {recording.path} holds text, but the action is {space}. Write its numbers. "
            "With no env, a column of text can be an action, or a part of one, by itself."
        )


def indices(codes: np.ndarray, space: Labels) -> np.ndarray:
    """-1 for a word that is none of the labels."""
    places = {code_of(label): index for index, label in enumerate(space.labels)}
    found, inverse = np.unique(codes, return_inverse=True)
    return np.array([places.get(code, -1) for code in found.tolist()])[inverse].reshape(codes.shape)
