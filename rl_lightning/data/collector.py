"""Steps a policy through envs, and writes down what happened as rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rl_lightning.data.columns import concatenate, select
from rl_lightning.data.episodes import Episodes
from rl_lightning.data.overlap import Decision, Overlap
from rl_lightning.envs.base import Envs, Step
from rl_lightning.envs.isolation import outside_lightning
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.setup import EnvSetup
from rl_lightning.envs.statistics import note_raw_rewards, raw_reward, write_statistics
from rl_lightning.envs.translation import Translation
from rl_lightning.envs.wrappers import set_fire_start
from rl_lightning.flags import any_set
from rl_lightning.policies.actor import Actor
from rl_lightning.policies.base import Policy
from rl_lightning.policies.noise import noise_column


class Collector:
    """Holds each env's current observation, and the `actor` that answers it.

    Args:
        envs: What to step.
        seed_of: The seed for an env's index and the number of its episode.
        info_metrics: Keys of `info` to follow, each with its reduction.
    """

    def __init__(
        self, envs: Envs, seed_of: Callable[[int, int], int], info_metrics: Mapping[str, str] | None = None
    ) -> None:
        self.envs = envs
        self.episodes = Episodes(envs.num_envs, info_metrics)
        self.observation: Columns = {}
        # How far the latest `collect` came, so that an error can name its step.
        self.steps_begun = 0
        # Lightning changes the default dtype for its later hooks.
        self._seed_of, self._dtype = seed_of, torch.get_default_dtype()
        self._started = [0] * envs.num_envs
        self._indices = np.arange(envs.num_envs)
        self._first = np.ones(envs.num_envs, bool)
        # Envs that spend their next step on restarting, which makes no row.
        self._restarting = np.zeros(envs.num_envs, bool)
        self._recorded: Sequence[str] = ()
        self._draws_noise = False
        # Acts and steps ahead of this collector, in a round that allows it.
        self._overlap: Overlap | None = None
        # Adds to each row, given the step that it took, or None for a row without an action.
        self.more_columns: Callable[[Columns, Step | None], Columns] | None = None
        self.scales_rewards = any(envs.ask_all(note_raw_rewards))

    def attach(self, policy: Policy, recorded: Sequence[str] = (), match: Policy | None = None) -> None:
        """Act with `policy`, or a `match` that seats it, and write the `recorded` parts of its memory into each row."""
        self.policy, self._recorded = policy, recorded
        self.actor = Actor(match or policy, self.envs.num_envs, self._dtype, self.envs.acting_threads)
        self._draws_noise = policy.draws_noise
        self._translation = Translation(policy.spaces, self.envs.spaces)
        self._take_setup(policy.env_setup)

    def _take_setup(self, setup: EnvSetup) -> None:
        """Make the envs like those that the policy was trained in."""
        self._set_fire_start(setup.fire_start)
        if setup.statistics:
            self.envs.ask_all(write_statistics, setup.statistics, True)

    def _set_fire_start(self, fires: bool) -> None:
        if not fires:
            self.envs.ask_all(set_fire_start, False)

    def reset(self) -> None:
        """Start a new episode in every env."""
        with outside_lightning(self._dtype):
            self.observation = self.envs.reset(
                self._next_seeds(range(1 if self.envs.takes_one_seed else self.envs.num_envs))
            )
        self._first, self._restarting = np.ones_like(self._first), np.zeros_like(self._first)
        self.episodes.abandon()

    def _next_seeds(self, indices: Sequence[int]) -> list[int]:
        for index in indices:
            self._started[index] += 1
        return [self._seed_of(index, self._started[index] - 1) for index in indices]

    def step(
        self, deterministic: bool = False, random: bool = False, active: np.ndarray | None = None
    ) -> tuple[Decision, Step]:
        """Decide once in every active env, within `with collector.actor`. Ended episodes stay where they ended.

        Returns what the policy chose with what the envs were sent for it, and their answer.
        """
        if self._overlap:
            decision, step = self._overlap.step()
        else:
            decision = _, actions = self._decide({**self.observation, "first": self._first}, deterministic, random)
            step = self.envs.step(actions, active)
        self.observation, self._first = step.observation, self._restarting
        return decision, step

    def _decide(self, seen: Columns, deterministic: bool = False, random: bool = False) -> Decision:
        seen = self._translation.for_policy(seen)
        if deterministic and self._draws_noise:
            seen |= noise_column(self._seed_of(index, count - 1) for index, count in enumerate(self._started))
        # Rows hold what the learner chose, which may be offsets.
        chosen = self.actor.decide(seen, deterministic, random)
        return chosen, self._translation.for_env(self.policy.for_env(chosen, seen))

    def reported_reward(self, step: Step) -> np.ndarray:
        """[env], as it was before any wrapper normalised it."""
        if not self.scales_rewards:
            return step.reward
        return np.array([raw_reward(step.infos[index], reward) for index, reward in enumerate(step.reward)])

    def collect(self, steps: int, random: bool = False, deterministic: bool = False) -> Columns:
        """Take `steps` steps in every env, restarting episodes as they end. Returns the rows in time order."""
        with self.actor:
            return concatenate(self._take_steps(steps, random, deterministic))

    def _take_steps(self, steps: int, random: bool, deterministic: bool) -> list[Columns]:
        tables: list[Columns] = []
        for begun in range(1, steps + 1):
            self.steps_begun = begun
            self._restart(self._take_step(tables, random, deterministic), tables)
        return tables

    def _take_step(self, tables: list[Columns], random: bool, deterministic: bool) -> np.ndarray:
        """Adds the step's rows, and returns whose episode is over."""
        row, valid = self._translation.for_policy(self._situation()), ~self._restarting
        (row["action"], _), step = self.step(deterministic, random)
        self._complete(row, step, valid)
        tables.append(select(row, valid) if self.envs.restarts_on_step else row)
        over = step.terminated | step.truncated
        self.episodes.add(step, self.reported_reward(step), valid, over)
        return over

    def _complete(self, row: Columns, step: Step, valid: np.ndarray) -> None:
        row["reward"] = step.reward.astype(np.float32)
        row["terminated"], row["truncated"], row["valid"] = step.terminated, step.truncated, valid
        if self.more_columns:
            row |= self.more_columns(row, step)

    def _restart(self, over: np.ndarray, tables: list[Columns]) -> None:
        if self.envs.restarts_on_step:
            self._restarting = over
        if any_set(over):
            tables.append(select(self.current_rows(), over))
            if not self.envs.restarts_on_step:
                indices, self._first = over.nonzero()[0].tolist(), over
                seeds = [] if self.envs.takes_one_seed else self._next_seeds(indices)
                for name, column in (self._overlap or self.envs).restart(indices, seeds).items():
                    self.observation[name][indices] = column

    def _situation(self) -> Columns:
        situation = self.observation.copy()
        for name in self._recorded:
            situation[name] = self.actor.memory[name].cpu().numpy()
        situation["first"], situation["env"] = self._first, self._indices
        return situation

    def current_rows(self) -> Columns:
        """A row per env for the observation that it is at, where no action has been taken."""
        return self._without_action(self._situation())

    def _no_actions(self, count: int) -> Any:
        return np.zeros((count, self.envs.spaces.action.size), np.float32)

    def _without_action(self, situation: Columns) -> Columns:
        situation, count = self._translation.for_policy(situation), len(situation["env"])
        return situation | {
            "action": self._no_actions(count),
            "reward": np.zeros(count, np.float32),
            **dict.fromkeys(("terminated", "truncated", "valid"), np.zeros(count, bool)),
            **(self.more_columns(situation, None) if self.more_columns else {}),
        }
