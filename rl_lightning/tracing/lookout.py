"""Skipping the checks for what a user's code may have changed, while none of it runs."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_FOUND: ContextVar[dict[Hashable, Any] | None] = ContextVar("found", default=None)


@contextmanager
def undisturbed() -> Iterator[None]:
    """For a block in which no hook, callback or subclass gets at the model, its optimisers or its batches."""
    token = _FOUND.set({})
    try:
        yield
    finally:
        _FOUND.reset(token)


def is_undisturbed() -> bool:
    return _FOUND.get() is not None


def look_once(*call: Any) -> Any:
    """A function's result for the arguments that follow it. An `undisturbed` block keeps any result but None."""
    if (found := _FOUND.get()) is None:
        return call[0](*call[1:])
    if (result := found.get(call)) is None:
        result = found[call] = call[0](*call[1:])
    return result


def look_again() -> None:
    """For whoever has changed a module's settings or parts in such a block."""
    if found := _FOUND.get():
        found.clear()
