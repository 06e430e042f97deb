"""Envs that say in words what to do."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.probes import UNIT

# Two that differ only after 6,000 bytes, and one that its space would not allow.
ORDERS = ("wait " * 1200 + "left", "wait " * 1200 + "right", "向左走 ←")


class Orders(gym.Env):
    """Pays for action 1, or a positive one, if the episode's order has `right` in it, and else for the other."""

    observation_space = spaces.Dict(order=spaces.Text(8), x=UNIT)

    def __init__(self, orders=ORDERS, continuous=False):
        self.orders, self.action_space = orders, UNIT if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        number = self.np_random.integers(10**9)
        self.order, self.time = self.orders[number % len(self.orders)].format(number), 0
        return self._observe(), {}

    def _observe(self):
        return {"order": self.order, "x": np.float32([self.time / 3])}

    def step(self, action):
        self.time += 1
        return self._observe(), float((np.sum(action) > 0) == ("right" in self.order)), self.time == 3, False, {}


class TeamOrders(gym.Env):
    """Two agents, each with an order of its own."""

    n_agents = 2
    observation_space = spaces.Tuple([Orders.observation_space] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        self.agents = Orders(), Orders()
        return tuple(each.reset(seed=(seed or 0) + place)[0] for place, each in enumerate(self.agents)), {}

    def step(self, actions):
        seen, rewards, ended, *_ = zip(*map(Orders.step, self.agents, actions), strict=True)
        return seen, list(rewards), ended[0], False, {}
