"""Tiny environments, each of which exposes one way of being wrong."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,), np.float32)


class Constant(gym.Env):
    """One state and a reward of 1 a step. Its value is 1 / (1 - gamma) if episodes are only ever truncated."""

    def __init__(self, length=5, ending="truncated", continuous=False):
        self.observation_space = UNIT
        self.action_space = UNIT if continuous else spaces.Discrete(2)
        self.length, self.ending = length, ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        terminated, truncated = (over and self.ending in (name, "both") for name in ("terminated", "truncated"))
        return np.ones(1, np.float32), 1.0, terminated, truncated, {}


class Counter(gym.Env):
    """Observes 100 × its episode's number plus the time, and pays the time. Keeps every seed that it is given."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3):
        self.length, self.seeds = length, []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        info = {"cost": 0.5 * self.time, "is_success": self.time == 3, "nested": {"depth": self.time}}
        return self._observe(), float(self.time), self.time == self.length, False, info

    def _observe(self):
        return np.array([100 * (len(self.seeds) - 1) + self.time], np.float32)


class Strict(gym.Env):
    """Any spaces. It fails on an action of the wrong nesting, shape, dtype or range."""

    def __init__(self, observation_space=UNIT, action_space=UNIT):
        self.observation_space, self.action_space = observation_space, action_space
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        check_action(self.action_space, action)
        self.actions.append(action)
        self.time += 1
        return self.observation_space.sample(), 1.0, False, self.time == 3, {}


def check_action(space, action):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        assert type(action) is (dict if isinstance(space, spaces.Dict) else tuple)
        assert len(action) == len(space)
        for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
            check_action(space[key], action[key])
    else:
        assert (action.shape, action.dtype) == (space.shape, space.dtype)
        assert np.isfinite(action).all()
        assert action in space


class Mimic(gym.Env):
    """One step. The reward is 1 for the action that matches the observed side, in every part of the space."""

    ACTIONS = {  # noqa: RUF012
        "discrete": spaces.Discrete(2, start=-1),
        "multi": spaces.MultiDiscrete([2, 3]),
        "box": spaces.Box(10, 14, (1,), np.float32),
        "hybrid": spaces.Dict(kind=spaces.Discrete(2), amount=spaces.Box(10, 14, (1,), np.float32)),
    }

    def __init__(self, actions="discrete", image=False):
        self.kind, self.image = actions, image
        self.action_space = self.ACTIONS[actions]
        self.observation_space = spaces.Box(0, 255, (6, 6, 3), np.uint8) if image else spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self._observe(), {}

    def _observe(self):
        if not self.image:
            return self.side + 5
        picture = np.zeros((6, 6, 3), np.uint8)
        picture[:, 3 * self.side : 3 * self.side + 3, 0] = 255
        return picture

    def step(self, action):
        def near(amount):
            return 1 - abs(float(amount[0]) - (11 + 2 * self.side))

        if self.kind == "discrete":
            reward = action == self.side - 1
        elif self.kind == "multi":
            reward = list(action) == [self.side, 2 * self.side]
        else:
            reward = near(action) if self.kind == "box" else near(action["amount"]) - (action["kind"] != self.side)
        return self._observe(), float(reward), True, False, {}


class Putt(gym.Env):
    """A ball starts anywhere. Each of three strokes chooses a direction, whose own argument is the distance."""

    observation_space = spaces.Box(-4, 4, (1,), np.float32)
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Tuple([spaces.Box(0, 1, (1,), np.float32)] * 2)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball, self.time = self.np_random.uniform(-1, 1, 1).astype(np.float32), 0
        return self.ball, {}

    def step(self, action):
        direction, distances = action
        self.ball, self.time = self.ball + (1 if direction else -1) * distances[direction], self.time + 1
        is_holed = abs(self.ball.item()) < 0.1
        return self.ball, -abs(self.ball.item()), is_holed or self.time == 3, False, {"is_success": is_holed}


class Masked(gym.Env):
    """Higher actions pay more, two random ones are legal, and an illegal one is an error."""

    def __init__(self, source="observation", choices=5):
        self.source, self.action_space = source, spaces.Discrete(choices)
        self.observation_space = UNIT
        if source == "observation":
            self.observation_space = spaces.Dict(position=UNIT, action_mask=spaces.MultiBinary(choices))
        if source == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe()

    def step(self, action):
        assert self.mask[action], "illegal action"
        self.time += 1
        observation, info = self._observe()
        return observation, float(action), self.time == 4, False, info

    def _observe(self):
        self.mask = np.zeros(self.action_space.n, np.int8)
        if self.time < 4:
            self.mask[self.np_random.choice(len(self.mask), 2, replace=False)] = 1
        position = np.zeros(1, np.float32)
        if self.source == "observation":
            return {"action_mask": self.mask, "position": position}, {}
        return position, {"action_mask": self.mask} if self.source == "info" else {}


class Recall(gym.Env):
    """Shows a side once, and two steps later pays 1 for naming it. Until then, the mask allows only waiting."""

    observation_space = UNIT
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time = int(self.np_random.integers(2)), 0
        return np.array([2 * self.side - 1], np.float32), {}

    def action_masks(self):
        return [0, 0, 1] if self.time < 2 else [1, 1, 0]

    def step(self, action):
        assert self.action_masks()[action], "illegal action"
        self.time += 1
        return np.zeros(1, np.float32), float(action == self.side), self.time == 3, False, {}


class Drift(gym.Env):
    """A random walk near `centre`. Its `level` rises with every episode, and a callback may set its `wind`."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, centre=0.0):
        self.centre, self.level, self.wind = centre, 0, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level += 1
        self.time, self.position = 0, self.np_random.normal(size=2)
        return self.centre + self.position, {}

    def step(self, action):
        self.time += 1
        self.position = self.position + self.np_random.normal(size=2) * 0.1 * self.level + self.wind
        reward = float(action == (self.position[0] > 0))
        return self.centre + self.position, reward, False, self.time == 23, {}

    def promote(self):
        self.level += 2

    def state_dict(self):
        return {"level": np.int64(self.level)}

    def load_state_dict(self, state):
        self.level = int(state["level"])


class Faulty(Constant):
    """Returns `value` in place of its observation or reward, at its `at`-th step."""

    def __init__(self, field="observation", at=7, value=np.nan):
        super().__init__()
        self.field, self.countdown, self.value = field, at, value

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.countdown -= 1
        if self.countdown == 0:
            if self.field == "exception":
                raise OSError("the arm is unplugged")
            observation, reward = (
                (np.array([self.value]), 1.0) if self.field == "observation" else (observation, self.value)
            )
        return observation, reward, *rest


def small_hunt():
    """Short episodes, with masks and agents that leave."""
    from rl_lightning.envs.tasks.predator_prey import PredatorPrey

    return PredatorPrey(size=3, predators=3, prey=2, sight=1, max_steps=3)


def in_turn(*envs):
    """An env callable that returns the given envs, one a call."""
    return iter(envs).__next__


class Flaky(Constant):
    def step(self, action):
        if self.np_random.random() < 0.02:
            raise RuntimeError("diverged")
        return super().step(action)


class Ramp(Constant):
    """Observes 0, 10, 20, 30, 40 and 50, and earns 5."""

    def reset(self, **arguments):
        return 0 * super().reset(**arguments)[0], {}

    def step(self, action):
        observation, *rest = super().step(action)
        return 10 * self.time * observation, *rest
