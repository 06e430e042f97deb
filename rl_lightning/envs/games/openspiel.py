"""OpenSpiel's games (Lanctot et al., 2019, arXiv:1908.09453) as PettingZoo AEC envs."""

from functools import cached_property
from typing import Any

import numpy as np
import pyspiel
from gymnasium import spaces
from pettingzoo import AECEnv

from rl_lightning.errors import ConfigError, did_you_mean

Kind = pyspiel.GameType


def _load(name: str, parameters: dict[str, Any]) -> Any:
    """OpenSpiel's own errors print every game that it has."""
    known = {kind.short_name: kind for kind in pyspiel.registered_games()}
    if (short_name := name.partition("(")[0]) not in known:
        hint = did_you_mean(short_name, known) or " pyspiel.registered_names() lists them."
        raise ConfigError(f"OpenSpiel has no game {short_name!r}.{hint}")
    offered = known[short_name].parameter_specification
    for key in parameters.keys() - offered.keys():
        raise ConfigError(f"{short_name} has no parameter {key!r}. It has: {', '.join(offered) or 'none'}.")
    try:
        parameters = pyspiel.game_parameters_from_string(name) | parameters
        game = pyspiel.load_game(parameters.pop("name"), parameters)
    except pyspiel.SpielError as error:
        raise ConfigError(f"OpenSpiel cannot load {name}: {str(error).splitlines()[0]:.200}") from None
    kind = game.get_type()
    if kind.dynamics == Kind.Dynamics.MEAN_FIELD:
        raise ConfigError(f"{name} is a mean-field game, which has no players to seat. Choose another.")
    if kind.chance_mode == Kind.ChanceMode.SAMPLED_STOCHASTIC:
        raise ConfigError(f"{name} draws its own chance events, so no seed could repeat an episode. Choose another.")
    game = pyspiel.convert_to_turn_based(game) if kind.dynamics == Kind.Dynamics.SIMULTANEOUS else game
    if not (game.get_type().provides_information_state_tensor or game.get_type().provides_observation_tensor):
        raise ConfigError(f"{name} describes its states only as text, which no network can read. Choose another.")
    return game


class SpielEnv(AECEnv):
    """Chance is resolved within a step. Simultaneous moves are made one after another, unseen.

    Args:
        name: A game, such as `leduc_poker` or `kuhn_poker(players=3)`.
        parameters: More of its parameters.

    Attributes:
        game, position: OpenSpiel's own game and state.
    """

    def __init__(self, name: str, **parameters: Any) -> None:
        super().__init__()
        self.name, self.parameters = name, parameters
        self.game = game = _load(name, parameters)
        kind = game.get_type()
        is_open = kind.information == Kind.Information.PERFECT_INFORMATION
        self.metadata = {"name": name, "render_modes": [], "perfect_information": is_open}
        self.metadata["identical_rewards"] = kind.utility == Kind.Utility.IDENTICAL
        self.possible_agents = [f"player_{seat}" for seat in range(game.num_players())]
        # An observation may forget what a player has seen, such as Leduc's betting.
        self._recalls = kind.provides_information_state_tensor and not (is_open and kind.provides_observation_tensor)
        try:
            self._size = game.information_state_tensor_size() if self._recalls else game.observation_tensor_size()
        except pyspiel.SpielError:
            raise ConfigError(f"{name} does not say the size of its observations. Choose another.") from None
        self._choices = game.num_distinct_actions()
        self._generator = np.random.default_rng()

    @cached_property
    def _spaces(self) -> tuple[spaces.Space, spaces.Space]:
        seen, mask = spaces.Box(-np.inf, np.inf, (self._size,)), spaces.MultiBinary(self._choices)
        return spaces.Dict(observation=seen, action_mask=mask), spaces.Discrete(self._choices)

    def observation_space(self, agent: str) -> spaces.Space:
        return self._spaces[0]

    def action_space(self, agent: str) -> spaces.Space:
        return self._spaces[1]

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        return self.view(self.position, self.possible_agents.index(agent))

    def view(self, position: Any, seat: int) -> dict[str, np.ndarray]:
        """What a player observes in any state of the game."""
        values = position.information_state_tensor(seat) if self._recalls else position.observation_tensor(seat)
        mask = np.zeros(self._choices, np.int8)
        mask[position.legal_actions(seat)] = 1
        return {"observation": np.array(values, np.float32), "action_mask": mask}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._generator = self._generator if seed is None else np.random.default_rng(seed)
        self.position, self.agents = self.game.new_initial_state(), list(self.possible_agents)
        self._returns, self._cumulative_rewards = [0.0] * len(self.agents), dict.fromkeys(self.agents, 0.0)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in self.agents}
        self._settle()

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        if action not in (legal := self.position.legal_actions()):
            raise ValueError(f"{self.agent_selection} played {action}, and its legal moves are {legal!s:.200}")
        self._cumulative_rewards[self.agent_selection] = 0.0
        self.position.apply_action(int(action))
        self._settle()

    def _settle(self) -> None:
        position = self.position
        while position.is_chance_node():
            drawn, _ = pyspiel.sample_action(position.chance_outcomes(), self._generator.random())
            position.apply_action(drawn)
        before, self._returns = self._returns, position.returns()
        self.rewards = {agent: new - old for agent, new, old in zip(self.agents, self._returns, before, strict=True)}
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, is_over := position.is_terminal())
        self.agent_selection = self.agents[0 if is_over else position.current_player()]

    def render(self) -> None:
        """OpenSpiel draws nothing."""
