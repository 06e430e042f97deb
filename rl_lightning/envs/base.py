"""The one way in which the collector drives environments, wherever they run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.envs.observations import Columns, check_finite
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.terms import Terms
from rl_lightning.errors import ConfigError, EnvError, NonFiniteError
from rl_lightning.flags import all_set

# Its square must fit into a float32.
MAX_REWARD = 1e18


class Step(NamedTuple):
    """What each env arrived at. Where an episode ended, `observation` is its final one."""

    observation: Columns
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Sequence[Mapping[str, Any]]


class Envs(ABC):
    """Several copies of an env. Observations come as columns, with `action_mask` if the env has masks.

    Attributes:
        identity: What `describe_env` says of the first env.
        restarts_on_step: An env whose episode ended spends its next `step` on starting a new one, and
            `restart` is not used.
        takes_one_seed: `reset` uses the first seed alone, for all the envs, and `restart` none.
        device: Where a tensor env lives.
        is_singular: No second copy can exist in the process.
        acting_threads: The most that a policy should use between their steps, if they keep other cores busy.
        terms: What a simulator has logged, if it is one.
    """

    num_envs: int
    spaces: Spaces
    identity: dict[str, Any]
    restarts_on_step = False
    takes_one_seed = False
    device: Any = None
    is_singular = False
    acting_threads: int | None = None
    terms: Terms | None = None

    def reset(self, seeds: Sequence[int]) -> Columns:
        """Start an episode in every env, one seed each."""
        return self.restart(range(self.num_envs), seeds)

    @abstractmethod
    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> Step:
        """Apply action vectors [env, size]. What comes back for envs that are not `active` means nothing."""

    @abstractmethod
    def restart(self, indices: Sequence[int], seeds: Sequence[int]) -> Columns:
        """Start new episodes in the envs that just ended theirs, and return their observations alone."""

    @abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[bool, list[Any]]:
        """Call a method of every env, or read an attribute. Returns whether it was a method, and each env's result."""

    @abstractmethod
    def apply(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """`function(env, *its arguments)` for the envs with these indices, in order. A vector env is env 0."""

    def ask(self, function: Callable[[Any], Any]) -> Any:
        return self.apply(function, {0: ()})[0]

    def ask_all(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self.apply(function, dict.fromkeys(range(1 if self.takes_one_seed else self.num_envs), arguments))

    def require_final_observations(self, user: str) -> None:  # noqa: B027
        """Refuse now, or at the first time-out, if the envs lose what it ended on. Only a tensor env may."""

    def revive(self) -> bool:
        """Make the envs anew if any has been lost, and say so."""
        return False

    @abstractmethod
    def close(self) -> None: ...


def check_arrival(spaces: Spaces, columns: Columns, over: np.ndarray | None, first_index: int = 0) -> None:
    """Check observations and masks. Where the episode is `over`, a variable with no legal choice is freed."""
    spaces.observation.check(columns, first_index)
    if "action_mask" in columns and (stuck := spaces.action.is_stuck(columns["action_mask"])).any():
        playing = stuck.any(axis=1) & (True if over is None else ~over)
        if playing.any():
            raise EnvError(
                f"Env {first_index + playing.argmax()}: the action mask allows no action, but the episode "
                "goes on. Allow at least one action, or end the episode"
            )
        columns["action_mask"] |= stuck.repeat(spaces.action.sizes, axis=1)


def check_rewards(rewards: np.ndarray, first_index: int = 0) -> None:
    if not all_set(is_sound := np.abs(rewards) <= MAX_REWARD):
        check_finite("reward", rewards, first_index)
        env = int(is_sound.argmin())
        raise NonFiniteError(
            f"Env {first_index + env}: reward is {rewards[env]:g}, which would overflow a loss. Keep rewards "
            f"within ±{MAX_REWARD:g}"
        )


def check_copy(first: Spaces, other: Spaces, first_index: int, index: int) -> None:
    if difference := first.difference(other):
        raise ConfigError(
            f"Envs {first_index} and {index} differ in their {difference}. One policy acts in all, so give every copy "
            "the same spaces. RescaleAction does that for unlike bounds."
        )
