"""The collector of a run on a tensor env, which waits for the device once a round."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.data.columns import select
from rl_lightning.data.training_collector import TrainingCollector
from rl_lightning.envs.base import check_arrival
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.simulators.tensor_envs import DeviceStep, TensorEnvs
from rl_lightning.errors import EnvError, NonFiniteError
from rl_lightning.policies.moments import Digest
from rl_lightning.transfers import fetch, send

# The columns that stay on the device, for a step's rows and for any final ones, and the step.
_Taken = tuple[dict[str, Any], dict[str, Any], DeviceStep]


class DeviceCollector(TrainingCollector):
    """Takes a round's steps without looking at them, and then reads what the bookkeeping needs in one go.

    That is each step's rewards and flags, and the observations' moments. Observations, masks, actions and recorded
    memory are tensors in its rows, and never leave the device. Only for a buffer that reads every step's info, as
    hindsight replay does, it steps as any collector.
    """

    envs: TensorEnvs

    def _situation(self) -> Columns:
        if self.more_columns:
            return super()._situation()
        return self._held(self.observation) | {"first": self._first, "env": self._indices}

    def _held(self, observation: Any) -> dict[str, Any]:
        columns = observation | {name: self.actor.memory[name] for name in self._recorded}
        return {name: send(column, self.envs.device) for name, column in columns.items()}

    def _no_actions(self, count: int) -> Any:
        if self.more_columns:
            return super()._no_actions(count)
        return torch.zeros(count, self.envs.spaces.action.size, dtype=torch.float32, device=self.envs.device)

    def _take_steps(self, steps: int, random: bool, deterministic: bool) -> list[Columns]:
        if self.more_columns:
            return super()._take_steps(steps, random, deterministic)
        tables: list[Columns] = []
        while True:
            start = self.observation, self._first, self.actor.memory
            try:
                tables += self._write_down(self._step_unread(steps, random, deterministic))
            except (EnvError, NonFiniteError) as error:
                # A fault may show only at the round's end, so all of the round's steps are given up.
                self.observation, self._first, self.actor.memory = start
                self._recover(error, tables)
            else:
                self._failures_in_a_row = 0
                return tables

    def _step_unread(self, steps: int, random: bool, deterministic: bool) -> list[_Taken]:
        envs, first, taken = self.envs, send(self._first, self.envs.device), []
        for begun in range(1, steps + 1):
            self.steps_begun, seen = begun, envs.current
            row = self._held(seen)
            action = self.actor.decide_on_device(seen | {"first": first}, deterministic, random)
            row["action"] = send(action, envs.device)
            step = envs.step_on_device(sent := send(self.policy.for_env(row["action"], seen), envs.device))
            if self.journal.is_recording:
                self.journal.record(fetch(seen), sent.numpy(), step.outcome["reward"].double().numpy())
            first = step.outcome["terminated"] | step.outcome["truncated"]
            taken.append((row, self._held(step.arrival), step))
        self.observation = envs.current  # type: ignore[assignment]
        return taken

    def _write_down(self, taken: list[_Taken]) -> list[Columns]:
        """The tables that `Collector` makes step by step."""
        read, tables, valid = self._read(taken), [], np.ones(self.envs.num_envs, bool)
        steps = []
        # All are checked before any is counted.
        for time, (*_, unread) in enumerate(taken):
            self.steps_begun = time + 1
            steps.append(self.envs.on_host(unread, read[time, "outcome"], read[time, "info"]))
        for (row, arrival, _), step in zip(taken, steps, strict=True):
            row |= {"first": self._first, "env": self._indices}
            self._complete(row, step, valid)
            tables.append(row)
            self._first = over = step.terminated | step.truncated
            self.episodes.add(step, step.reward, valid, over)
            if over.any():
                final = arrival | {"first": np.zeros_like(over), "env": self._indices}
                tables.append(self._without_action(select(final, over)))
        return tables

    def _read(self, taken: list[_Taken]) -> dict[Any, Columns]:
        """The round's one wait. It checks the observations, and sets `digests`."""
        parts: dict[Any, dict[str, Tensor]] = {}
        for time, (_, _, step) in enumerate(taken):
            parts[time, "outcome"], parts[time, "info"] = step.outcome, self._wanted(step.info)
        rows = [row for row, *_ in taken]
        shown = list(map(self.policy.normalizer.measure_points, rows))
        parts["moments"] = {name: _moments([row[name] for row in shown]) for name in self.policy.normalizer.watched}
        later = [*rows[1:], self.envs.current]
        verdicts = [
            self._is_sound(step.arrival) & self._is_sound(current, goes_on=True)
            for (*_, step), current in zip(taken, later, strict=True)
        ]
        parts["verdicts"] = {"are_sound": torch.stack(verdicts)}
        read: dict[Any, Columns] = {part: {} for part in parts}
        for (part, name), values in fetch({(p, name): each for p in parts for name, each in parts[p].items()}).items():
            read[part][name] = values
        for time in np.flatnonzero(~read["verdicts"]["are_sound"]).tolist():
            self.steps_begun = time + 1
            check_arrival(self.envs.spaces, fetch(taken[time][2].arrival), np.ones(self.envs.num_envs, bool))
            check_arrival(self.envs.spaces, fetch(later[time]), None)
        self.digests = {name: Digest(len(rows) * self.envs.num_envs, *each) for name, each in read["moments"].items()}
        return read

    def _wanted(self, info: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.episodes.log:
            return info
        return {key: value for key, value in info.items() if key.partition(".")[0] in self.episodes.figures.keys}

    def _is_sound(self, columns: dict[str, Tensor], goes_on: bool = False) -> Tensor:
        """False wherever `check_arrival` would raise. A sum is finite only if all of its terms are."""
        spaces, verdicts = self.envs.spaces, []
        for entry in spaces.observation.entries:
            column = columns[entry.name]
            if entry.sizes:
                sizes = send(np.array(entry.sizes), column.device).view(entry.shape)
                verdicts.append(((column >= 0) & (column < sizes)).all())
            elif column.is_floating_point():
                verdicts.append(column.sum().isfinite())
        if goes_on and "action_mask" in columns:
            verdicts += [choices.any(1).all() for choices in columns["action_mask"].split(spaces.action.sizes, 1)]
        return torch.stack(verdicts).all() if verdicts else torch.ones((), dtype=torch.bool, device=self.envs.device)


def _moments(steps: list[Tensor]) -> Tensor:
    """The mean and the variance [2, ...] of columns [env, ...]. Step by step, each fits into a CPU's cache."""
    values = [step.float() for step in steps]
    mean = torch.stack([each.mean(0) for each in values]).mean(0)
    return torch.stack([mean, torch.stack([(each - mean).square_().mean(0) for each in values]).mean(0)])
