"""Small games whose every answer is known."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tests.probes import check_action

TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"
ROCK, PAPER, SCISSORS = range(3)


class Step(NamedTuple):
    """Who moves, what each agent is then paid, and whose episode is `terminated` or `truncated` by it."""

    movers: str
    pay: dict
    ends: dict


def plan(order, pay=lambda time, agent: 0.0, ending="terminated"):
    """Agents, named by letters, move in this order, and all end together."""
    agents = sorted(set("".join(order)))
    steps = [Step(movers, {agent: pay(time, agent) for agent in agents}, {}) for time, movers in enumerate(order)]
    steps[-1].ends.update(dict.fromkeys(agents, ending))
    return steps


def random_steps(seed, takes_turns, episode):
    """Three agents move in any order, are paid at any time, and may leave early, come late or never move."""
    rng, steps = np.random.default_rng([seed, episode]), []
    staying = ["a", "b", "c"]
    late = [] if takes_turns else ["c"] * rng.integers(2)
    while staying:
        present = [agent for agent in staying if agent not in late] or staying
        ends = {agent: rng.choice(["terminated", "truncated"]) for agent in present if rng.random() < 0.2}
        pay = {agent: float(rng.integers(-9, 10)) for agent in present}
        steps.append(Step(str(rng.choice(present)) if takes_turns else "".join(present), pay, ends))
        staying, late = [agent for agent in staying if agent not in ends], late * (len(steps) < 2 and len(ends) < 2)
    return steps


class TurnBased(AECEnv):
    """PettingZoo's bookkeeping. A subclass writes `begin`, `move` and `observe`, and keeps `mover` up."""

    metadata = {"name": "probe"}  # noqa: RUF012

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}
        self.begin()
        self.agent_selection = self.mover

    def step(self, action):
        if self.terminations[agent := self.agent_selection] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        check_action(self.action_space(agent), action)
        self._cumulative_rewards[agent] = 0.0
        self.time += 1
        pay, ends = self.move(agent, action)
        self.rewards = {each: pay.get(each, 0.0) for each in self.agents}
        for each, ending in ends.items():
            (self.terminations if ending == "terminated" else self.truncations)[each] = True
        self._accumulate_rewards()
        self.agent_selection = self.mover
        self._deads_step_first()


class Planned:
    """Plays `steps`, or what that makes of each episode's number. Observes that number, the time and the seat."""

    def __init__(self, steps, agents="ab"):
        self.possible_agents, self.episode = list(agents), -1
        self._steps = steps

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (3,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def begin(self):
        self.episode += 1
        self.steps = self._steps(self.episode) if callable(self._steps) else self._steps

    def observe(self, agent):
        return np.float32([self.episode, self.time, self.possible_agents.index(agent)])

    @property
    def mover(self):
        return self.steps[min(self.time, len(self.steps) - 1)].movers


class PlannedTurns(Planned, TurnBased):
    def move(self, agent, action):
        return self.steps[self.time - 1][1:]


class PlannedTogether(Planned, ParallelEnv):
    """An agent is in the game for as long as it is among the movers."""

    metadata = {"name": "probe"}  # noqa: RUF012

    def reset(self, seed=None, options=None):
        self.time = 0
        self.begin()
        self.agents = list(self.mover)
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        movers, pay, ends = self.steps[self.time]
        assert sorted(actions) == sorted(movers)
        self.time += 1
        self.agents = list(self.mover) if self.time < len(self.steps) else []
        told = sorted({*movers, *self.agents})
        flags = ({agent: ends.get(agent) == kind for agent in told} for kind in ("terminated", "truncated"))
        return {agent: self.observe(agent) for agent in told}, dict(pay), *flags, {agent: {} for agent in told}


class Secrets(TurnBased):
    """Each player is shown a sign at its first turn, and wins 1 or loses 1 by naming it at its third.

    They move in a random order, and a waiting player observes nonsense. `secrets` fixes the signs.
    """

    def __init__(self, players=2, secrets=None):
        self.possible_agents, self._secrets = [f"player_{seat}" for seat in range(players)], secrets

    def observation_space(self, agent):
        return spaces.Box(-9, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def begin(self):
        self.order = self.rng.permutation(self.agents * 3).tolist()
        self.secrets = dict(zip(self.agents, self._secrets or self.rng.integers(2, size=len(self.agents)), strict=True))

    @property
    def mover(self):
        return self.order[min(self.time, len(self.order) - 1)]

    def observe(self, agent):
        turn = self.order[: self.time].count(agent)
        return np.float32([(2 * self.secrets[agent] - 1) * (turn == 0), turn - 1] if agent == self.mover else [9, 9])

    def move(self, agent, action):
        pay = {agent: 1.0 if action == self.secrets[agent] else -1.0} if agent not in self.order[self.time :] else {}
        return pay, dict.fromkeys(self.agents if self.time == len(self.order) else (), "terminated")


class Unlike(TurnBased):
    """Agents with any (observation space, action space) take turns. A masked one must keep to its mask.

    An agent is paid 1 for each move. `told` has the masks given in the infos, for those agents.
    """

    def __init__(self, agents, rounds=2, told=(), ending="terminated"):
        self.possible_agents, self._spaces = list(agents), agents
        self._rounds, self._told, self._ending = rounds, told, ending

    def observation_space(self, agent):
        return self._spaces[agent][0]

    def action_space(self, agent):
        return self._spaces[agent][1]

    @property
    def mover(self):
        return self.possible_agents[self.time % len(self.possible_agents)]

    def begin(self):
        self.seen, self.masks = {}, {}
        for agent in self.agents:
            (space := self.observation_space(agent)).seed(int(self.rng.integers(2**31)))
            seen = self.seen[agent] = space.sample()
            if (has_entry := isinstance(seen, dict) and "action_mask" in seen) or agent in self._told:
                count = self.action_space(agent).n
                self.masks[agent] = (np.arange(count) != self.rng.integers(count)).astype(np.int8)
                (seen if has_entry else self.infos[agent])["action_mask"] = self.masks[agent]

    def observe(self, agent):
        return self.seen[agent]

    def move(self, agent, action):
        assert agent not in self.masks or self.masks[agent][action], f"{agent} played {action}"
        self.begin()
        is_over = self.time == self._rounds * len(self.possible_agents)
        return {agent: 1.0}, dict.fromkeys(self.agents if is_over else (), self._ending)


def unlike_agents():
    """The scouts are alike but not neighbours, and only they have masks. The first to move has none."""
    scout = spaces.Dict(at=spaces.Box(40, 60, (2,)), mode=spaces.Discrete(3), action_mask=spaces.MultiBinary(3))
    return {
        "pilot": (spaces.Box(-1, 1, (5,)), spaces.Box(-2, 2, (2,))),
        "scout_0": (scout, spaces.Discrete(3)),
        "eye": (spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(5, start=2)),
        "scout_1": (scout, spaces.Discrete(3)),
        "smith": (spaces.MultiDiscrete([2, 4]), spaces.Dict(kind=spaces.MultiDiscrete([2, 6]), by=spaces.Box(0, 1))),
    }


UNLIKE_SIDES = ["pilot", "scout", "eye", "smith"]


def unlike(sees=True, **arguments):
    """Unless it `sees`, the eye has no picture."""
    blind = {} if sees else {"eye": (spaces.Discrete(4, start=1), spaces.Discrete(5, start=2))}
    return Unlike(unlike_agents() | blind, **arguments)


class Matrix(ParallelEnv):
    """One simultaneous move of `left` and `right`, who are paid by tables [left's move, right's move].

    By default it is rock, paper, scissors.
    """

    metadata = {"name": "matrix"}  # noqa: RUF012
    possible_agents = ("left", "right")

    def __init__(self, left=((0, -1, 1), (1, 0, -1), (-1, 1, 0)), right=None):
        self._tables = np.array(left, float), -np.array(left, float) if right is None else np.array(right, float)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(len(self._tables[0]))

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._each(np.ones(1, np.float32)), self._each({})

    def step(self, actions):
        self.agents, paid = [], (float(table[actions["left"], actions["right"]]) for table in self._tables)
        rewards = dict(zip(self.possible_agents, paid, strict=True))
        return self._each(np.ones(1, np.float32)), rewards, self._each(True), self._each(False), self._each({})


class Tug(gym.Env):
    """Tuple spaces, and no end. The first agent earns the number of those who choose 1, and the second loses it."""

    n_agents = 2
    observation_space = spaces.Tuple([spaces.Box(0, 1, (1,))] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        return (np.ones(1, np.float32),) * 2, {}

    def step(self, action):
        return (np.ones(1, np.float32),) * 2, [float(sum(action)), -float(sum(action))], False, False, {}


def tug(length=4):
    return gym.wrappers.TimeLimit(Tug(), length)


def rock(observation):
    return ROCK


def coin(observation):
    """Draws from NumPy's global generator."""
    return np.random.randint(2)


class Alternating:
    """A scripted player that remembers."""

    def reset(self):
        self.moves = 0

    def __call__(self, observation):
        self.moves += 1
        return self.moves % 2
