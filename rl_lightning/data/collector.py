"""Steps a policy through envs, and writes down what happened as rows."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rl_lightning.data.episodes import TrainingEpisodes
from rl_lightning.envs.base import Envs, Step
from rl_lightning.envs.observations import Columns
from rl_lightning.plain import pack, unpack
from rl_lightning.policies.actor import Actor
from rl_lightning.policies.base import Policy


def concatenate(tables: Sequence[Columns]) -> Columns:
    if len(tables) == 1:
        return tables[0]
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def select(table: Columns, rows: np.ndarray) -> Columns:
    return {name: column[rows] for name, column in table.items()}


class Collector:
    """Holds each env's current observation, and the `actor` that answers it.

    Args:
        envs: What to step.
        seed_of: The seed for an env's index and the number of its episode.
    """

    def __init__(self, envs: Envs, seed_of: Callable[[int, int], int]) -> None:
        self.envs = envs
        self.episodes = TrainingEpisodes(envs.num_envs)
        self.observation: Columns = {}
        # How far the latest `collect` came, so that an error can name its step.
        self.steps_begun = 0
        self._seed_of = seed_of
        self._started = [0] * envs.num_envs
        self._indices = np.arange(envs.num_envs)
        self._first = np.ones(envs.num_envs, bool)
        # Envs that spend their next step on restarting, which makes no row.
        self._restarting = np.zeros(envs.num_envs, bool)
        self._recorded: Sequence[str] = ()

    def attach(self, policy: Policy, recorded: Sequence[str] = ()) -> None:
        """Act with `policy`, and write the `recorded` parts of its memory into every row."""
        self.actor, self._recorded = Actor(policy, self.envs.num_envs), recorded

    def reset(self) -> None:
        """Start a new episode in every env."""
        self.observation = self.envs.reset(self._next_seeds(range(self.envs.num_envs)))
        self._first, self._restarting = np.ones_like(self._first), np.zeros_like(self._first)
        self.episodes.abandon()

    def _next_seeds(self, indices: Sequence[int]) -> list[int]:
        for index in indices:
            self._started[index] += 1
        return [self._seed_of(index, self._started[index] - 1) for index in indices]

    def step(
        self, deterministic: bool = False, random: bool = False, active: np.ndarray | None = None
    ) -> tuple[np.ndarray, Step]:
        """Decide once in every active env, within `with collector.actor`. Ended episodes stay where they ended."""
        actions = self.actor.decide({**self.observation, "first": self._first}, deterministic, random)
        step = self.envs.step(actions, active)
        self.observation, self._first = step.observation, self._restarting
        return actions, step

    def collect(self, steps: int, random: bool = False, deterministic: bool = False) -> Columns:
        """Take `steps` steps in every env, restarting episodes as they end. Returns the rows in time order."""
        tables = []
        with self.actor:
            for begun in range(1, steps + 1):
                self.steps_begun = begun
                row, valid = self._situation(), ~self._restarting
                row["action"], step = self.step(deterministic, random)
                row["reward"] = step.reward.astype(np.float32)
                row["terminated"], row["truncated"], row["valid"] = step.terminated, step.truncated, valid
                tables.append(select(row, valid) if self.envs.restarts_on_step else row)
                over = step.terminated | step.truncated
                self.episodes.add(step, valid, over)
                if self.envs.restarts_on_step:
                    self._restarting = over
                if np.count_nonzero(over):
                    tables.append(select(self.current_rows(), over))
                    if not self.envs.restarts_on_step:
                        self._restart(over)
        return concatenate(tables)

    def _restart(self, over: np.ndarray) -> None:
        indices = np.flatnonzero(over).tolist()
        for name, column in self.envs.restart(indices, self._next_seeds(indices)).items():
            self.observation[name][indices] = column
        self._first = over

    def _situation(self) -> Columns:
        recorded = {name: self.actor.memory[name].cpu().numpy() for name in self._recorded}
        return {**self.observation, **recorded, "first": self._first, "env": self._indices}

    def current_rows(self) -> Columns:
        """A row per env for the observation that it is at, where no action has been taken."""
        return self._without_action(self._situation())

    def _without_action(self, situation: Columns) -> Columns:
        count = len(situation["env"])
        return situation | {
            "action": np.zeros((count, self.envs.spaces.action.size), np.float32),
            "reward": np.zeros(count, np.float32),
            **dict.fromkeys(("terminated", "truncated", "valid"), np.zeros(count, bool)),
        }

    def state_dict(self) -> dict[str, Any]:
        own = {
            "situation": self._situation(),
            "restarting": self._restarting,
            "started": self._started,
            "memory": self.actor.memory,
            "episodes": self.episodes.state_dict(),
        }
        return {"own": pack(own), "envs": self.envs.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> Columns | None:
        """Bring the envs back mid-episode. If that fails, start anew and return the cut episodes' final rows."""
        own, count = unpack(state["own"]), self.envs.num_envs
        situation = own["situation"]
        same_envs = len(own["started"]) == count
        self._started = own["started"] if same_envs else [max(own["started"])] * count
        self.episodes.load_state_dict(own["episodes"])
        journals = [journal for journal in state["envs"] if journal is not None]
        observation, replayed = self.envs.restore([journals[i % len(journals)] for i in range(count)])
        if same_envs and replayed.all() and all(_agree(observation[n], situation[n]) for n in observation):
            self.observation = {name: situation[name] for name in observation}
            self._first, self._restarting, self.actor.memory = situation["first"], own["restarting"], own["memory"]
            return None
        if not same_envs:
            cause = "num_envs changed"
        elif replayed.all():
            cause = "replaying their seeds and actions led to other observations"
        else:
            cause = "replay_on_resume is off, or an episode is too long or does not replay"
        warnings.warn(
            f"The envs cannot be restored mid-episode: {cause}. Their open episodes are closed as truncated, "
            "so the run continues, but not exactly as it would have.",
            stacklevel=1,
        )
        self.reset()
        return select(self._without_action(situation), ~situation["first"] & ~own["restarting"])


def _agree(replayed: np.ndarray, saved: np.ndarray) -> bool:
    # Some simulators replay to within their last bits only.
    return bool(np.allclose(replayed, saved, rtol=1e-6, atol=1e-9))
