"""Goal envs whose rewards are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def goal_space(goal):
    return spaces.Dict(observation=goal, achieved_goal=goal, desired_goal=goal)


class Line(gym.Env):
    """Walks 0, 1, 2, 3, 4 whatever it does, towards a goal of 9. A step pays 0 at the goal and -1 elsewhere."""

    observation_space = goal_space(spaces.Box(0, np.inf, (1,), np.float64))

    def __init__(self, continuous=False, goal=9.0):
        self.action_space, self.goal = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2), np.array([goal])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros(1)
        return self.observe(), {}

    def step(self, action):
        self.place = self.place + 1
        info = self.info(action)
        ended = hasattr(self, "compute_terminated") and self.compute_terminated(self.place, self.goal, info)
        return self.observe(), self.compute_reward(self.place, self.goal, info), ended, self.place[0] == 4, info

    def info(self, action):
        return {"is_success": self.place[0] == self.goal[0], "note": "text"}

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return -(np.abs(achieved - desired).sum(-1) > 0.5).astype(float)


class Ending(Line):
    """Like the mazes of Gymnasium-Robotics, its `compute_terminated` gives one answer for a whole batch."""

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.5)


class Costly(Ending):
    """It also charges for an action, and a toll that only step 3 has. Its `compute_reward` takes one step."""

    def info(self, action):
        return super().info(action) | {"effort": np.float32([action, action]).ravel()} | self.toll()

    def toll(self):
        return {"toll": 10} if self.place[0] == 3 else {}

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - np.abs(info["effort"]).sum() - info.get("toll", 0)


class BitFlipping(gym.Env):
    """An action flips one of 10 bits. An episode terminates when all are 1, and is cut after 10 steps."""

    observation_space, action_space = goal_space(spaces.MultiBinary(10)), spaces.Discrete(10)
    goal = np.ones(10, np.int8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.time = self.np_random.integers(2, size=10, dtype=np.int8), 0
        return self.observe(), {}

    def step(self, action):
        self.bits, self.time = self.bits ^ (np.arange(10) == action), self.time + 1
        reward = self.compute_reward(self.bits, self.goal, {})
        return self.observe(), reward, reward == 0, self.time == 10, {"is_success": reward == 0}

    def observe(self):
        return {"observation": self.bits, "achieved_goal": self.bits, "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(-1).astype(float)
