"""Who sits where in a game: the frozen players of training, and the opponents of evaluation."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_lightning.data.evaluation import Evaluation
from rl_lightning.data.games.evaluation import EXPLOITABILITY, GameEvaluation, Pairing
from rl_lightning.data.games.feed import GameFeed
from rl_lightning.envs.games.settings import Game, Player, camps
from rl_lightning.envs.making import EnvRecipe
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import CheckpointError, ConfigError
from rl_lightning.naming import as_config, name_of
from rl_lightning.policies.base import Policy
from rl_lightning.policies.baselines import RANDOM, name_of_policy, policy_for, resolve_policy
from rl_lightning.policies.games.exploitability import GameTree, game_of
from rl_lightning.runtime.checkpoint import policy_part, read_checkpoint
from rl_lightning.runtime.tracking.records import clean_name

if TYPE_CHECKING:
    from rl_lightning.algorithms.base import Algorithm

SELF, FROZEN = "self", "frozen"
# The players, starting with the one that is trained or evaluated, and the index of each agent's.
Table = tuple[list[Policy], list[int]]


class Seating:
    """Turns a `Game`'s names into policies.

    Attributes:
        config: The settings as plain data. What has no import path is a name in angle brackets, which nothing opens.
        saved: By its path, the policy of each frozen checkpoint. A run keeps them, whatever becomes of the files.
        unsolved: Why there is no exploitability, once that has been asked for.
    """

    def __init__(self, game: Game) -> None:
        self.game, self.config, self.unsolved = game, _described(game.describe()), ""
        self.saved: dict[str, dict[str, Any]] = {}
        self._trees: dict[bool, GameTree | None] = {}

    def _open(self, model: "Algorithm", spaces: Spaces, player: Player, setting: str, seats: Sequence[int]) -> Policy:
        def read(path: str) -> Policy:
            checkpoint = self.saved.get(path) or policy_part(read_checkpoint(os.path.expanduser(path)))
            self.saved |= {path: checkpoint} if setting == FROZEN else {}
            return model.policy_in(checkpoint, self.game.trust, "set game.trust to true")

        return open_player(player, spaces, seats, read, f"game.{setting}")

    def _as_in_training(self, model: "Algorithm", spaces: Spaces, others: Policy | None = None) -> Table:
        """The frozen players in their seats, and in the rest the model's policy or `others`."""
        frozen = self.game.frozen or {}
        assert spaces.team is not None
        players = [model.policy, *([others] if others else [])]
        seating = [len(players) - 1] * len(spaces.team)
        for key, seats in self.game.frozen_seats(spaces.team, spaces.sides).items():
            players.append(self._open(model, spaces, frozen[key], FROZEN, seats))
            seating = [len(players) - 1 if seat in seats else own for seat, own in enumerate(seating)]
        return players, seating

    def seat(self, model: "Algorithm", feed: Any) -> None:
        if isinstance(feed, GameFeed) and not feed.is_seated:
            feed.seat(*self._as_in_training(model, model.policy.spaces))

    def opponents(self, spaces: Spaces) -> dict[str, Player]:
        """By the names that their metrics have."""
        usual = SELF if not spaces.is_contest else FROZEN if self.game.frozen else RANDOM
        return by_name(self.game.opponents or [usual])

    def _frozen(self, spaces: Spaces) -> list[int]:
        assert spaces.team is not None
        return self.game.all_frozen(spaces.team, spaces.sides)

    def _is_own_rival(self, spaces: Spaces, opponent: Player) -> bool:
        if not (opponent == SELF and spaces.team and spaces.is_contest):
            return False
        return len(camps(spaces.team, spaces.sides, self._frozen(spaces))) > 1

    def figure(self, policy: Policy, recipe: EnvRecipe) -> str | None:
        """The figure of a validation that says how good the policy is. None where it would meet only itself."""
        if (spaces := policy.spaces).sides and self._tree(policy, spaces, recipe, self._frozen(spaces)):
            return EXPLOITABILITY
        return None if all(self._is_own_rival(spaces, each) for each in self.opponents(spaces).values()) else "return"

    def evaluation(
        self, model: "Algorithm", evaluation: Evaluation, recipe: EnvRecipe, is_fitting: bool
    ) -> GameEvaluation:
        policy, team, pairings = model.policy, evaluation.envs.spaces.team, []
        assert team is not None
        # The rules are the env's. The policy may have learned under others, or as a team.
        sides = self.game.sides_of(team) if self.game.sides else policy.spaces.sides
        spaces, everyone = replace(evaluation.envs.spaces, sides=sides or self.game.sides_of(team)), range(len(team))
        absent = self._frozen(spaces) + ([] if is_fitting else policy.unlearned_seats)
        if not (own_camps := camps(team, spaces.sides, absent)):
            raise ConfigError("game.frozen covers every agent that the policy has learned to play. Leave those out.")
        for name, player in self.opponents(spaces).items():
            places = own_camps
            if player == SELF:
                players, seating = self._as_in_training(model, spaces)
                policy.require_learned([] if is_fitting else [seat for seat in everyone if not seating[seat]])
                # Those who share a reward have one score between them.
                places = places if spaces.is_contest else {"all": tuple(sorted(set(everyone) - set(absent)))}
            elif player == FROZEN:
                if not self.game.frozen:
                    raise ConfigError("game.opponents has frozen, and game.frozen names nobody. Use another opponent.")
                players, seating = self._as_in_training(model, spaces, policy_for(spaces, None))
            else:
                faced = [seat for seat in everyone if any(seat not in seats for seats in places.values())]
                players, seating = [policy, self._open(model, spaces, player, "opponents", faced)], [1] * len(team)
            is_self_play = self._is_own_rival(spaces, player)
            for camp, seats in places.items():
                own = [0 if seat in seats else index for seat, index in enumerate(seating)]
                pairings.append(Pairing(name, clean_name(camp), seats, players, own, is_self_play))
        rivals = camps(team, spaces.sides) if spaces.is_contest else {}
        return GameEvaluation(evaluation, pairings, rivals, self._tree(policy, spaces, recipe, absent))

    def _tree(self, policy: Policy, spaces: Spaces, recipe: EnvRecipe, absent: list[int]) -> GameTree | None:
        if absent or not (policy.tells_chances and spaces.is_contest):
            # Partners who both play badly are at an equilibrium too.
            self.unsolved = "It is for one trained policy in every seat of a game between rivals, with none frozen."
            return None
        if (remembers := bool(policy.initial_memory(1))) not in self._trees:
            try:
                self._trees[remembers] = GameTree(game_of(recipe), remembers)
            except ConfigError as error:
                self._trees[remembers], self.unsolved = None, str(error)
        return self._trees[remembers]


def open_player(
    player: Player, spaces: Spaces, seats: Sequence[int], read: Callable[[str], Policy], source: str
) -> Policy:
    """A policy that can take these seats. `read` opens a checkpoint, and `source` is what named the player."""
    if isinstance(player, str) and player.startswith("<"):
        raise ConfigError(f"{source} had {player}, which no config can hold. Set {source} again.")
    if isinstance(player, str) and player.isidentifier() and player != RANDOM:
        raise ConfigError(
            f"{source} has {player}. A player is {RANDOM}, a checkpoint's path, a policy, or a callable or its import "
            "path, such as my_module:player."
        )
    try:
        resolved = read(os.fspath(player)) if _is_checkpoint(player) else resolve_policy(player)  # type: ignore[arg-type]
        # It may be the very policy that is learning.
        is_lent = isinstance(resolved, Policy) and not _is_checkpoint(player)
        policy = policy_for(spaces.raw, copy.deepcopy(resolved) if is_lent else resolved)
        policy.require_learned(seats)
    except (CheckpointError, ConfigError) as error:
        given = player if isinstance(player, str | os.PathLike) else _name_of(player)
        raise type(error)(f"{source} has {given}. {error}") from None
    return policy.requires_grad_(False)


def _is_checkpoint(player: Any) -> bool:
    if isinstance(player, str):
        return player.endswith(".ckpt") or "/" in player or os.sep in player
    return isinstance(player, os.PathLike)


def _name_of(player: Any) -> str:
    if _is_checkpoint(player):
        return Path(player).stem
    if isinstance(player, str):
        return player.replace(":", ".").rpartition(".")[2]
    with suppress(AttributeError):
        return player.__name__.strip("<>")
    return "policy" if isinstance(player, Policy) else type(player).__name__


def by_name(players: Sequence[Player] | Mapping[str, Player]) -> dict[str, Player]:
    """Under short names that tell them apart: a checkpoint's folder is added where needed, and then a number."""
    if isinstance(players, Mapping):
        names, players = list(map(str, players)), list(players.values())
    else:
        stems = list(map(_name_of, players))
        names = [
            f"{Path(str(each)).absolute().parent.name}-{stem}"
            if _is_checkpoint(each) and stems.count(stem) > 1
            else stem
            for each, stem in zip(players, stems, strict=True)
        ]
    named: dict[str, Player] = {}
    for name, player in zip(map(clean_name, names), players, strict=True):
        numbered = (f"{name}-{number}" if number > 1 else name for number in range(1, len(names) + 1))
        named[next(each for each in numbered if each not in named)] = player
    return named


def _described(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    try:
        return name_of(value) if callable(value) else as_config(value)
    except TypeError:
        return f"<{name_of_policy(value)}>"
