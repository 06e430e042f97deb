"""Which of a few known tasks a new wording means, if any.

Encoders differ in scale: one gives unrelated sentences a cosine of 0.15, and another of 0.8. So a text is measured by
its lead: how far it prefers the nearest task to a rival, as a share of how far that task's own text does.
"""

import re
from collections.abc import Callable, Collection

import numpy as np

# Their mean is the rival that stands for "none of the tasks".
_UNRELATED = (
    *("add salt to the soup", "answer the telephone", "sweep the floor", "tie your shoes", "read a book"),
    *("paint the fence", "count to ten", "sing a song", "feed the cat", "lock the gate", "wait a moment"),
    *("good morning", "who won the game", "it rained all night", "prices are rising", "thank you"),
)
_FILLERS = {"a", "an", "and", "it", "of", "please", "the", "to"}
# The lead that it needs over those, with and without a word of the task's.
_NEAR, _NEAR_BY_MEANING = 0.25, 0.4
# The lead that it needs over another task, unless its words side with the nearest.
_CLEAR = 0.3


def nearest_task(text: str, tasks: Collection[str], vector_of: Callable[[str], np.ndarray]) -> tuple[str, str]:
    """The task that is nearest in meaning, and any doubt that the text means it."""
    vector, words = vector_of(text), set(_words(text))
    nearest, *others = sorted(tasks, key=lambda task: (-(vector @ vector_of(task)), task))
    own_words = _words(nearest)
    shared = words.intersection(own_words)

    def leads(rival: np.ndarray, share: float) -> bool:
        apart = vector_of(nearest) - rival
        return vector @ apart >= share * (vector_of(nearest) @ apart)

    if not leads(np.mean([vector_of(each) for each in _UNRELATED], 0), _NEAR if shared else _NEAR_BY_MEANING):
        return nearest, "is near none of its tasks"
    for other in others:
        if (other_words := _words(other)) == own_words:
            continue
        # An encoder finds "push the block" far nearer to one of "push the block left" and "push the block right".
        is_part = words <= set(other_words) and words != set(own_words)
        if is_part or not (len(shared) > len(words.intersection(other_words)) or leads(vector_of(other), _CLEAR)):
            return nearest, f"could mean {nearest!r:.200} or {other!r:.200}"
    return nearest, ""


def _words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.casefold()) if word not in _FILLERS]
