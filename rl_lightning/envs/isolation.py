"""Each copy of an env runs as if it had the process to itself: its generators, and torch's modes and settings."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from zlib import crc32

from rl_lightning.envs.generators import GENERATORS, no_entropy, take_over_spaces
from rl_lightning.envs.layers import stacks
from rl_lightning.envs.reach import generators_among, reachable

# A call that is watched costs ten of a quick env's steps. So these many are, at first, and then one step in so many.
_WATCHED_STEPS, _WATCHED_RESETS, _WATCH_EVERY = 64, 8, 4096
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps")
_NOTHING = nullcontext()
_RUN_SEED = "PL_GLOBAL_SEED"


def outside_lightning(dtype: Any = None) -> AbstractContextManager[Any]:
    """Undo what Lightning has set for the learner: no gradients, inference mode, autocast and another default dtype."""
    if not (torch := sys.modules.get("torch")):
        return _NOTHING
    casting, usual = [*filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)], torch.get_default_dtype()
    if torch.is_grad_enabled() and not (casting or torch.is_inference_mode_enabled()) and dtype in (None, usual):
        return _NOTHING
    modes = ExitStack()
    for mode in (
        torch.inference_mode(False),
        torch.enable_grad(),
        *(torch.autocast(d, enabled=False) for d in casting),
    ):
        modes.enter_context(mode)
    modes.callback(torch.set_default_dtype, usual)
    torch.set_default_dtype(dtype or usual)
    return modes


def _read_settings() -> dict[str, Any]:
    """By the name of torch's function that sets each. Lightning's `seed_everything` also notes its seed."""
    settings = {_RUN_SEED: os.environ.get(_RUN_SEED)}
    if torch := sys.modules.get("torch"):
        settings["set_grad_enabled"], settings["set_default_dtype"] = torch.is_grad_enabled(), torch.get_default_dtype()
        settings["set_num_threads"] = torch.get_num_threads()
    return settings


def _write_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name != _RUN_SEED:
            getattr(sys.modules["torch"], name)(value)
        elif value is None:
            del os.environ[name]
        else:
            os.environ[name] = value


class Surroundings:
    """What one env finds in the process while it is called.

    Attributes:
        settings: Those that it has changed.
    """

    def __init__(self, seed: int) -> None:
        self.settings: dict[str, Any] = {}
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed = seed
        self._states: dict[str, Any] = {}

    @contextmanager
    def generators(self, names: Iterable[str], used: set[str]) -> Iterator[None]:
        """Swap these in, and add to `used` those that the block draws from or seeds."""
        outer, states = {name: GENERATORS[name].read() for name in names}, self._states
        try:
            for name in outer:
                if name in states:
                    GENERATORS[name].write(states[name])
                else:
                    GENERATORS[name].seed(self._seed)
                    states[name] = None if name in used else GENERATORS[name].read()
            with no_entropy() if "spaces" in outer else _NOTHING:
                yield
        finally:
            for name, state in outer.items():
                before, states[name] = states.get(name), GENERATORS[name].read()
                GENERATORS[name].write(state)
                if name not in used and before is not None and before != states[name]:
                    used.add(name)

    def run(self, names: Iterable[str], used: set[str], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.generators(names, used):
            if "torch" not in names:
                return function(*args, **kwargs)
            with outside_lightning():
                outer = _read_settings()
                _write_settings(self.settings)
                try:
                    return function(*args, **kwargs)
                finally:
                    self.settings = {name: now for name, now in _read_settings().items() if outer.get(name, now) != now}
                    _write_settings({name: outer[name] for name in self.settings})
                    used.update(["torch"] if self.settings else ())


class Isolation:
    """Makes and calls envs, each in its own `Surroundings`, whose generators follow from its episode's seed.

    Swapping a generator costs as much as a quick env's step. So only those are swapped that the envs' code names, or
    that they are seen to use while they are watched. That changes nothing for an env that uses none.

    Args:
        seed: With an env's index, decides what its constructor draws.
        first_index: That of the first env to be made.
        makers: The callables and arguments that they will be made with.
    """

    def __init__(self, seed: int, first_index: int, makers: Sequence[Any]) -> None:
        take_over_spaces(reachable(makers, skipped=()))
        self._seed, self._first_index = seed, first_index
        self._own: list[Surroundings] = []
        self._used: set[str] = set()
        self._used_in_resets: set[str] = set()
        self._steps = self._resets = 0
        self._is_watched = True

    def make(self, function: Callable[..., Any], *args: Any) -> Any:
        own = Surroundings(crc32(str(self._first_index + len(self._own)).encode(), self._seed))
        env = own.run(GENERATORS, set(), function, *args)
        self._used.update(["torch"] if own.settings else ())
        if not self._own:
            self._study(env)
        self._own.append(own)
        return env

    def _study(self, env: Any) -> None:
        named = reachable(layers := stacks(env)[0], skipped=("__init__",))
        self._used_in_resets |= generators_among(named)
        if self._used_in_resets:
            self._used |= generators_among(reachable(layers, skipped=("__init__", "reset", "seed")))
        take_over_spaces(named)

    def always_swap(self, name: str) -> None:
        """For a generator that the envs are sure to use, whether or not they are seen to."""
        self._used.add(name)

    def begin_step(self) -> bool:
        """Call before the envs take a step each. Returns whether they must take it through `run`."""
        steps = self._steps = self._steps + 1
        is_watched = self._is_watched = (steps - 2) * len(self._own) < _WATCHED_STEPS or not steps % _WATCH_EVERY
        return is_watched or bool(self._used)

    def run(self, index: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if names := GENERATORS if self._is_watched else self._used and tuple(self._used):
            return self._own[index].run(names, self._used, function, *args, **kwargs)
        return function(*args, **kwargs)

    def reset(self, index: int, env: Any, seed: int) -> Any:
        own, self._resets = self._own[index], self._resets + 1
        own.seed(seed)
        if self._used or self._used_in_resets or self._is_watched or self._resets <= len(self._own) + _WATCHED_RESETS:
            answer = own.run(GENERATORS, self._used_in_resets, env.reset, seed=seed)
            self._used.update(["torch"] if own.settings else ())
            return answer
        return env.reset(seed=seed)

    def call(self, index: int, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """For a method that is called now and then, from anywhere."""
        return self._own[index].run(GENERATORS, set(), lambda: function(*args, **kwargs))
