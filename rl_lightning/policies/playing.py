"""One episode with a policy, as a deployed one would play it."""

import secrets
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch

from rl_lightning import checks, randomness
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.envs.agents import Turn, has_tuple_of_agents, is_pettingzoo, is_turn_based
from rl_lightning.envs.answers import one_number, read_reset, read_step
from rl_lightning.envs.games.game_env import GameEnv, rewards_by_slot
from rl_lightning.envs.games.rivalry import Rivalry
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
from rl_lightning.envs.team import Rules
from rl_lightning.envs.translation import Translation
from rl_lightning.envs.wrappers import ActionRepeat, FireStart, set_fire_start
from rl_lightning.errors import ConfigError
from rl_lightning.policies.base import Policy
from rl_lightning.policies.baselines import PolicySpec, policy_for, resolve_policy
from rl_lightning.policies.controllers import Controller


@dataclass
class Trajectory:
    """What happened, as the env gave and took it. The lists have an entry for each step.

    Attributes:
        observations: What the policy acted on.
        actions: What it did.
        rewards: A team's is the sum of its agents'. A game's is a dict with every agent's own. Where they take turns,
            each is paid as `last()` pays it: when its next turn comes, or the game ends.
        infos: The info that each step returned.
        final_observation: What followed the last action.
        terminated: The episode ended by itself.
        truncated: The env cut it short. Both flags are false if `max_steps` came first.
    """

    observations: list[Any] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[Any] = field(default_factory=list)
    infos: list[dict[Any, Any]] = field(default_factory=list)
    final_observation: Any = None
    terminated: bool = False
    truncated: bool = False

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def total(self) -> Any:
        """The return, or in a game a dict with each agent's."""
        if self.rewards and isinstance(self.rewards[0], dict):
            return {agent: sum(step[agent] for step in self.rewards) for agent in self.rewards[0]}
        return sum(self.rewards)


def rollout(
    env: Any,
    policy: PolicySpec,
    max_steps: int | None = None,
    *,
    seed: int | None = None,
    deterministic: bool | None = None,
    team_reward: Literal["sum", "mean", "own"] | None = None,
) -> Trajectory:
    """Reset the env and the policy, and play until the episode ends or `max_steps` actions have been taken.

    Each action is repeated and each Atari life begun as in training, and `NormalizeObservation` wrappers are given the
    statistics of training.

    Args:
        env: A Gymnasium or PettingZoo env, or anything that `EnvDataModule` takes as `env`.
        policy: From `load_policy`, `make_policy` or a model; `random`; or any callable from observation to action.
            In a game it plays every seat, and a callable is asked for one agent at a time.
        max_steps: By default there is no limit but the env's own.
        seed: For the env's reset and its use of global generators, the noise of diffusion and planning, a
            game's moves, and a baseline's random draws.
        deterministic: As for `act`.
        team_reward: `own` makes a game of a parallel env. By default it is one only for a game's policy, and a team
            earns the `sum`, unless its rewards cancel.
    """
    limit = np.inf if max_steps is None else checks.count("max_steps", max_steps, 0)
    seed = None if seed is None else checks.count("seed", seed, 0)
    if team_reward is not None:
        checks.one_of("team_reward", team_reward, ("sum", "mean", "own"))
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
            if is_ours and seed is None and isinstance(made, GameEnv):
                # Making it may have seeded it, and every episode would be the same.
                isolation.reset(0, made, secrets.randbits(31))
            player = _Player(made.env if isinstance(made, TeamEnv) else made, resolved, setup, team_reward)
            if is_seeded:
                randomness.seed_globals(randomness.derive_seed("baseline", str(seed)))
            # With no seed, the env draws from wherever it would in a loop of the user's own.
            return player.play(None if seed is None else isolation, seed, limit, deterministic)
        finally:
            if is_ours:
                made.close()


class _Player:
    """Reads one agent's env, a team's or a game, as training does."""

    def __init__(self, env: Any, policy: Policy | Controller | None, setup: EnvSetup, team_reward: str | None) -> None:
        self._repeat = 1 if any(isinstance(layer, ActionRepeat) for layer in layers(env)) else setup.action_repeat
        is_team = is_pettingzoo(env) or (
            policy.spaces.team if isinstance(policy, Policy) else has_tuple_of_agents(env, None)
        )
        if team_reward and not is_team:
            raise ConfigError("team_reward is for several agents, and this env has one. Leave it out.")
        self._takes_turns = is_turn_based(env)
        if isinstance(policy, Policy) and policy.spaces.takes_turns != self._takes_turns:
            sole = "this env" if self._takes_turns else "the policy's env"
            raise ConfigError(f"Agents take turns only in {sole}. Use the env that the policy was built for.")
        self._agents = GameEnv.read_agents(env) if is_team else None
        is_game = self._takes_turns or team_reward == "own" or (isinstance(policy, Policy) and policy.spaces.sides)
        if policy is None or (is_game and isinstance(policy, Controller)):
            team = TeamEnv(env, use_state=False).team if is_team else None
            if team and is_game:
                # A `GameEnv` would find out more, but by a reset that seeds the env.
                team.rules = Rules(self._takes_turns, shares_reward=False, hides_information=True)
            policy = policy_for(
                Spaces.of_team(team) if team else Spaces.of(env.observation_space, env.action_space), policy
            )
        self._policy, self._averages, self._masked_agents = policy, team_reward == "mean", set[Any]()
        self._is_game, is_apart = is_game, is_game and team_reward in (None, "own")
        self._game = policy.spaces.team if is_apart and isinstance(policy, Policy) else None
        self._rivalry = Rivalry() if is_team and not (is_game or team_reward) else None
        self._for_env: Callable[[Any], Any] = lambda action: action
        if isinstance(env, gym.Env):
            if isinstance(policy, Policy) and policy.spaces.env_action.unbounded and hasattr(env, "action_space"):
                bounded = replace(policy.spaces, action=ActionCodec(env.action_space), offsets=None)
                self._for_env = Translation(policy.spaces, bounded).one_for_env
            keep_wrapped_masks(env)
            setup.freeze_wrappers(env)
            if not set_fire_start(env, setup.fire_start) and setup.atari and setup.fire_start:
                env = FireStart(env)
        self._env, self._mask_method = env, mask_method(env)

    def play(
        self, isolation: Isolation | None, seed: int | None, limit: float, deterministic: bool | None
    ) -> Trajectory:
        turn = isolation.reset(0, self, seed) if isolation and seed is not None else self.reset(seed)
        # A game may pay before anybody moves.
        trajectory, earned = Trajectory(), self._earned(turn) if turn.fates else 0.0
        self._policy.reset(seed)
        while len(trajectory) < limit and not (turn.terminated or turn.truncated):
            # Some envs write every observation into one array.
            trajectory.observations.append(_copied(self._playing(turn) if self._takes_turns else turn.observation))
            trajectory.actions.append(action := self._act(turn, deterministic))
            for _ in range(self._repeat):
                own, movers = deepcopy(action), list(turn.present)
                turn = isolation.run(0, self.step, own) if isolation and isolation.begin_step() else self.step(own)
                earned += self._earned(turn)
                self._refuse_rivals(turn._replace(truncated=True) if len(trajectory) == limit else turn)
                if turn.terminated or turn.truncated or (self._is_game and list(turn.present) != movers):
                    break
            trajectory.rewards.append(self._reported(earned))
            trajectory.infos.append(turn.info)
            earned = 0.0
        trajectory.final_observation = turn.observation
        trajectory.terminated, trajectory.truncated = turn.terminated, turn.truncated
        return trajectory

    def _earned(self, turn: Turn) -> Any:
        """A number, or in a game [agents]."""
        if self._game and turn.fates:
            return rewards_by_slot(self._game, turn.fates.rewards)
        earned = raw_reward(turn.info, turn.rewards) if isinstance(turn.info, dict) else turn.rewards
        return float(np.sum(earned)) / (max(1, len(turn.rewards)) if self._averages else 1)

    def _reported(self, earned: Any) -> Any:
        if self._game and self._agents:
            return {agent: float(earned[self._game.slots[agent]]) for agent in self._agents.names}
        return earned

    def _refuse_rivals(self, turn: Turn) -> None:
        # Its warning is about learning.
        with warnings.catch_warnings(action="ignore") if self._rivalry and any(turn.rewards) else nullcontext():
            if self._rivalry and not self._rivalry.goes_on(turn):
                self._rivalry = None

    def _playing(self, turn: Turn) -> dict[Any, Any]:
        assert self._agents is not None
        return {agent: turn.observations[agent] for agent in self._agents.playing if agent in turn.observations}

    def _act(self, turn: Turn, deterministic: bool | None) -> Any:
        if not self._agents:
            return self._for_env(self._policy.act(turn.observation, turn.masks.get(0), deterministic))
        playing, masks = self._playing(turn), turn.masks
        if isinstance(self._policy, Controller):
            return self._policy.act(turn.observation if self._agents.as_tuples else playing, masks or None)
        self._masked_agents.update(masks)
        if self._masked_agents and self._masked_agents.isdisjoint(playing) and (team := self._policy.spaces.team):
            # As in training, agents that never have a mask may take any action.
            masks = {agent: np.ones(team.actions[team.slots[agent]].mask_size, bool) for agent in playing}
        return self._policy.act(playing, masks, deterministic)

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
