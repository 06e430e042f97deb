"""Hindsight Experience Replay (Andrychowicz et al., 2017, arXiv:1707.01495)."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_args

import gymnasium as gym
import numpy as np

from rl_lightning import checks
from rl_lightning.data.buffers.batch import Arrays, to_array
from rl_lightning.data.buffers.goal_ring import GoalRing, Strategy
from rl_lightning.data.buffers.goal_steps import INFO, GoalSteps
from rl_lightning.data.buffers.replay import ReplayBuffer, StepColumns, StorageUnit
from rl_lightning.data.layout import Window
from rl_lightning.envs.base import Envs
from rl_lightning.envs.goals import GoalJudge
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.translation import Translation
from rl_lightning.errors import ConfigError
from rl_lightning.sb3_names import refuse_arguments
from rl_lightning.transfers import send


class HindsightReplayBuffer(ReplayBuffer):
    """Samples steps of finished episodes, most of them as if the goal had been one that the episode achieved.

    The env observes a Dict with `achieved_goal` and `desired_goal`, and has `compute_reward(achieved_goal,
    desired_goal, info)`. Its `compute_terminated`, if it has one, decides where a new goal ends the episode.

    Args:
        capacity: The most rows (timesteps) held at once. A final observation's row counts too. By default the
            algorithm's, or 10,000 outside training.
        storage_unit: Only `timesteps`.
        seed: Seeds sampling. In training it is mixed with the run's seed.
        num_goals: Samples with a new goal for each one that keeps its own.
        strategy: A new goal is what this step or a `future` one achieved, the `final` one, or any of the `episode`.
        info_keys: Keys of `info` that the env's two methods read only now and then. The others are recognised.
        window: What a sample is, by default a transition. In training the algorithm sets it.
        directory: Keeps the columns in memory-mapped scratch files there.
        device: Keeps the columns on this torch device, and makes samples tensors.
    """

    _kind = "HindsightReplayBuffer"
    relabels = True

    def __init__(
        self,
        capacity: int | float | None = None,
        storage_unit: StorageUnit | None = None,
        seed: int = 0,
        *,
        num_goals: int = 4,
        strategy: Strategy = "future",
        info_keys: Sequence[str] = (),
        window: Window | None = None,
        directory: str | Path | None = None,
        device: str | None = None,
        **unknown: NoReturn,
    ) -> None:
        refuse_arguments(type(self), unknown)
        self.num_goals = checks.count("num_goals", num_goals)
        self.strategy: Strategy = checks.one_of("strategy", strategy, get_args(Strategy))
        self.info_keys = [info_keys] if isinstance(info_keys, str) else list(info_keys)
        super().__init__(capacity, storage_unit, seed, window=window or Window(2), directory=directory, device=device)
        self._given_window, self._clips_rewards = window, False
        self._judge: GoalJudge | None = None

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {name: getattr(self, name) for name in ("num_goals", "strategy", "info_keys")}

    def set_env(self, env: gym.Env) -> None:
        """Outside training, name the env that computes rewards. The buffer never steps it."""
        self._judge = GoalJudge(env.observation_space, lambda function, *arguments: function(env, *arguments))

    def connect(self, envs: Envs, spaces: Spaces, clips_rewards: bool) -> StepColumns:
        self._clips_rewards = clips_rewards
        space, place = envs.spaces.observation.space, partial(send, device=envs.device) if envs.device else np.asarray
        self._judge = GoalJudge(space, lambda function, *own: envs.apply(function, {0: own})[0], place)
        for network, seen in (("actor", spaces.actor), ("critic", spaces.critic)):
            if not any("desired_goal" in name.split(".") for name in seen.names):
                raise ConfigError(f"Hindsight replay changes the goal, so add desired_goal to {network}_observations.")
        if goals := [name for name in Translation(spaces, envs.spaces).columns if "_goal" in name]:
            raise ConfigError(
                f"The policy learned {goals[0]} from logs in another form than the env's, which hindsight replay "
                "needs. Learn from the logs again, with the env as eval_env."
            )
        if spaces.offsets and "desired_goal" in spaces.offsets.origin.split("."):
            raise ConfigError(
                "Hindsight replay changes the goal, and with it what an offset from the goal commands. "
                "Give another relative.origin, such as achieved_goal."
            )
        return GoalSteps(self._judge, self.info_keys, self._make_room)

    def _make_room(self, infos: Arrays | None = None) -> Arrays:
        """Take on these columns of `info`, which only a first step reveals. Returns those that the buffer has."""
        if infos and not infos.keys() <= self._schema.keys():
            if self.num_timesteps:
                raise ConfigError(
                    f"The env's reward reads {', '.join(infos)}, which the rows in the buffer lack. Start a new run, "
                    "and give any demonstrations without demo_prefill."
                )
            schema = self._schema | infos
            self._adopt({}, None)
            self._adopt(schema, self._new_store(schema))
        return {name: like for name, like in self._schema.items() if name.startswith(INFO)}

    def typical_rows(self, rows: Arrays) -> Arrays:
        """An env's own goals may hardly vary, and by their scale alone all the new ones would be clipped."""
        judge, is_new = self._require_judge(), self._rng.integers(self.num_goals + 1, size=len(rows["valid"])) > 0
        goals = {name: rows[name].copy() for name in judge.desired}
        for name, source in zip(judge.desired, judge.achieved, strict=True):
            goals[name][is_new] = rows[source][is_new]
        return rows | goals

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._schema and not self.num_timesteps:
            self._make_room({n: like.numpy() for n, like in state.get("schema", {}).items() if n.startswith(INFO)})
        super().load_state_dict(state)

    def _gather(self, items: np.ndarray) -> dict[str, Any]:
        sample = super()._gather(items)
        infos = {name.removeprefix(INFO): sample.pop(name) for name in list(sample) if name.startswith(INFO)}
        if count := len(items) * self.num_goals // (self.num_goals + 1):
            windows = {name: column[:count] for name, column in sample.items()}
            self._relabel(windows, items[:count], {key: to_array(key, each[:count]) for key, each in infos.items()})
        return sample

    def _relabel(self, windows: dict[str, Any], starts: np.ndarray, infos: Arrays) -> None:
        """Give windows [n, length, ...] new goals, in place. The step that leaves the last row is no part of them."""
        judge, table = self._require_judge(), self._store.table
        valid, ended = (to_array(name, windows[name]).astype(bool) for name in ("valid", "terminated"))
        row, time = np.nonzero(valid[:, :-1])
        arrivals = self._store.follow(starts, valid.shape[1])[row, time + 1]
        sources = self._store.goal_slots(self._rng, starts, self.strategy)
        achieved, goals = self._read(judge.achieved, arrivals), self._read(judge.achieved, sources)
        infos = {key: column[row, time] for key, column in infos.items()}
        reward, terminated = np.zeros(valid.shape), np.zeros(valid.shape, bool)
        reward[row, time], terminated[row, time] = judge(achieved, [goal[row] for goal in goals], infos)
        if len(ends := np.flatnonzero(ended[row, time])):
            # An ending that the old goal does not explain, such as a fall, stays.
            own = [each[ends] for each in achieved], self._read(judge.desired, arrivals[ends])
            terminated[row[ends], time[ends]] |= ~judge(*own, {key: each[ends] for key, each in infos.items()})[1]
        # An episode that no longer ends at its old goal was merely cut short there.
        truncated = (to_array("truncated", windows["truncated"]).astype(bool) | ended) & ~terminated
        new = {"reward": np.sign(reward) if self._clips_rewards else reward}
        new |= {"terminated": terminated, "truncated": truncated, "valid": valid}
        is_over = terminated.cumsum(1) > terminated
        if (is_over[:, :-1] & valid[:, :-1]).any():
            # A window stops where its new goal ends the episode, and is padded with that row.
            times = np.minimum(np.arange(valid.shape[1]), np.count_nonzero(~is_over, 1)[:, None])
            for column in windows.values():
                column[:] = column[np.arange(len(times))[:, None], times]
        for name, values in new.items():
            windows[name][:] = table.place(values * ~is_over)
        for name, goal in zip(judge.desired, goals, strict=True):
            windows[name][:] = table.place(np.expand_dims(goal, (1, 2) if self._store.frames > 1 else 1))

    def _read(self, names: list[str], slots: np.ndarray) -> list[np.ndarray]:
        return [to_array(name, self._store.table.columns[name][slots]) for name in names]

    def _require_judge(self) -> GoalJudge:
        if self._judge is None:
            raise ConfigError("The buffer has no env to compute rewards with. Call set_env(env) first.")
        return self._judge

    def _new_store(self, schema: Arrays, longest_item: int = 1) -> GoalRing:
        assert self.window is not None
        return GoalRing(self._table(schema, self.capacity), self.window)

    def _check_window(self, window: Window | None, copies: int = 1) -> None:
        is_other = isinstance(window, Window) and (window.edge != "stop" or (window.length or 0) < 2)
        if is_other or self.storage_unit != "timesteps":
            raise ConfigError(
                "Hindsight replay relabels a few timesteps of one episode, not whole episodes or windows that go past "
                "their end. Use it with an algorithm such as DQN, SAC, TD3 or TQC, and leave storage_unit out."
            )
        super()._check_window(window, copies)

    def _check_schema(self, schema: Arrays, window: Window | None) -> None:
        super()._check_schema(schema, window)
        judge = self._require_judge()
        if missing := [name for name in (*judge.achieved, *judge.desired, "reward") if name not in schema]:
            raise ConfigError(f"Hindsight replay rewrites goals and rewards. Add these columns: {missing}.")
        # Rewards that are whole numbers for one goal need not be for another.
        schema["reward"] = schema["reward"].astype(np.result_type(schema["reward"], np.float32))
