"""`demo_episodes`, checked."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from rl_lightning import checks
from rl_lightning.data.demonstrations.recording import Recording
from rl_lightning.errors import ConfigError, DemonstrationError, did_you_mean

DemoEpisodes = str | int | Sequence[int] | None

_SPAN = re.compile(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?")


class Selection:
    """All episodes, a count of the first ones, or numbers, ranges and the names of a recording's groups."""

    def __init__(self, episodes: DemoEpisodes) -> None:
        self._count = checks.count("demo_episodes", episodes) if isinstance(episodes, int | float) else None
        self._spans: list[range] = []
        self._names: list[str] = []
        if episodes is None or isinstance(episodes, int | float):
            return
        parts = episodes.split(",") if isinstance(episodes, str) else list(map(str, episodes))
        for part in parts:
            if found := _SPAN.fullmatch(part):
                self._spans.append(range(int(found[1]), int(found[2] or found[1]) + 1))
            elif isinstance(episodes, str) and any(map(str.isalpha, part)):
                self._names.append(part.strip())
        if not (parts and all(self._spans) and len(self._spans) + len(self._names) == len(parts)):
            raise ConfigError(f"demo_episodes must be a count, a list, or ranges such as 0-49,60, not {episodes!r}.")

    @property
    def numbers(self) -> list[int]:
        """Those that it spells out."""
        return sorted({number for span in (*self._spans, range(self._count or 0)) for number in span})

    def of(self, recording: Recording, name: str) -> list[int]:
        known = list(recording.lengths)
        if not known:
            raise DemonstrationError(f"{name} has no episodes. Record some.")
        has = f"{name} has {len(known)}, numbered from {known[0]} to {known[-1]}"
        if not (self._spans or self._names):
            if (self._count or 0) > len(known):
                raise DemonstrationError(f"demo_episodes asks for {self._count:,} episodes, but {has}.")
            return known[: self._count]
        chosen = set()
        for span in self._spans:
            inside = known[bisect_left(known, span.start) : bisect_left(known, span.stop)]
            # A log's own ids may leave gaps.
            for number in () if inside and recording.is_log else span[: len(known) + 1]:
                if number not in recording.lengths:
                    raise DemonstrationError(f"demo_episodes names episode {number}, but {has}.")
            chosen.update(inside)
        for group in self._names:
            if not recording.groups.get(group):
                hint = did_you_mean(group, recording.groups) or " Give a count, a list, or ranges such as 0-49,60."
                raise DemonstrationError(f"demo_episodes names {group!r}, but {name} has no such episodes.{hint}")
            chosen.update(recording.groups[group])
        return sorted(chosen)
