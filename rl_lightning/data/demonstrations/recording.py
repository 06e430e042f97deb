"""What every on-disk format offers."""

import io
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from rl_lightning.data.demonstrations.ragged import Ragged
from rl_lightning.errors import DemonstrationError, RLLightningError, first_line
from rl_lightning.naming import import_extra

NOT_NUMBERS = "it holds no numbers"
LEAVE_OUT = "leave the episode out with demo_episodes"
# What a column is called that holds the whole of one.
OBSERVATIONS, ACTIONS = ("observation", "observations", "obs"), ("action", "actions", "acts")
# A state is the whole observation only where there is nothing else.
WHOLE_OBSERVATIONS = (*OBSERVATIONS, "state", "states")
REWARDS = ("reward", "next.reward", "rewards", "rews")


class Recording(ABC):
    """Episodes of named columns. A column is read only when it is asked for, so one that nothing uses cannot fail.

    It keeps no open file across a fork.

    Attributes:
        path: Where it is.
        lengths: The actions in each episode, by the episode's number, rising.
        chosen: The numbers of the episodes that are in use.
        shapes: The declared shape of one row of each small column.
        images: The declared shape of one frame of each image column.
        texts: The columns that `read` gives as strings, or as their UTF-8 bytes. They are among the `unusable` too.
        unusable: Why each of the other columns can give no numbers.
        spaces: The observation and action space, if the format records them.
        keeps_order: Whether columns are listed in their author's order.
        keeps_types: Whether it tells the integer 1 from the float 1.0.
        is_remote: Whether files are downloaded as they are needed.
        is_a_robots: Whether the format is one for robots' demonstrations.
        is_log: Whether it is a log of steps, as offline RL keeps them. With no env, its spaces are then as a plain
            env's would be. A last step that has no successor is never replayed, unless it terminates.
        own_keys: The keys of `demo_columns` that say how it is laid out, and so name no entry.
        layout: The columns that do that, and others that only the format knows for bookkeeping.
        endings: The columns that flag an episode's last step.
        outcomes: The columns that give an episode's return away from its first step.
        groups: The episodes that a name stands for in `demo_episodes`.
        doubt: What must be settled before anything learns from its rewards, and how.
        facts: What `check` should say of how it was read.
        words: The distinct texts of each action column that has them. It is read as their codes.
        value_names: What each value in a column's row is called, if the format says.
        task: What every episode does, if the user has said.
        levels: What `levels_of` has found so far.
    """

    format: str
    fps: float | None = None
    spaces: tuple[gym.Space, gym.Space] | None = None
    keeps_order = True
    keeps_types = True
    is_remote = False
    doubt = ""
    task: str | None = None
    is_log = False
    is_a_robots = False
    own_keys: tuple[str, ...] = ()

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lengths: dict[int, int] = {}
        self.chosen: list[int] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.images: dict[str, tuple[int, ...]] = {}
        self.texts: set[str] = set()
        self.unusable: dict[str, str] = {}
        self.layout: set[str] = set()
        self.endings: set[str] = set()
        self.outcomes: set[str] = set()
        self.groups: dict[str, list[int]] = {}
        self.facts: dict[str, str] = {}
        self.words: dict[str, list[str]] = {}
        self.value_names: dict[str, list[str]] = {}
        self.levels: dict[str, Any] = {}
        self._samples: dict[str, np.ndarray | None] = {}

    @property
    def columns(self) -> dict[str, tuple[int, ...]]:
        return self.shapes | self.images

    @abstractmethod
    def read(self, episode: int, column: str) -> np.ndarray:
        """A small column [time, ...]. An observation may have one more row, for the episode's final one."""

    def read_many(self, episodes: Sequence[int], column: str) -> Ragged:
        return Ragged.of([self.read(episode, column) for episode in episodes])

    @abstractmethod
    def frames(self, episode: int, column: str, start: int, stop: int) -> np.ndarray:
        """Frames [time, ...] as they were recorded, as many of those from `start` to `stop` as there are."""

    def sample(self, column: str) -> np.ndarray | None:
        """A small column of the first chosen episode. If it cannot be read, that is reported where it is needed."""
        if column not in self._samples:
            self._samples[column] = None
            with suppress(Exception):
                self._samples[column] = values if len(values := self.read(self.chosen[0], column)) else None
        return self._samples[column]

    def has_final_frame(self, episode: int, column: str) -> bool:
        return False

    def set_task(self, text: str) -> None:
        self.task = text
        self._add_text("task")

    def may_vary(self, column: str) -> bool:
        """False if a column of text is known, without reading it all, to hold just one."""
        return True

    def is_depth(self, column: str) -> bool:
        return "depth" in column.lower()

    def check(self, episode: int, column: str, is_action: bool) -> None:  # noqa: B027
        """Find a fault now that reading would find only later, or never."""

    def fetch(self, episodes: Sequence[int], columns: Collection[str]) -> None:  # noqa: B027
        """Download these together, if they are not here yet."""

    def opened(self) -> AbstractContextManager[Any]:
        """For many reads in a row."""
        return nullcontext()

    def title(self, episode: int) -> str:
        """What messages call an episode."""
        return str(episode)

    def moment(self, episode: int, step: int) -> str:
        return f"step {step}"

    def place(self, episode: int, column: str) -> str:
        return f"column {column} in episode {self.title(episode)} of {self.path}"

    def _add_array(self, column: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """List a column by the shape of its rows."""
        if dtype.kind in "OSTU" and shape in ((), (1,)):
            self._add_text(column)
        elif dtype.kind not in "biuf":
            self.unusable[column] = NOT_NUMBERS
        elif len(shape) == 3 and sorted(shape)[1] >= 3:
            self.images[column] = shape
        else:
            self._add_numbers(column, shape, dtype)

    def _add_text(self, column: str) -> None:
        self.texts.add(column)
        self.unusable[column] = NOT_NUMBERS

    def _add_numbers(self, column: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """A plane of depths or of grey levels is an image, though its format lists it as any other array."""
        plane = [length for length in shape if length != 1]
        least = 8 if self.is_depth(column) else 32 if dtype in (np.uint8, np.uint16) else np.inf
        if len(plane) == 2 and min(plane) >= least:
            self.images[column] = shape if len(shape) == 3 else (*plane, 1)
        else:
            self.shapes[column] = shape


@contextmanager
def reading(place: str, mend: str = "") -> Iterator[None]:
    """Report whatever a damaged file makes its library raise, with the place."""
    try:
        yield
    except RLLightningError:
        raise
    except Exception as error:
        is_missing = isinstance(error, FileNotFoundError) and error.filename
        cause = f"{error.filename} is missing" if is_missing else first_line(error)  # type: ignore[attr-defined]
        mend = mend or "Restore the file" + (f", or {LEAVE_OUT}" if "episode" in place else "")
        raise DemonstrationError(f"Cannot read {place}: {cause or type(error).__name__}. {mend}.") from None


def require(module: str) -> Any:
    return import_extra(module, "demonstrations", "This")


def is_hidden(name: str) -> bool:
    """Such as what macOS leaves beside each file that it copies or zips."""
    return any(part.startswith((".", "__MACOSX")) for part in Path(name).parts)


def scattered(items: Sequence[int]) -> list[int]:
    """The first, the last and then the others in a fixed random order, so that any few are a fair sample."""
    return [*dict.fromkeys([*items[:1], *items[-1:], *np.random.RandomState(0).permutation(items).tolist()])]


def decode_image(encoded: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """An image file's pixels. Bytes get the colours of `shape`, and a plane gets a channel axis if `shape` has one."""
    image: Image.Image = Image.open(io.BytesIO(encoded))
    if image.mode in ("1", "L", "P", "RGBA") and shape[2:] == (3,):
        image = image.convert("RGB")
    pixels = np.asarray(image)
    return pixels[..., None] if pixels.ndim < len(shape) else pixels


def arrow_to_numpy(values: Any) -> np.ndarray:
    """An Arrow array of numbers, or of nested lists of them, as [rows, ...]. A missing number becomes NaN."""
    shape = [len(values)]
    values = getattr(values, "storage", values)
    while hasattr(values, "value_lengths"):
        lengths = np.unique(values.value_lengths().fill_null(0))
        if len(lengths) > 1:
            raise ValueError("its rows differ in length")
        shape.append(int(lengths.sum()))
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)
