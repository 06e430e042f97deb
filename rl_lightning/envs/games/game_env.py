"""Several agents as one env that keeps each one's rewards and ending apart."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.envs.agents import ALL, Agents, Fates, Turn, is_turn_based
from rl_lightning.envs.answers import as_numbers, one_number
from rl_lightning.envs.games.turns import Turns
from rl_lightning.envs.multi_agent import TeamEnv
from rl_lightning.envs.team import Rules, Team, by_agent
from rl_lightning.envs.wrappers import ENDS_REPEAT, REPEATED_INFOS
from rl_lightning.errors import EnvError

# Where a step's info holds its `Outcome`, as one array.
OUTCOME = "outcome_by_agent"
# PettingZoo's envs do not say whether they hide anything. These do not.
_OPEN_GAMES = ("tictactoe", "connect_four", "chess", "go")


class Outcome(NamedTuple):
    """What a step did to each agent: [..., agents]. `first` marks a first decision; `total` is the return so far."""

    reward: np.ndarray
    first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    total: np.ndarray

    @classmethod
    def of(cls, infos: Sequence[Mapping[str, Any]]) -> "Outcome":
        """From each env's info."""
        table = np.array([info[OUTCOME] for info in infos])
        for row, info in zip(table, infos, strict=True) if REPEATED_INFOS in infos[0] else ():
            row[:-1] = sum(each[OUTCOME][:-1] for each in info[REPEATED_INFOS])
        return cls(table[:, 0], table[:, 1] > 0, table[:, 2] > 0, table[:, 3] > 0, table[:, 4])


_REWARD, _FIRST, _TERMINATED, _TRUNCATED, _TOTAL = range(len(Outcome._fields))


class GameEnv(TeamEnv):
    """Only those who decide next are `alive`. An agent that has just run out of time has its last observation too.

    The env's one reward is the agents' mean, which nothing learns from.

    Args:
        env: A PettingZoo env of either kind, or a Gymnasium env with Tuple spaces.
        drop: Entries to leave out of each agent's observation.
        team_reward: Each agent earns its `own` reward, or the `sum` or the `mean` of all until the episode ends.
    """

    def __init__(self, env: Any, drop: Sequence[str] = (), team_reward: str = "own") -> None:
        super().__init__(env, drop, team_reward, use_state=False)
        self._takes_turns, self._shares = is_turn_based(env), team_reward != "own"
        metadata = getattr(env, "metadata", None) or {}
        is_open = metadata.get("perfect_information", str(metadata.get("name")).rpartition("_v")[0] in _OPEN_GAMES)
        team = self.team
        masked = self._agents.masked() if team.sizes else set()
        seats = {team.slots[agent] for agent in masked if team.actions[team.slots[agent]].sizes}
        unmasked = tuple(seat for seat in range(len(team)) if seats and seat not in seats)
        team.rules = Rules(self._takes_turns, self._shares, not (is_open or self._shares), unmasked)

    @staticmethod
    def read_agents(env: Any) -> Agents:
        return Turns(env) if is_turn_based(env) else Agents(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        turn = self._agents.reset(seed)
        # Those who have decided, or are about to, and have not left since.
        self._open = set(turn.present)
        self._movers, self._started = turn.present, set[Any]()
        self._totals = self._rewards(turn.fates.rewards) if turn.fates else np.zeros(len(self.team))
        return self._joint(turn)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        turn = self._agents.step(self.team.split(action, self._agents.playing))
        assert turn.fates is not None
        outcome, is_over = np.zeros((len(Outcome._fields), len(self.team))), turn.terminated or turn.truncated
        outcome[_REWARD] = rewards = self._rewards(turn.fates.rewards)
        outcome[_TOTAL] = self._totals = self._totals + rewards
        for agent in self._movers:
            outcome[_FIRST, self.team.slots[agent]] = agent not in self._started
        # As in a policy's memory: in a parallel env, an agent that comes back starts anew.
        self._started = {*self._movers, *(self._started if self._takes_turns else ())}
        stopped = self._close(turn, turn.fates, outcome) if is_over or not self._shares else []
        before, movers = self._movers, [] if is_over else turn.present
        self._movers = movers
        self._open.update(movers)
        if stopped or is_over:
            masks = {agent: mask for agent, mask in turn.masks.items() if agent in movers}
            turn = turn._replace(present=[*movers, *stopped], masks=masks)
        observation, info = self._joint(turn)
        for agent in stopped:
            observation["alive"][self.team.slots[agent]] = False
        if stopped and self._masked_agents and self.team.sizes:
            observation.setdefault("action_mask", self.team.legal.ravel())
        info[OUTCOME] = outcome
        if not self._takes_turns and movers != before:
            # One that has come needs an action, and one that has left its last observation.
            info[ENDS_REPEAT] = True
        return observation, sum(rewards.tolist()) / len(self.team), turn.terminated, turn.truncated, info

    def _close(self, turn: Turn, fates: Fates, outcome: np.ndarray) -> list[Any]:
        """Flag those who have left, and return those of them who ran out of time."""
        left, stopped = self._open.difference(fates.staying), []
        self._open -= left
        for agent in left:
            is_cut = bool(fates.truncated.get(agent)) and not fates.terminated.get(agent)
            if is_cut and agent in turn.observations:
                stopped.append(agent)
            elif is_cut and not self._shares:
                raise EnvError(f"the agent {agent!r} was truncated, and needs a final observation")
            outcome[_TRUNCATED if agent in stopped else _TERMINATED, self.team.slots[agent]] = 1
        return stopped

    def _rewards(self, given: Any) -> np.ndarray:
        return rewards_by_slot(self.team, given, (np.mean if self._averages else np.sum) if self._shares else None)


def rewards_by_slot(team: Team, given: Any, share: Callable[[np.ndarray], Any] | None = None) -> np.ndarray:
    """[agents], from a step's rewards in any form. `share` makes one for all out of each agent's own."""
    rewards = np.zeros(len(team))
    if type(given) is not dict and not isinstance(given, Mapping):
        values = as_numbers("step()'s reward", given).ravel().tolist()
        given = {ALL: values[0]} if len(values) == 1 else by_agent(team.agents, values)
    if len(given) == 1 and ALL in given:
        return rewards + one_number("reward", given[ALL])
    for agent, reward in given.items():
        if agent != ALL:
            rewards[team.slots[agent]] = reward if type(reward) is float else one_number("reward", reward)
    return np.full_like(rewards, share(rewards)) if share else rewards
