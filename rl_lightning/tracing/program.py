"""Lines of NumPy to one function."""

import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Line(NamedTuple):
    """`targets = call`, which reads the variables in `sources`.

    Attributes:
        key: Lines with the same key and sources compute the same, unless their `memory` is written to.
    """

    targets: list[str]
    call: str
    sources: Sequence[str] = ()
    has_effect: bool = False
    key: Hashable = None
    memory: Sequence[Any] = ()


def without_repeats(lines: list[Line], written: set[Any]) -> Iterator[Line]:
    """A value that has been computed already is used again, as the count of valid rows is by every mean."""
    first: dict[Hashable, list[str]] = {}
    same: dict[str, str] = {}
    for line in lines:
        if line.key is not None and written.isdisjoint(line.memory):
            earlier = first.setdefault((line.key, *(same.get(name, name) for name in line.sources)), line.targets)
            if earlier is not line.targets:
                same.update(zip(line.targets, earlier, strict=True))
                line = Line(line.targets, ", ".join(earlier), earlier)
        yield line


def assemble(lines: list[Line], result: Line, scope: dict[str, Any]) -> tuple[Callable[[Any], Any], set[str]]:
    """The function of `inputs` that returns `result`, and the variables that it needs for that."""
    needed, kept = set(result.sources), [f"return {result.call}"]
    for line in reversed(lines):
        if line.has_effect or needed.intersection(line.targets):
            text = f"{', '.join(line.targets)} = {line.call}"
            # The next result then lands in memory that is still in the cache.
            spent = sorted(set(line.sources) - needed)
            kept.append(f"{text}; del {', '.join(spent)}" if spent else text)
            needed.update(line.sources)
    exec("\n  ".join(["def replay(inputs):", *reversed(kept)]), scope)
    # As in torch, an overflow gives infinity and no warning. NumPy keeps that setting in the context.
    (context := contextvars.Context()).run(np.seterr, all="ignore")
    return partial(context.run, scope["replay"]), needed
