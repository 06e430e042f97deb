"""A user's callable in a game's seats."""

import copy

import numpy as np
from torch import Tensor

from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy
from rl_lightning.policies.controllers import Controller, team_view
from rl_lightning.policies.reading import read_actions


class ScriptedPlayers(Policy):
    """Asks for one agent at a time, with only that agent's observation. One that remembers is copied for each seat."""

    may_replay = False

    def __init__(self, spaces: Spaces, controller: Controller) -> None:
        super().__init__(spaces)
        controller.require_call("action_mask", "agent")
        self._controller, self.remembers = controller, controller.remembers
        # By env and agent, for as long as the episode lasts.
        self._seated: dict[int, dict[object, Controller]] = {}
        # It is to get each text itself, and no vector.
        self.texts.columns = []

    def forward(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        team, columns = self.spaces.team, {name: column.cpu().numpy() for name, column in observation.items()}
        assert team is not None
        assert self.agents is not None
        vectors = np.zeros((len(columns["first"]), len(team), self.spaces.agent.action.size), np.float32)
        for env in columns["first"].nonzero()[0].tolist():
            self._seated.pop(env, None)
        for env in np.flatnonzero(columns["observation.alive"].any(1)).tolist():
            row = {name: column[env] for name, column in columns.items()}
            seen, masks = team_view(team, row, np.flatnonzero(row["observation.alive"]))
            for agent, own in seen.items():
                codec = team.actions[slot := team.slots[agent]]
                mask = masks.get(agent, np.ones(codec.mask_size, bool)) if codec.sizes else None
                action = self._at(env, agent).act(own, mask, agent=agent)
                try:
                    vectors[env, slot] = read_actions(self.spaces, [{agent: action}])[0, slot]
                except ConfigError as error:
                    raise ConfigError(f"{self._controller} plays {agent}, and {error}") from None
                if agent in masks and not codec.allows(masks[agent], vectors[env, slot]):
                    raise ConfigError(
                        f"{self._controller} played {action} as {agent}, which is illegal there. Choose among "
                        f"{np.flatnonzero(masks[agent]).tolist()!s:.200}, which its action_mask argument would allow."
                    )
        return self.agents.join_actions(self.as_tensors({"action": vectors})["action"]), memory

    def _at(self, env: int, agent: object) -> Controller:
        if not self._controller.remembers:
            return self._controller
        if agent not in (seated := self._seated.setdefault(env, {})):
            seated[agent] = copy.deepcopy(self._controller)
            seated[agent].reset()
        return seated[agent]
