"""Failures that a user can mend. The command line prints their message and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class RLLightningError(Exception):
    """Base of every error whose message gives the cause and the mend."""

    # Whether the other ranks were told, so that one on each machine is enough to report it.
    is_shared = False


class ConfigError(RLLightningError, ValueError):
    """An argument, config file, space or pairing that cannot work."""


class DemonstrationError(ConfigError):
    """Demonstrations that are missing, damaged, or do not fit the env."""


class CheckpointError(RLLightningError, ValueError):
    """A checkpoint that cannot be read, trusted or written."""


class EnvError(RLLightningError, RuntimeError):
    """An environment raised, died, hung or broke its own spaces."""


class ExportError(RLLightningError, RuntimeError):
    """A policy that cannot be exported, or whose export does not act as it does."""


class NonFiniteError(RLLightningError, FloatingPointError):
    """NaN or infinity came from an environment or a loss."""


class ResourceError(RLLightningError, RuntimeError):
    """More devices were asked for than the machine has."""


class RankError(RLLightningError, RuntimeError):
    """Another rank of a data-parallel run failed, died or cannot be reached."""


class Stopped(SystemExit):
    """A signal ended the run."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number, self.code = number, 128 + number


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known name, or "" when none is near."""
    spellings = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """What another library's error says, as a clause for one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".")
