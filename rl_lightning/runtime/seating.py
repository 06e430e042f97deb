"""Who sits where in a game: the frozen players of training, and the opponents of evaluation."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_lightning.data.evaluation import Evaluation
from rl_lightning.data.games.evaluation import GameEvaluation, Pairing
from rl_lightning.data.games.feed import GameFeed
from rl_lightning.envs.games.settings import Game, Player, camps
from rl_lightning.envs.making import EnvRecipe
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.policies.base import Policy
from rl_lightning.policies.baselines import RANDOM, policy_for, resolve_policy
from rl_lightning.policies.games.exploitability import GameTree, game_of
from rl_lightning.runtime.checkpoint import policy_part, read_checkpoint
from rl_lightning.runtime.tracking.records import clean_name

if TYPE_CHECKING:
    from rl_lightning.algorithms.base import Algorithm

SELF, FROZEN = "self", "frozen"
# The players, starting with the one that is trained or evaluated, and the index of each agent's.
Table = tuple[list[Policy], list[int]]


def is_checkpoint(player: Any) -> bool:
    return isinstance(player, os.PathLike) or (isinstance(player, str) and player.endswith(".ckpt"))


class Seating:
    """Turns a `Game`'s names into policies.

    Attributes:
        saved: By its key in `frozen`, each checkpoint's policy. A run keeps them, whatever becomes of the files.
        unsolved: Why there is no exploitability, if the latest evaluation has none.
    """

    def __init__(self, game: Game) -> None:
        self.game, self.unsolved = game, ""
        self.saved: dict[str, dict[str, Any]] = {}
        self._trees: dict[bool, GameTree | None] = {}

    def _open(self, model: "Algorithm", player: Player, setting: str, key: str | None = None) -> Policy:
        if is_checkpoint(player):
            checkpoint = self.saved.get(key or "") or policy_part(read_checkpoint(os.path.expanduser(player)))  # type: ignore[arg-type]
            self.saved |= {key: checkpoint} if key else {}
            resolved: Any = model.policy_in(checkpoint, self.game.trust, "set game.trust to true")
        elif isinstance(resolved := resolve_policy(player), Policy):
            # It may be the very policy that is learning.
            resolved = copy.deepcopy(resolved)
        try:
            return policy_for(model.policy.spaces.raw, resolved).requires_grad_(False)
        except ConfigError as error:
            raise ConfigError(f"game.{setting} has {_name_of(player)}. {error}") from None

    def _as_in_training(self, model: "Algorithm", others: Policy | None = None) -> Table:
        """The frozen players in their seats, and in the rest the model's policy or `others`."""
        spaces, frozen = model.policy.spaces, self.game.frozen or {}
        assert spaces.team is not None
        players = [model.policy, *([others] if others else [])]
        seating = [len(players) - 1] * len(spaces.team)
        for key, seats in self.game.frozen_seats(spaces.team, spaces.sides).items():
            players.append(self._open(model, frozen[key], FROZEN, key))
            seating = [len(players) - 1 if seat in seats else own for seat, own in enumerate(seating)]
        return players, seating

    def seat(self, model: "Algorithm", feed: Any) -> None:
        if isinstance(feed, GameFeed) and not feed.is_seated:
            feed.seat(*self._as_in_training(model))

    def _opponents(self, spaces: Spaces) -> dict[str, Any]:
        given: Any = self.game.opponents
        if not given:
            is_together = (
                spaces.team and spaces.team.rules and (spaces.team.rules.shares_reward or len(spaces.team) < 2)
            )
            given = [SELF if is_together else FROZEN if self.game.frozen else RANDOM]
        names = list(given) if isinstance(given, Mapping) else names_of(given)
        players = given.values() if isinstance(given, Mapping) else given
        return dict(zip((clean_name(str(name)) for name in names), players, strict=True))

    def evaluation(self, model: "Algorithm", evaluation: Evaluation, is_fitting: bool) -> GameEvaluation:
        policy, spaces, pairings = model.policy, model.policy.spaces, []
        assert spaces.team is not None
        assert spaces.team.rules is not None
        absent = [seat for own in self.game.frozen_seats(spaces.team, spaces.sides).values() for seat in own]
        absent += [] if is_fitting else policy.unlearned_seats
        own_camps, everyone = camps(spaces.team, spaces.sides, absent), range(len(spaces.team))
        for name, player in self._opponents(spaces).items():
            if player in (SELF, FROZEN):
                players, seating = self._as_in_training(
                    model, None if player == SELF else self._open(model, RANDOM, "")
                )
                policy.require_learned([] if is_fitting else [seat for seat in everyone if not seating[seat]])
            else:
                players, seating = [policy, self._open(model, player, "opponents")], [1] * len(everyone)
            # Those who share a reward have one score between them.
            together = {"all": tuple(seat for seat in everyone if seat not in absent)}
            for camp, seats in (together if player == SELF and spaces.team.rules.shares_reward else own_camps).items():
                own = [0 if seat in seats else index for seat, index in enumerate(seating)]
                pairings.append(Pairing(name, clean_name(camp), seats, players, own))
        rivals = {} if spaces.team.rules.shares_reward else camps(spaces.team, spaces.sides)
        return GameEvaluation(evaluation, pairings, rivals, None if absent else self._tree(policy, model))

    def _tree(self, policy: Policy, model: Any) -> GameTree | None:
        recipe: EnvRecipe = model.trainer.datamodule.stage_envs.eval_recipe
        if not policy.tells_chances:
            return None
        if (remembers := bool(policy.initial_memory(1))) not in self._trees:
            try:
                self._trees[remembers] = GameTree(game_of(recipe), remembers)
            except ConfigError as error:
                self._trees[remembers], self.unsolved = None, str(error)
        return self._trees[remembers]


def _name_of(player: Any) -> str:
    if is_checkpoint(player):
        return Path(player).stem
    return player.replace(":", ".").rpartition(".")[2] if isinstance(player, str) else _own_name(player)


def _own_name(player: Any) -> str:
    with suppress(AttributeError):
        return player.__name__.strip("<>")
    return type(player).__name__


def names_of(players: list[Any]) -> list[str]:
    """Short names that tell them apart: a checkpoint's folder is added where needed, and then a number."""
    names = list(map(_name_of, players))
    names = [
        f"{Path(player).absolute().parent.name}-{name}" if is_checkpoint(player) and names.count(name) > 1 else name
        for player, name in zip(players, names, strict=True)
    ]
    return [f"{name}-{names[:at].count(name) + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)]
