"""A PettingZoo AEC env's answers by agent, as if it were a parallel env in which only one is ever present."""

from collections.abc import Sequence
from typing import Any

from rl_lightning.envs.agents import Agents, Fates, Turn
from rl_lightning.envs.answers import one_number
from rl_lightning.envs.games.payments import Audit
from rl_lightning.envs.masks import given_mask
from rl_lightning.errors import EnvError

_BOOKS = ("agents", "agent_selection", "_cumulative_rewards", "terminations", "truncations", "infos")
_DEAD_STEP = "Have step() begin by passing a finished agent's None to self._was_dead_step"


class Turns(Agents):
    """A step is one decision, with the dead steps that follow it.

    Rewards are read from `last()` alone. So an agent is paid as it is selected, for all that it earned since it acted.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._audit: Audit | None = Audit()

    @property
    def playing(self) -> Sequence[Any]:
        return [self._env.agent_selection] if self._env.agents else []

    def _masked_beside(self, declared: set[Any]) -> set[Any]:
        found = super()._masked_beside(declared)
        return found | {agent for agent, info in self._env.infos.items() if given_mask(None, info) is not None}

    def reset(self, seed: int | None) -> Turn:
        try:
            self._env.reset(seed=seed)
        finally:
            if (listed := getattr(self._env, "possible_agents", None)) == [] and listed is self._env.agents:
                raise EnvError("dead steps have emptied possible_agents. Have reset() set self.agents to a copy of it")
        if self._audit:
            self._audit.begin()
        try:
            turn = self._next_decision([])
        except AttributeError as error:
            if error.name not in _BOOKS:
                raise
            raise EnvError(f"the env has no {error.name}. Have reset() set all of {', '.join(_BOOKS)}") from None
        if not turn.present:
            raise EnvError("the game was over before anybody moved. Select an agent that can act in reset()")
        return turn

    def step(self, actions: Any) -> Turn:
        env, before = self._env, list(self._env.agents)
        self._move(actions[env.agent_selection])
        turn = self._next_decision(before)
        if self._audit and not self._audit.goes_on(not turn.present):
            self._audit = None
        return turn

    def _move(self, action: Any) -> None:
        mover = self._audit and self._env.agent_selection
        self._env.step(action)
        if self._audit:
            self._audit.note_step(mover, getattr(self._env, "rewards", {}))

    def _retire(self, agent: Any) -> None:
        try:
            self._move(None)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            raise EnvError(f"step(None) failed for {agent!r}, which has finished. {_DEAD_STEP}") from error

    def _next_decision(self, before: Sequence[Any]) -> Turn:
        """`before` are the agents that were in the game before the move."""
        env, present, masks, seen, infos = self._env, list[Any](), {}, {}, {}
        paid: dict[Any, float] = {}
        ended, cut = {}, {}
        while env.agents and not present:
            agent = env.agent_selection
            if agent in ended or agent not in env.agents:
                raise EnvError(
                    f"the agent {agent!r} is selected though it has finished. {_DEAD_STEP}, and select only among "
                    "self.agents"
                )
            _, reward, terminated, truncated, infos[agent] = env.last(observe=False)
            paid[agent] = float(one_number("reward", reward))
            if self._audit:
                self._audit.note_payment(agent, paid[agent])
            if not terminated:
                seen[agent] = env.observe(agent)
            if terminated or truncated:
                ended[agent], cut[agent] = terminated, truncated
                self._retire(agent)
            else:
                present = [agent]
                if (mask := self._mask(agent, seen[agent], infos[agent])) is not None:
                    masks[agent] = mask
        staying = env.agents
        for agent in (agent for agent in before if agent not in staying and agent not in paid):
            # It was removed with no dead step, so `last()` will never pay it.
            paid[agent] = float(one_number("reward", env.unwrapped._cumulative_rewards.get(agent, 0)))
            ended[agent], cut[agent] = env.terminations.get(agent), env.truncations.get(agent)
            if cut[agent] and not ended[agent]:
                seen[agent] = env.observe(agent)
        is_cut = not present and any(flag and not ended[agent] for agent, flag in cut.items())
        outcome = list(paid.values()), not present and not is_cut, is_cut, Fates(paid, ended, cut, staying)
        return Turn(seen, infos, seen, present, masks, infos, *outcome)

    def _mask(self, agent: Any, observation: Any, info: Any) -> Any:
        mask, method = given_mask(observation, info), self._mask_method
        return mask if mask is not None or not method else method(agent) if self._asks_each else method()
