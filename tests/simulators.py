"""Fakes that keep each robot simulator's contract, buffers that are reused and extras that go stale included.

All play one task. Env i observes [its episode's step, i], earns 10·i + that step, and its episodes take 2 + i % 2
steps. An even env's terminate, and an odd one's time out.
"""

import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

SEEN = gym.spaces.Box(-np.inf, np.inf, (2,))
UNBOUNDED = gym.spaces.Box(-np.inf, np.inf, (1,))


class Plain(gym.Env):
    """The task's env i, as Gymnasium has it. The critic sees twice what the actor does."""

    action_space = UNBOUNDED

    def __init__(self, index, keys=None):
        self.index, self.keys = index, keys
        self.observation_space = gym.spaces.Dict(dict.fromkeys(keys, SEEN)) if keys else SEEN

    def _observe(self):
        seen = np.float32([self.time, self.index])
        return {key: seen * (1 + place) for place, key in enumerate(self.keys)} if self.keys else seen

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        is_over, is_odd = self.time == 2 + self.index % 2, bool(self.index % 2)
        return self._observe(), 10.0 * self.index + self.time, is_over and not is_odd, is_over and is_odd, {}


class _Batch:
    KEYS = ()

    def __init__(self, num_envs=2, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self._index = torch.arange(num_envs, device=device)
        self._time = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._seen = torch.zeros(2, num_envs, 2, device=device)
        self._reward = torch.zeros(num_envs, device=device)
        self._terminated, self._truncated = torch.zeros(2, num_envs, dtype=torch.bool, device=device)
        self.single_observation_space = gym.spaces.Dict(dict.fromkeys(self.KEYS, SEEN)) if self.KEYS else SEEN
        self.single_action_space, self.actions, self.is_closed = UNBOUNDED, [], False

    def _observe(self):
        self._seen[0] = torch.stack([self._time, self._index], 1)
        self._seen[1] = 2 * self._seen[0]
        return dict(zip(self.KEYS, self._seen, strict=True)) if self.KEYS else self._seen[0]

    def _move(self, action):
        assert action.shape == (self.num_envs, 1)
        assert action.device == self._time.device
        self.actions.append(action.clone())
        self._time += 1
        is_odd = self._index % 2 == 1
        over = self._time >= 2 + self._index % 2
        self._reward[:], self._terminated[:], self._truncated[:] = (
            10 * self._index + self._time,
            over & ~is_odd,
            over & is_odd,
        )
        return over

    def _seed_globals(self, seed):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)

    def _log(self, over):
        return {"Episode_Reward/time": (self._time * over).sum() / over.sum(), "Episode_Termination/any": 7}

    def close(self):
        self.is_closed = True


class IsaacLab(_Batch, gym.Env):
    KEYS = ("policy", "critic")
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    max_episode_length, running = 3, None

    def __init__(self, num_envs=2, device="cpu", compute_final_obs=True, is_finite_horizon=False):
        if IsaacLab.running and not IsaacLab.running.is_closed:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        super().__init__(num_envs, device)
        self.cfg = SimpleNamespace(sim=None, compute_final_obs=compute_final_obs, is_finite_horizon=is_finite_horizon)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(UNBOUNDED, num_envs)
        self.episode_length_buf, self.extras, self.common_step_counter, IsaacLab.running = self._time, {}, 0, self

    def reset(self, *, seed=None, options=None):
        self._seed_globals(seed)
        self._time.zero_()
        self.extras["log"] = {"Episode_Reward/time": torch.zeros((), device=self.device)}
        return self._observe(), self.extras

    def step(self, action):
        over = self._move(action)
        self.common_step_counter += 1
        if over.is_meta or over.any():
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {key: value.clone() for key, value in self._observe().items()}
            self.extras["log"] = self._log(over)
            self._time.masked_fill_(over, 0)
        return self._observe(), self._reward, self._terminated, self._truncated, self.extras


@dataclass
class Box:
    shape: tuple = ()
    dtype: str = "float32"
    low: float = -np.inf
    high: float = np.inf


@dataclass
class Dict:
    spaces: dict = field(default_factory=dict)


class Mjlab(_Batch):
    KEYS = ("actor", "critic")
    max_episode_length = 3

    def __init__(self, num_envs=2):
        super().__init__(num_envs)
        self.cfg = SimpleNamespace(sim=None, auto_reset=True, is_finite_horizon=False)
        self.single_observation_space, self.single_action_space = Dict(dict.fromkeys(self.KEYS, Box((2,)))), Box((1,))
        self.observation_space = Dict(dict.fromkeys(self.KEYS, Box((num_envs, 2))))
        self.episode_length_buf, self.extras, self._pending = self._time, {}, torch.zeros(num_envs, dtype=torch.bool)

    @property
    def unwrapped(self):
        return self

    def reset(self, *, seed=None, env_ids=None, options=None):
        self._seed_globals(seed)
        chosen = torch.isin(self._index, self._index if env_ids is None else env_ids)
        self.extras["log"] = self._log(chosen)
        self._time[chosen], self._pending[chosen], self._terminated[chosen], self._truncated[chosen] = (
            0,
            False,
            False,
            False,
        )
        return self._observe(), self.extras

    def step(self, action):
        assert not self._pending.any()
        over, self.extras["log"] = self._move(action), {}
        if self.cfg.auto_reset:
            self._time[over] = 0
        else:
            self._pending = over
        return self._observe(), self._reward, self._terminated, self._truncated, self.extras


class ManiSkill(_Batch, gym.Env):
    """It never resets itself. An even env's episode ends in success."""

    max_episode_steps = 3

    def __init__(self, num_envs=2):
        super().__init__(num_envs)
        self.observation_space, self.action_space = batch_space(SEEN, num_envs), batch_space(UNBOUNDED, num_envs)
        self._elapsed_steps = self._time

    @property
    def elapsed_steps(self):
        return self._time

    def reset(self, *, seed=None, options=None):
        self._time[(options or {}).get("env_idx", self._index)] = 0
        return self._observe(), {"success": torch.zeros(self.num_envs, dtype=torch.bool), "reconfigure": False}

    def step(self, action):
        self._move(action)
        return (
            self._observe(),
            self._reward,
            self._terminated,
            self._truncated,
            {"success": self._terminated, "cost": torch.ones(self.num_envs)},
        )


class ManiSkillVector(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs=2):
        self._env, self.num_envs, self.auto_reset = ManiSkill(num_envs), num_envs, True
        self.single_observation_space, self.single_action_space = SEEN, UNBOUNDED

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, action):
        seen, reward, terminated, truncated, info = self._env.step(action)
        if (over := terminated | truncated).any():
            final = {"final_observation": seen.clone(), "final_info": {key: info[key].clone() for key in info}}
            seen, info = self.reset(options={"env_idx": over.nonzero()[:, 0]})
            info |= final | {"_final_observation": over, "_final_info": over}
        return seen, reward, terminated, truncated, info


# JAX's part of Playground, in NumPy.
JAX = SimpleNamespace(
    jit=lambda function: function,
    numpy=SimpleNamespace(from_dlpack=np.from_dlpack),
    random=SimpleNamespace(PRNGKey=lambda seed: seed, split=lambda key, count: np.arange(count)),
)


class _PlaygroundEpisodes:
    action_size, observation_size, action_repeat, episode_length, unwrapped = 1, None, 1, 3, None

    def _state(self, steps):
        index = np.arange(len(steps), dtype=np.float32)
        seen, over = np.stack([steps, index], 1), steps >= 2 + index % 2
        return SimpleNamespace(
            obs={"state": seen, "privileged_state": 2 * seen},
            reward=10 * index + steps,
            done=np.float32(over),
            metrics={"reward/index": index},
            info={"steps": steps, "truncation": np.float32(over * (index % 2))},
        )

    def reset(self, keys):
        return self._state(np.zeros(len(keys), np.float32))

    def step(self, state, action):
        return self._state(state.info["steps"] + 1)


class Playground:
    """As `wrap_for_brax_training` returns it: an ended env goes back to its first state, and its last is lost."""

    KEYS = ("state", "privileged_state")
    action_size, observation_size = 1, None

    def __init__(self):
        self.env, self._full_reset = _PlaygroundEpisodes(), False

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, keys):
        self._first = self.env.reset(keys)
        return self.env.reset(keys)

    def step(self, state, action):
        state.info["steps"] = np.where(state.done, 0, state.info["steps"])
        state = self.env.step(state, action)
        seen = {key: np.where(state.done[:, None], self._first.obs[key], each) for key, each in state.obs.items()}
        # As a full reset does.
        info = state.info | {"truncation": np.zeros_like(state.done)}
        return SimpleNamespace(**vars(state) | {"obs": seen, "info": info})


class Reach(gym.Env):
    """A point must stay on a goal. It draws from torch's global generator, as simulators do."""

    max_episode_length = 16

    def __init__(self, num_envs=32, size=2, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.single_action_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._offset = torch.zeros(num_envs, size, device=device)

    def reset(self, *, seed=None, options=None):
        torch.manual_seed(seed)
        self.episode_length_buf.zero_()
        return self._offset.uniform_(-1, 1), {}

    def step(self, action):
        self._offset += 0.5 * action
        self.episode_length_buf += 1
        over, final = self.episode_length_buf >= self.max_episode_length, self._offset.clone()
        self.episode_length_buf.masked_fill_(over, 0)
        self._offset.copy_(torch.where(over[:, None], 2 * torch.rand_like(final) - 1, final))
        return self._offset, -final.abs().mean(1), torch.zeros_like(over), over, {"final_obs": final}
