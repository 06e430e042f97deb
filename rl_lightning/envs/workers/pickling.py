"""Users' objects on their way to a worker, and back.

A class from a script or notebook goes out by value. It comes back as a reference, because cloudpickle would
overwrite the original's methods with copies that no longer see the script's globals.
"""

import copyreg
import io
import pickle
import sys
import traceback
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cloudpickle
import numpy as np

from rl_lightning.errors import EnvError

_originals: WeakValueDictionary[int, type] = WeakValueDictionary()  # in the parent
_copies: dict[type, int] = {}  # in a worker
# MuJoCo's infos are full of these, which NumPy's own way takes three times as long to pickle.
_SCALARS: dict[type, Any] = {
    **dict.fromkeys((np.float32, np.float64), lambda value: (type(value), (float(value),))),
    **dict.fromkeys((np.int32, np.int64), lambda value: (type(value), (int(value),))),
}


class _Outward(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: dict[type, int] = {}

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            self.classes[obj], _originals[id(obj)] = id(obj), obj
        return reduced


class _Homeward(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in _copies:
            return _original, (_copies[obj],)
        return super().reducer_override(obj)


def _original(key: int) -> type:
    return _originals[key]


def dump_for_worker(value: Any) -> bytes:
    main = sys.modules["__main__"]
    if main.__name__ == "__mp_main__":
        # In a spawned rank the script goes by this name, which cloudpickle takes for an importable one.
        cloudpickle.register_pickle_by_value(main)
    pickler = _Outward(file := io.BytesIO())
    pickler.dump(value)
    pickler.dump(pickler.classes)
    return file.getvalue()


def dump_plain(value: Any) -> bytes:
    """As `dump_for_worker`, but quicker, for builtin values alone."""
    return pickle.dumps(value) + pickle.dumps({})


def load_in_worker(payload: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(payload))
    value = unpickler.load()
    _copies.update(unpickler.load())
    return value


def dump_for_parent(value: Any) -> bytes:
    """What `pickle.loads` opens in the parent."""
    try:
        # Several times as fast, and enough for nearly every info.
        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | _SCALARS
        pickler.dump(value)
    except Exception:
        _Homeward(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _survives(value: Any) -> bool:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True


def sendable(value: Any, depth: int = 8) -> Any:
    """`value`, with text in place of the parts that do not survive pickling."""
    if _survives(value):
        return value
    if depth and isinstance(value, dict):
        return {sendable(key, 0): sendable(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [sendable(item, depth - 1) for item in value]
    return f"<unpicklable {type(value).__name__}>"


class Failure(NamedTuple):
    """An exception with what pickling would lose: its cause, and its traceback as a note."""

    error: BaseException
    cause: BaseException | None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if error.__cause__ is None:
            return cls(_with_traceback(error), None)
        return cls(_with_traceback(error, chain=False), _with_traceback(error.__cause__))


def _with_traceback(error: BaseException, chain: bool = True) -> BaseException:
    text = "".join(traceback.format_exception(error, chain=chain)).rstrip()
    if not _survives(error):
        error = EnvError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the env worker:\n{text}")
    return error
