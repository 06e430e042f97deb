"""Whether the final observations in a simulator's info went through the same wrappers as its other observations."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rl_lightning.envs.answers import FINAL_KEYS, read_step
from rl_lightning.envs.layers import has, layers


def final_in(info: Mapping[str, Any]) -> Any:
    return next((info[key] for key in FINAL_KEYS if info.get(key) is not None), None)


class WrapperWatch:
    """Notes what the layer that resets has returned, if there are wrappers around it."""

    def __init__(self, env: Any) -> None:
        stack = layers(env)
        resetting = next((layer for layer in stack if has(layer, "auto_reset")), stack[-1])
        self._inner: tuple[list[Any], list[Any]] | None = None
        if resetting is not env:
            self._step, resetting.step = resetting.step, self._note

    def _note(self, action: Any) -> Any:
        answer = read_step(self._step(action))
        self._inner = _marks(answer[0]), _marks(final_in(answer[4]))
        return answer

    def missed(self, observation: Any, final: Any) -> bool:
        """A wrapper changed the observation, and left the final one as it was."""
        return self._inner is not None and not _is_same(self._inner[0], observation) and _is_same(self._inner[1], final)


def _marks(tree: Any) -> list[tuple[Any, int]]:
    """Each leaf, and how often it has been written to."""
    if isinstance(tree, Mapping):
        return [mark for value in tree.values() for mark in _marks(value)]
    return [(tree, tree._version if isinstance(tree, Tensor) and not tree.is_inference() else 0)]


def _is_same(marks: list[Any], tree: Any) -> bool:
    now = _marks(tree)
    return [(id(leaf), version) for leaf, version in marks] == [(id(leaf), version) for leaf, version in now]
