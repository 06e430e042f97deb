"""Skipping the checks for what a user's code may have changed, while none of it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_SPELL: ContextVar[object | None] = ContextVar("spell", default=None)


@contextmanager
def undisturbed() -> Iterator[None]:
    """For a block in which no hook, callback or subclass gets at the model, its optimisers or its batches."""
    token = _SPELL.set(object())
    try:
        yield
    finally:
        _SPELL.reset(token)


def look_again() -> None:
    """For our own code, when it has changed a module's settings or parts in such a block."""
    if is_undisturbed():
        _SPELL.set(object())


def is_undisturbed() -> bool:
    return _SPELL.get() is not None


class Lookout:
    """Says whether to check: always, or once in each `undisturbed` block."""

    _spell: object | None = None

    def must_look(self) -> bool:
        last, self._spell = self._spell, _SPELL.get()
        return last is None or last is not self._spell
