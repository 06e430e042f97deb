"""Players whose results are known: policies that tell their chances, and scripted ones."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from rl_lightning import PPO, Appraisal, EnvDataModule, Policy, Spaces
from rl_lightning.envs.making import EnvRecipe
from rl_lightning.networks.distributions import ActionDistribution, Categoricals
from rl_lightning.policies.games.lineup import Lineup

KUHN, LEDUC, TIC_TAC_TOE, RPS = (
    f"openspiel/{name}" for name in ("kuhn_poker", "leduc_poker", "tic_tac_toe", "matrix_rps")
)
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def spaces_of(env):
    return replace(Spaces.of_team(EnvRecipe(env).make().team), masked=True)


def by_rule(env, chances_of):
    """A policy for one of OpenSpiel's games, from one player's tensor to the chance of each move."""

    class Rule(Policy):
        def appraise(self, observation, memory):
            chances = torch.tensor([chances_of(row) for row in observation["observation.own.observation"].tolist()])
            choices = Categoricals(chances.clamp(1e-30).log(), self.spaces.action.sizes, observation["action_mask"])
            return Appraisal(ActionDistribution(choices, None), torch.zeros(len(chances)))

        def decide(self, observation, memory, deterministic):
            distribution = self.appraise(observation, memory).distribution
            return distribution.mode() if deterministic else distribution.sample(), memory

    return Lineup(spaces_of(env), Rule)


def kuhn_equilibrium(seen):
    """The tensor has the seat, the card, and then a pass or a bet for each move so far."""
    history = "".join("p" * int(seen[at]) + "b" * int(seen[at + 1]) for at in (5, 7))
    rates = {"": (0.2, 0, 0.6), "pb": (0, 8 / 15, 1), "p": (1 / 3, 0, 1), "b": (0, 1 / 3, 1)}
    bet = rates[history][np.argmax(seen[2:5])]
    return [1.0 - bet, float(bet)]


def opinionated(env, model=None, **data):
    """A network with large random weights, whose chances are far from uniform."""
    model, spaces = PPO(hidden_sizes=[8], **model or {}), EnvDataModule(env, **data).prepared(spaces_of(env), True)
    model.build_for(spaces)
    for weight in model.policy.parameters():
        torch.nn.init.normal_(weight, std=0.6)
    return model.policy


@cache
def _value(board, mark):
    """For whoever is to move."""
    if any(board[a] and board[a] == board[b] == board[c] for a, b, c in _LINES):
        return -1
    return max(_values(board, mark).values(), default=0)


def _values(board, mark):
    return {at: -_value((*board[:at], mark, *board[at + 1 :]), 3 - mark) for at in range(9) if not board[at]}


def minimax(observation):
    """For OpenSpiel's tic-tac-toe, whose planes are the empty cells, the noughts and the crosses."""
    board = tuple(observation["observation"].reshape(3, 9).argmax(0).tolist())
    values = _values(board, 2 if board.count(0) % 2 else 1)
    return random.choice([at for at, value in values.items() if value == max(values.values())])


def rock(observation):
    return 0


def paper(observation):
    return 1


def scissors(observation):
    return 2


# In Kuhn poker.
passes, bets = (lambda observation: 0), (lambda observation: 1)
