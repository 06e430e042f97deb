"""The envs of the recorded Stable-Baselines3 models. What they show does not depend on the actions."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

STEPS, EPISODE = 1000, 10

_VECTOR = Box(np.float32([-2, -np.inf, 0]), np.float32([2, np.inf, 1]))
_FAR = Box(np.float32([40, -0.01, -300]), np.float32([60, 0.01, 100]))
_LOPSIDED = Box(np.float32([-2, 0.25]), np.float32([0.5, 3]))
_PICTURE = Box(0, 255, (36, 44, 3), np.uint8)
_MIXED = Dict(
    [
        ("speed", _VECTOR),
        ("camera", _PICTURE),
        ("gear", Discrete(3)),
        ("dials", MultiDiscrete([2, 3])),
        ("lamps", MultiBinary(2)),
    ]
)
SPACES = {
    "vector": (_VECTOR, Discrete(3)),
    "control": (_VECTOR, _LOPSIDED),
    "angles": (_VECTOR, Box(np.array([-np.pi, 0]), np.array([np.e, 1]), dtype=np.float64)),
    "far": (_FAR, _LOPSIDED),
    "far_entries": (Dict(far=_FAR, near=_VECTOR, gear=Discrete(3)), Discrete(3)),
    "cell": (Discrete(7), MultiDiscrete([3, 2])),
    "table": (Box(-1, 1, (2, 3)), MultiBinary(3)),
    "board": (Box(0, 255, (4, 4), np.uint8), Discrete(3)),
    "thumbnail": (Box(0, 255, (5, 6, 3), np.uint8), Discrete(3)),
    "picture": (_PICTURE, Discrete(3)),
    "planes": (Box(0, 255, (2, 36, 44), np.uint8), _LOPSIDED),
    "heights": (Box(0, 1, (2, 36, 36)), Discrete(3)),
    "goal": (Dict(observation=_FAR, achieved_goal=_VECTOR, desired_goal=_VECTOR), _LOPSIDED),
    "table_control": (Box(-1, 1, (2, 3)), _LOPSIDED),
    "mixed": (_MIXED, Discrete(3)),
    "mixed_control": (_MIXED, _LOPSIDED),
}


class Noise(gym.Env):
    def __init__(self, kind):
        self.observation_space, self.action_space = SPACES[kind]
        self.rewind()

    def rewind(self):
        # The legacy generator, whose stream NumPy never changes.
        self._random, self._steps = np.random.RandomState(0), 0

    def _draw(self, space):
        if isinstance(space, Dict):
            return {key: self._draw(space[key]) for key in sorted(space.keys())}
        if not isinstance(space, Box):
            sizes = 2 if isinstance(space, MultiBinary) else space.n if isinstance(space, Discrete) else space.nvec
            return self._random.randint(0, sizes, space.shape).astype(space.dtype)
        low, high = (np.nan_to_num(bound.astype(float), posinf=3, neginf=-3) for bound in (space.low, space.high))
        # Each image has a brightness of its own, or they would all look alike.
        share = self._random.rand(*space.shape) ** self._random.uniform(0.2, 3)
        return (low + share * (high - low)).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        return self._draw(self.observation_space), {}

    def step(self, action):
        self._steps += 1
        return self._draw(self.observation_space), float(np.sum(action)), False, self._steps % EPISODE == 0, {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)


class Masked(Noise):
    def action_masks(self):
        space = self.action_space
        sizes = [space.n] if isinstance(space, Discrete) else getattr(space, "nvec", [2] * space.shape[0])
        return np.concatenate([np.arange(size) != self._steps % 4 for size in sizes])
