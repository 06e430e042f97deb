"""The one way in which the collector drives environments, wherever they run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.envs.observations import Columns, check_finite
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import EnvError, RLLightningError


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
        takes_one_seed: `reset` uses the first seed alone, for all the envs.
    """

    num_envs: int
    spaces: Spaces
    identity: dict[str, Any]
    restarts_on_step = False
    takes_one_seed = False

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
    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env. An attribute that is no method is returned."""

    @abstractmethod
    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute of every env."""

    @abstractmethod
    def state_dict(self) -> list[Any]:
        """Per env, the plain data from which `restore` brings it back."""

    @abstractmethod
    def restore(self, states: Sequence[Any]) -> tuple[Columns, np.ndarray]:
        """Return the observations that the envs are brought back to, and which of them could be [env]."""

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


def check_step(spaces: Spaces, step: Step, over: np.ndarray, first_index: int = 0) -> None:
    check_finite("reward", step.reward, first_index)
    check_arrival(spaces, step.observation, over, first_index)


def blame(subject: str, error: Exception) -> EnvError:
    """An error that names the env. Only a user's own exception is kept as its cause."""
    if isinstance(error, RLLightningError):
        blamed = EnvError(f"{subject}: {error}")
        blamed.__suppress_context__ = True
    else:
        blamed = EnvError(f"{subject} raised {type(error).__name__}: {error}")
        blamed.__cause__ = error
    return blamed


def given_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    """The action mask in an observation or its info, or None."""
    if isinstance(observation, dict) and "action_mask" in observation:
        return observation["action_mask"]
    return info.get("action_mask")


MASKS_COME_AND_GO = "an action mask came with some observations but not others. Give one after every reset and step"
