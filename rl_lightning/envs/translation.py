"""Between an env and a policy that learned from logs alone, whose spaces say the same in another form."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_lightning.envs import trees
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.envs.observations import Columns, Entry, ObservationCodec
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.trees import squeezed
from rl_lightning.errors import ConfigError


class Translation:
    """A log has no bounds, cannot tell a number from an array of one, and does not say that a code is a category.

    A policy gets the values that `act` would read from the env's observation, and the env gets the values that `act`
    would return. Nothing is translated for a team or a simulator.
    """

    def __init__(self, policy: Spaces, env: Spaces) -> None:
        self._policy, self._env, applies = policy, env, not (env.team or env.is_simulator)
        given = {entry.name: entry for entry in env.observation.entries} if applies and policy.from_logs else {}
        pairs = [(own, given[own.name]) for own in policy.observation.entries if own.name in given]
        self._entries = {own.name: (own, theirs) for own, theirs in pairs if _is_logged_entry(own, theirs)}
        self._action_order = _logged_order(policy.env_action, env.env_action) if applies else []

    def __bool__(self) -> bool:
        return bool(self._entries or self._action_order)

    @property
    def columns(self) -> list[str]:
        """Those of the observation that are translated."""
        return list(self._entries)

    def check(self, acting: bool) -> None:
        """Raise if the policy cannot learn in the env, or with `acting` even act there."""
        seen = self._env
        if self._entries:
            space = self._policy.observation.space
            shown = {theirs.path: trees.at(space, own.path) for own, theirs in self._entries.values()}
            leaves = (shown.get(path, leaf) for path, leaf in trees.leaves(seen.observation.space))
            seen = replace(seen, observation=ObservationCodec(trees.with_leaves(seen.observation.space, leaves)))
        if self._action_order:
            seen = replace(seen, action=self._policy.env_action, offsets=None)
        if difference := self._policy.difference(seen, acting):
            raise ConfigError(
                f"The policy and the env differ in their {difference}. Use the env that it was built for, or a wrapper "
                "that gives this one the policy's spaces."
            )

    def for_policy(self, columns: Columns) -> Columns:
        """Rows [env, ...] that hold the env's observation, with the policy's in its place."""
        if not self._entries:
            return columns
        return columns | {name: _read_as(*pair, columns[name]) for name, pair in self._entries.items()}

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        """The policy's action vectors [env, size] as the env's."""
        if not self._action_order:
            return actions
        parts = self._policy.env_action.parts
        return self._env.env_action.encode([parts[index].decode(actions) for index in self._action_order])

    def one_for_env(self, action: Any) -> Any:
        """What `act` returned, as the env's `step` takes it."""
        if not self._action_order:
            return action
        own = self._policy.env_action
        vector = own.encode([np.asarray(trees.at(action, path))[None] for path, _ in trees.leaves(own.space)])
        return self._env.env_action.decode(self.for_env(vector))[0]


def _is_logged_entry(own: Entry, theirs: Entry) -> bool:
    """Whether they differ, but only as the entry of a log differs from that of the env that wrote it."""
    if squeezed(own.shape) != squeezed(theirs.shape) or not {own.kind, theirs.kind} <= {"vector", "categorical"}:
        return False
    if not own.sizes:
        is_cast = own.dtype.kind == "f" and theirs.dtype.kind != "f"
        return is_cast or (own.shape != theirs.shape and not theirs.sizes)
    if not theirs.sizes:
        return False
    # A log's categories count from 0, or from below that, up to the greatest that it holds.
    added = np.ravel(theirs.start) - np.ravel(own.start)
    is_within = (added >= 0).all() and np.array_equal(added + theirs.sizes, own.sizes)
    return bool(is_within and (added.any() or own.shape != theirs.shape))


def _read_as(own: Entry, theirs: Entry, column: np.ndarray) -> np.ndarray:
    values = (column + theirs.start if theirs.sizes else column).reshape(len(column), *own.shape)
    if own.sizes:
        return values - own.start
    return values.astype(own.dtype) if own.dtype.kind == "f" else values


def _logged_order(own: ActionCodec, theirs: ActionCodec) -> list[int]:
    """For each of the env's leaves, the index of the policy's. It is empty unless they differ as a log's would."""
    ours, others = dict(trees.leaves(own.space)), dict(trees.leaves(theirs.space))
    if ours.keys() != others.keys() or trees.describe(own.space) == trees.describe(theirs.space):
        return []
    # A mask lists the discrete parts in the env's order.
    chosen = [[path for path, leaf in each.items() if not isinstance(leaf, spaces.Box)] for each in (ours, others)]
    fits = chosen[0] == chosen[1] and all(_has_same_values(ours[path], others[path]) for path in ours)
    return [list(ours).index(path) for path in others] if fits else []


def _has_same_values(own: Any, theirs: Any) -> bool:
    if squeezed(own.shape) != squeezed(theirs.shape):
        return False
    if isinstance(own, spaces.Box):
        # With no bounds, its vectors are in the env's units.
        return not (np.isfinite(own.low) | np.isfinite(own.high)).any()
    return not isinstance(own, trees.Labels) and np.array_equal(trees.choices(own), trees.choices(theirs))
