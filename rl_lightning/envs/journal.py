"""Bringing an env back to the middle of an episode.

Pickling is silently wrong for MuJoCo, Box2D and Atari, and a pickle is not data. A journal instead holds what
the env was told since its last reset, and tells a new env the same.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.plain import snapshot, unpack, with_tensors

# An episode that never ends must not grow memory for ever.
MAX_JOURNAL_STEPS = 100_000
MAX_JOURNAL_BYTES = 32 * 2**20


def layers(env: Any) -> list[Any]:
    """The env's wrappers from the outside in, then the env itself."""
    if env is env.unwrapped:
        return [env]
    # PettingZoo's converters keep what they wrap under another name.
    inner = next((vars(env)[name] for name in ("env", "aec_env") if name in vars(env)), env.unwrapped)
    return [env, *layers(inner)]


def _has(layer: Any, name: str) -> bool:
    """Unlike `hasattr`, not fooled by a wrapper that forwards reads but would keep what is set on it."""
    return name in vars(layer) or hasattr(type(layer), name)


def owner(env: Any, name: str) -> Any:
    """The outermost layer that has an attribute."""
    for layer in layers(env):
        if _has(layer, name) or (layer is env.unwrapped and hasattr(layer, name)):
            return layer
    known = {known for layer in layers(env) for known in dir(layer)}
    raise ConfigError(f"The env has no attribute or method {name!r}.{did_you_mean(name, known)}")


class Journal:
    """One env's open episode: its seed, its actions, and what callbacks did to the env.

    Args:
        env: A single env, or a native vector env, whose "episode" is everything since its one seeded reset.
        replay: Whether actions may be sent to the env again.
        assign: Sets an attribute of the env.
    """

    def __init__(self, env: Any, replay: bool, assign: Callable[[str, Any], None]) -> None:
        self._stateful = [
            layer for layer in layers(env) if _has(layer, "state_dict") and _has(layer, "load_state_dict")
        ]
        self._replay = replay
        self._assign = assign
        self._attributes: dict[str, Any] = {}
        self._unsaved: set[str] = set()
        self._seed = 0
        self._actions: list[bytes] | None = None
        self._changes: dict[int, dict[str, Any]] = {}

    def begin(self, seed: int) -> None:
        """Call before each reset."""
        self._seed, self._actions, self._changes = seed, [] if self._replay else None, {}
        if self._stateful or self._attributes:
            self._note_change(self._attributes)

    def record(self, action: np.ndarray) -> None:
        if self._actions is not None:
            self._actions.append(action.tobytes())
            if len(self._actions) > MAX_JOURNAL_STEPS or len(self._actions) * action.nbytes > MAX_JOURNAL_BYTES:
                self._actions, self._changes = None, {}

    def set_attr(self, name: str, value: Any) -> None:
        self._assign(name, value)
        try:
            self._attributes[name] = snapshot(value)
        except TypeError:
            self._attributes.pop(name, None)
            self._unsaved.add(name)
        self._note_change({name: self._attributes[name]} if name in self._attributes else {}, after_reset=True)

    def note_call(self, name: str, result: Any) -> None:
        """A method may have changed the env. It is not replayed: a checkpoint never chooses what to call."""
        if self._stateful:
            self._note_change({}, after_reset=True)
        elif result is None:
            self._unsaved.add(f"{name}()")

    def _note_change(self, attributes: dict[str, Any], after_reset: bool = False) -> None:
        if self._actions is not None:
            moment = len(self._actions) if after_reset else -1
            earlier = self._changes.get(moment, {}).get("attributes", {})
            self._changes[moment] = {"attributes": earlier | attributes, "own": self._own_state()}

    def _own_state(self) -> list[Any]:
        states = [layer.state_dict() for layer in self._stateful]
        try:
            return snapshot(states)
        except TypeError as error:
            raise ConfigError(f"the env's state_dict() cannot be saved: {error}. Return plain data") from None

    def state_dict(self) -> dict[str, Any]:
        return with_tensors(self.snapshot())

    def snapshot(self) -> dict[str, Any]:
        """The state with NumPy arrays in place of tensors. `restore` takes either."""
        actions = None if self._actions is None else snapshot(np.frombuffer(b"".join(self._actions), np.float32))
        return {
            "seed": self._seed,
            "actions": actions,
            "changes": dict(self._changes),
            "now": {"attributes": dict(self._attributes), "own": self._own_state()},
            "unsaved": sorted(self._unsaved),
        }

    def restore(
        self,
        state: dict[str, Any],
        action_shape: tuple[int, ...],
        reset: Callable[[int], Any],
        step: Callable[[np.ndarray], bool],
    ) -> bool:
        """Load the env's own state and replay its episode. Returns whether the whole episode was replayed.

        `reset` and `step` must call `begin` and `record` as in training; `step` says whether it may go on.
        """
        if state["unsaved"]:
            warnings.warn(
                f"What a callback did to the envs through {', '.join(state['unsaved'])} is not in the "
                "checkpoint. Give the env state_dict() and load_state_dict() to keep it.",
                stacklevel=1,
            )
        replayed = self._replay and state["actions"] is not None
        if replayed:
            self._apply(state["changes"].get(-1))
            reset(state["seed"])
            for moment, action in enumerate(unpack(state["actions"]).reshape(-1, *action_shape)):
                self._apply(state["changes"].get(moment))
                if not (replayed := step(action)):
                    break
        else:
            self._actions = None
        # Attributes come back as last set; the env may have moved them on since, as replay just did.
        last_change = state["changes"].get(len(self._actions or ()), {"attributes": {}})
        self._apply({**last_change, "own": state["now"]["own"]} if replayed else state["now"])
        if replayed:
            self._changes = dict(state["changes"])
        return replayed

    def _apply(self, change: dict[str, Any] | None) -> None:
        if change is None:
            return
        for name, value in change["attributes"].items():
            if not name.startswith("__"):
                self._assign(name, unpack(value))
                self._attributes[name] = value
        for layer, own in zip(self._stateful, change["own"], strict=False):
            layer.load_state_dict(unpack(own))
