"""One episode with a policy, as a deployed one would play it."""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rl_lightning import checks, randomness
from rl_lightning.envs.agents import Agents, Turn, has_tuple_of_agents, is_pettingzoo
from rl_lightning.envs.answers import one_number, read_reset, read_step
from rl_lightning.envs.isolation import Isolation, outside_lightning
from rl_lightning.envs.layers import layers
from rl_lightning.envs.making import EnvRecipe, making_seed
from rl_lightning.envs.masks import given_mask, keep_wrapped_masks, mask_method
from rl_lightning.envs.multi_agent import TeamEnv
from rl_lightning.envs.setup import EnvSetup
from rl_lightning.envs.simulators import is_batched
from rl_lightning.envs.smac import adapt_smac
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.statistics import raw_reward
from rl_lightning.envs.wrappers import ActionRepeat, FireStart, set_fire_start
from rl_lightning.errors import ConfigError
from rl_lightning.policies.base import Policy
from rl_lightning.policies.baselines import PolicySpec, RandomPolicy, resolve_policy
from rl_lightning.policies.controllers import Controller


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
    env: Any, policy: PolicySpec, max_steps: int | None = None, *, seed: int | None = None, deterministic: bool = True
) -> Trajectory:
    """Reset the env and the policy, and play until the episode ends or `max_steps` actions have been taken.

    Each action is repeated and each Atari life begun as in training, and `NormalizeObservation` wrappers are given the
    statistics of training.

    Args:
        env: A Gymnasium env, a PettingZoo parallel env, or anything that `EnvDataModule` takes as `env`.
        policy: From `load_policy`, `make_policy` or a model; `random`; or any callable from observation to action.
        max_steps: By default there is no limit but the env's own.
        seed: For the env's reset and its use of global generators, the noise of diffusion and planning, and a
            baseline's random draws.
        deterministic: Take the best actions, rather than explore as in training.
    """
    limit = np.inf if max_steps is None else checks.count("max_steps", max_steps, 0)
    seed = None if seed is None else checks.count("seed", seed, 0)
    is_ours = isinstance(env, str) or (callable(env) and (isinstance(env, type) or not hasattr(env, "step")))
    resolved = resolve_policy(policy)
    setup = resolved.env_setup if isinstance(resolved, Policy) else EnvSetup()
    is_seeded = seed is not None and not isinstance(resolved, Policy)
    recipe = EnvRecipe(env, atari=setup.atari) if is_ours else EnvRecipe(partial(adapt_smac, env))
    with outside_lightning(), randomness.forked(torch.device("cpu")) if is_seeded else nullcontext():
        isolation = recipe.isolation(making_seed())
        made = isolation.make(recipe.make if is_ours else recipe.env)  # type: ignore[arg-type]
        try:
            if is_batched(made):
                raise ConfigError("rollout plays one env, and this is a batch of them. Use test, or policy.act_batch.")
            player = _Player(made.env if isinstance(made, TeamEnv) else made, resolved, setup)
            if is_seeded:
                randomness.seed_globals(randomness.derive_seed("baseline", str(seed)))
            # With no seed, the env draws from wherever it would in a loop of the user's own.
            return player.play(None if seed is None else isolation, seed, limit, deterministic)
        finally:
            if is_ours:
                made.close()


class _Player:
    """Reads one agent's env, or a team's, as training does."""

    def __init__(self, env: Any, policy: Policy | Controller | None, setup: EnvSetup) -> None:
        self._repeat = 1 if any(isinstance(layer, ActionRepeat) for layer in layers(env)) else setup.action_repeat
        is_team = is_pettingzoo(env) or (
            policy.spaces.team if isinstance(policy, Policy) else has_tuple_of_agents(env, None)
        )
        self._agents = Agents(env) if is_team else None
        if policy is None:
            team = TeamEnv(env, use_state=False).team if is_team else None
            policy = RandomPolicy(Spaces.of_team(team) if team else Spaces.of(env.observation_space, env.action_space))
        self._policy = policy
        if isinstance(env, gym.Env):
            keep_wrapped_masks(env)
            setup.freeze_wrappers(env)
            if not set_fire_start(env, setup.fire_start) and setup.atari and setup.fire_start:
                env = FireStart(env)
        self._env, self._mask_method = env, mask_method(env)

    def play(self, isolation: Isolation | None, seed: int | None, limit: float, deterministic: bool) -> Trajectory:
        turn = isolation.reset(0, self, seed) if isolation and seed is not None else self.reset(seed)
        trajectory = Trajectory()
        self._policy.reset(seed)
        while len(trajectory) < limit and not (turn.terminated or turn.truncated):
            # Some envs write every observation into one array.
            trajectory.observations.append(_copied(turn.observation))
            trajectory.actions.append(action := self._act(turn, deterministic))
            trajectory.rewards.append(0.0)
            for _ in range(self._repeat):
                own = deepcopy(action)
                turn = isolation.run(0, self.step, own) if isolation and isolation.begin_step() else self.step(own)
                earned = raw_reward(turn.info, turn.rewards) if isinstance(turn.info, dict) else turn.rewards
                trajectory.rewards[-1] += float(np.sum(earned))
                if turn.terminated or turn.truncated:
                    break
            trajectory.infos.append(turn.info)
        trajectory.final_observation = turn.observation
        trajectory.terminated, trajectory.truncated = turn.terminated, turn.truncated
        return trajectory

    def _act(self, turn: Turn, deterministic: bool) -> Any:
        if not self._agents:
            return self._policy.act(turn.observation, turn.masks.get(0), deterministic)
        playing = {agent: turn.observations[agent] for agent in self._agents.playing if agent in turn.observations}
        if isinstance(self._policy, Controller):
            return self._policy.act(turn.observation if self._agents.as_tuples else playing, turn.masks or None)
        return self._policy.act(playing, turn.masks, deterministic)

    def reset(self, seed: int | None) -> Turn:
        return self._agents.reset(seed) if self._agents else self._turn(*read_reset(self._env.reset(seed=seed)))

    def step(self, action: Any) -> Turn:
        if agents := self._agents:
            return agents.step(action if agents.as_tuples else {agent: action[agent] for agent in agents.playing})
        observation, reward, terminated, truncated, info = read_step(self._env.step(action))
        flags = bool(one_number("terminated", terminated)), bool(one_number("truncated", truncated))
        return self._turn(observation, info, [one_number("reward", reward)], *flags)

    def _turn(self, observation: Any, info: Any, *outcome: Any) -> Turn:
        mask = given_mask(observation, info)
        if mask is None and self._mask_method and not any(outcome[1:]):
            mask = self._mask_method()
        return Turn(observation, info, {}, (), {0: mask}, {}, *outcome)


def _copied(observation: Any) -> Any:
    """torch will not copy a tensor that is part of a graph."""
    if isinstance(observation, dict):
        return {key: _copied(value) for key, value in observation.items()}
    return observation.detach().clone() if hasattr(observation, "detach") else deepcopy(observation)
