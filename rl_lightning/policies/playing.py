"""One episode with a policy, as a deployed one would play it."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from rl_lightning import checks
from rl_lightning.envs.base import given_mask
from rl_lightning.envs.layers import layers
from rl_lightning.envs.making import EnvRecipe
from rl_lightning.envs.multi_agent import TeamEnv, is_pettingzoo
from rl_lightning.envs.statistics import raw_reward
from rl_lightning.envs.wrappers import ActionRepeat
from rl_lightning.policies.base import Policy


@dataclass
class Trajectory:
    """What happened, as the env gave and took it. The lists have an entry for each step.

    Attributes:
        observations: What the policy acted on. `final_observation` follows the last action.
        rewards: A team's is the sum of its agents'.
        terminated, truncated: How the env ended the episode. Both are false if `max_steps` came first.
    """

    observations: list[Any] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[dict[Any, Any]] = field(default_factory=list)
    final_observation: Any = None
    terminated: bool = False
    truncated: bool = False

    def __len__(self) -> int:
        return len(self.actions)


def rollout(
    env: Any, policy: Policy, max_steps: int | None = None, *, seed: int | None = None, deterministic: bool = True
) -> Trajectory:
    """Reset the env and the policy, and play until the episode ends or `max_steps` actions have been taken.

    Each action is repeated as in training, and `NormalizeObservation` wrappers are given the statistics of training.

    Args:
        env: A Gymnasium env, a PettingZoo parallel env, or anything that `EnvDataModule` takes as `env`.
        policy: From `load_policy`, `make_policy` or a model.
        max_steps: By default there is no limit but the env's own.
        seed: For the env's reset, and for the noise of diffusion and planning.
        deterministic: Take the best actions, rather than explore as in training.
    """
    limit = np.inf if max_steps is None else checks.count("max_steps", max_steps, 0)
    if isinstance(env, str) or callable(env):
        made = EnvRecipe(env, atari=policy.env_setup.atari).make()
        try:
            bare = made.env if isinstance(made, TeamEnv) else made
            return rollout(bare, policy, max_steps, seed=seed, deterministic=deterministic)
        finally:
            made.close()
    trajectory, repeat = Trajectory(), policy.env_setup.action_repeat
    if isinstance(env, gym.Env):
        policy.env_setup.freeze_wrappers(env)
        repeat = 1 if any(isinstance(layer, ActionRepeat) for layer in layers(env)) else repeat
    observation, info = env.reset(seed=seed)
    policy.reset(seed)
    while len(trajectory) < limit and not (trajectory.terminated or trajectory.truncated):
        # Some envs write every observation into one array.
        trajectory.observations.append(deepcopy(observation))
        trajectory.actions.append(policy.act(*_seen(env, observation, info), deterministic))
        trajectory.rewards.append(0.0)
        for _ in range(repeat):
            observation, info = _step(env, trajectory)
            if trajectory.terminated or trajectory.truncated:
                break
        trajectory.infos.append(info)
    trajectory.final_observation = observation
    return trajectory


def _step(env: Any, trajectory: Trajectory) -> tuple[Any, Any]:
    """Apply the latest action once."""
    action = deepcopy(trajectory.actions[-1])
    if is_pettingzoo(env):
        observation, rewards, _, cut, info = env.step({agent: action[agent] for agent in env.agents})
        reward, truncated = list(rewards.values()), not env.agents and any(cut.values())
        terminated = not env.agents and not truncated
    else:
        observation, reward, terminated, truncated, info = env.step(action)
    trajectory.rewards[-1] += float(np.sum(raw_reward(info, reward)))
    trajectory.terminated, trajectory.truncated = bool(np.all(terminated)), bool(np.all(truncated))
    return observation, info


def _seen(env: Any, observation: Any, info: Any) -> tuple[Any, Any]:
    """The observation and the action mask, of the agents that are still playing if there are several."""
    if is_pettingzoo(env):
        playing = {agent: observation[agent] for agent in env.agents}
        masks = {agent: given_mask(seen, info.get(agent, {})) for agent, seen in playing.items()}
        return playing, {agent: mask for agent, mask in masks.items() if mask is not None}
    mask = given_mask(observation, info)
    if mask is None and hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("action_masks"):
        mask = env.get_wrapper_attr("action_masks")()
    return observation, mask
