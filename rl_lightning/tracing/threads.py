"""Keeps NumPy's BLAS on the calling thread.

It would take every core, whatever share of them a run has. Beside torch's own threads, that is three times slower.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")


@cache
def _libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def on_one_thread(function: Callable[[T], T]) -> Callable[[T], T]:
    def limited(inputs: T) -> T:
        threaded = [(library, count) for library in _libraries() if (count := library.get_num_threads()) != 1]
        for library, _ in threaded:
            library.set_num_threads(1)
        try:
            return function(inputs)
        finally:
            for library, count in threaded:
                library.set_num_threads(count)

    return limited
