"""Two habits of the process's memory management that cost a run time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Just under the most that glibc adapts to.
_LARGE_BLOCK = 31 * 2**20
_MANY_OBJECTS = 50_000


@contextmanager
def paused_collector() -> Iterator[None]:
    """While a large package is imported, the garbage collector would search the whole heap again and again.

    What that import made is there to stay, so it then joins the oldest generation without the two searches on the way.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Whoever has frozen objects wants them to stay so.
            if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def keep_freed_memory() -> None:
    """glibc hands freed megabytes back to the system, and every update then faults them in again, page by page.

    It keeps twice as much as the largest block that it has seen freed, so show it one. No page of that is touched.
    """
    bytes(_LARGE_BLOCK)
