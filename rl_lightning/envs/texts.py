"""Text in a column: a key of eight bytes for each row, however long the text is.

A key is a hash, so all workers, ranks, datasets and runs agree on it. As with `sys.intern`, a process holds each text
once. Whoever sends or saves keys sends `texts_of` them too, and the receiver calls `keys_of` on those.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

# The key of a row that nothing has written, such as an absent agent's.
BLANK = 0
_TEXTS: dict[int, str] = {}


def keys_of(texts: Any) -> np.ndarray:
    """For a text, or for several in any shape. Bytes are UTF-8. Anything else raises a TypeError."""
    texts = np.asarray(texts, object)
    listed = texts.ravel().tolist()
    keys = {text: _key_of(text) for text in set(listed)}
    return np.array([keys[text] for text in listed], np.int64).reshape(texts.shape)


def _key_of(text: str | bytes) -> int:
    text = str(text) if isinstance(text, str) else str(text, errors="replace")
    key = int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)
    _TEXTS.setdefault(key, text)
    return key


def texts_of(keys: Iterable[int]) -> list[str]:
    return ["" if key == BLANK else _TEXTS[key] for key in keys]


def held_texts() -> list[str]:
    return list(_TEXTS.values())


def forget_texts() -> None:
    """For a worker, which never reads a key back."""
    _TEXTS.clear()
