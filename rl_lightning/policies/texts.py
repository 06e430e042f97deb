"""Where text ends: a policy turns its columns of keys into vectors, and knows which texts it has learned from."""

import logging
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from rl_lightning import ranks
from rl_lightning.envs.observations import TEXT_FEATURES
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.texts import BLANK, keys_of, texts_of
from rl_lightning.errors import ConfigError
from rl_lightning.networks.text import TextEncoder, word_vector
from rl_lightning.policies.wording import nearest_task

log = logging.getLogger(__name__)

AnyColumns = TypeVar("AnyColumns", bound=Mapping[str, Any])

# Up to so many texts are a list of tasks. More are a language: an env makes them up as it goes, and they reach into
# every direction of a vector, so that a network can make sense of one that it has not met.
FEW_TEXTS = 256
# A kilobyte each.
_MOST_VECTORS = 2**18
_LISTED = 12


class TextReader:
    """Each distinct text is made a vector once.

    Attributes:
        columns: Those that hold text.
        encoder: What reads a text, if not its words alone.
        known: The texts that training has shown, or None once an env has shown too many.
        unknown: Those that `act` would refuse, and that have been read since this was last cleared.
    """

    def __init__(self, spaces: Spaces) -> None:
        self.columns = [entry.name for entry in spaces.observation.entries if entry.kind == "text"]
        self.encoder: TextEncoder | None = None
        self.known: set[str] | None = set()
        self.unknown: set[str] = set()
        self._vectors: dict[str, np.ndarray] = {}
        self._nearest: dict[str, tuple[str, str]] = {}
        self._announced: set[tuple[str, str]] = set()

    def use(self, encoder: TextEncoder | None) -> None:
        self.encoder, self._vectors, self._nearest = encoder, {}, {}

    def keys_in(self, columns: Mapping[str, Any]) -> set[int]:
        found = [np.unique(keys).tolist() for keys in self._key_columns(columns).values()]
        return set().union(*found) - {BLANK}

    def _key_columns(self, columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Less any that are vectors already."""
        held = {name: torch.as_tensor(columns[name]) for name in self.columns if name in columns}
        return {name: column.cpu().numpy() for name, column in held.items() if not column.is_floating_point()}

    def read(self, columns: AnyColumns) -> AnyColumns:
        """With each column of keys [...] as vectors [..., TEXT_FEATURES]."""
        if not self.columns:
            return columns
        vectors = {}
        for name, column in self._key_columns(columns).items():
            keys, places = np.unique(column, return_inverse=True)
            distinct = [self._vector(text and self._judge(text)[0]) for text in _clean(keys.tolist())]
            vectors[name] = np.array(distinct, np.float32)[places]
            self.unknown.update(text for text in _clean(keys[keys != BLANK].tolist()) if self._judge(text)[1])
        return {**columns, **vectors}  # type: ignore[return-value]

    def _vector(self, text: str) -> np.ndarray:
        if text not in self._vectors:
            if len(self._vectors) >= _MOST_VECTORS:
                self._vectors, self._nearest, self._announced = {}, {}, set()
            self._vectors[text] = (self.encoder or word_vector)(text) if text else np.zeros(TEXT_FEATURES, np.float32)
        return self._vectors[text]

    def _judge(self, text: str) -> tuple[str, str]:
        """The text that stands for this one, and any reason not to act on it.

        With an encoder, new wording stands for the nearest of a few known texts. Its own vector lies between theirs,
        where a network has learned nothing and does a blend of their tasks.
        """
        # An untrained policy is as good at one text as at any other.
        if not self.known or text in self.known or (self.encoder and len(self.known) > FEW_TEXTS):
            return text, ""
        if not self.encoder:
            return text, "only a text_encoder could read"
        if text not in self._nearest:
            self._nearest[text] = nearest_task(text, self.known, self._vector)
        return self._nearest[text]

    def taken_for(self, text: str) -> str:
        """The text that `act` goes by when it is given this one. It refuses what `act` would."""
        task, doubt = self._judge(text := _cleaned(text))
        if doubt:
            raise ConfigError(
                f"The policy never learned from the text {text!r:.200}, which {doubt}. It knows {self.listing()}. "
                "Give one of those."
            )
        if task != text and (text, task) not in self._announced:
            self._announced.add((text, task))
            log.warning(f"The policy takes {text!r:.200} for its task {task!r:.200}.")
        return task

    def vector(self, text: str) -> np.ndarray:
        """What an ONNX export takes for a text: [TEXT_FEATURES]."""
        return self._vector(self.taken_for(*texts_of([keys_of(text).item()]))).copy()

    def refuse_unknown(self, columns: Mapping[str, Any]) -> None:
        for text in texts_of(self.keys_in(columns)) if self.columns else ():
            self.taken_for(text)

    def warn_of_unknown(self, reader: str) -> None:
        """A score counts episodes on which a deployed policy would not act."""
        if self.unknown:
            listed = self.listing(self.unknown)
            log.warning(f"{reader} met texts that training never did, and `act` will refuse: {listed}.")

    def listing(self, texts: Iterable[str] | None = None) -> str:
        """Some of `texts`, or of the known ones."""
        listed = sorted(self.known or () if texts is None else texts)
        more = f" and {len(listed) - _LISTED:,} more" * (len(listed) > _LISTED)
        return ", ".join(f"{text!r:.200}" for text in listed[:_LISTED]) + more

    def note(self, rows: Mapping[str, Any], from_env: bool = False) -> None:
        """Training learns from these rows."""
        if self.columns:
            self._add(_clean(self.keys_in(rows)), from_env)

    def _add(self, texts: Iterable[str] | None, from_env: bool) -> None:
        if texts is None:
            self.known = None
        elif self.known is not None and (new := set(texts) - self.known):
            self.known = None if from_env and len(self.known) + len(new) > FEW_TEXTS else self.known | new
            self._nearest = {}

    def share(self) -> None:
        """The weights learn from every rank's envs. Every rank calls it."""
        for texts in ranks.gather(self.known) if self.columns else ():
            self._add(texts, from_env=True)

    def state_dict(self) -> dict[str, Any]:
        known = None if self.known is None else sorted(self.known)
        return {"known": known, "encoder": self.encoder and self.encoder.saved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """What this run's demonstrations have shown already stays known."""
        self._add(state["known"], from_env=False)
        self.use(state["encoder"] and TextEncoder(state["encoder"]))


def _clean(keys: Iterable[int]) -> list[str]:
    return list(map(_cleaned, texts_of(keys)))


def _cleaned(text: str) -> str:
    """Without the differences that nobody can see."""
    return unicodedata.normalize("NFC", text).strip()
