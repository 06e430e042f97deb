"""What a caller hands a policy, checked and laid out as columns: observations, masks and actions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_lightning.envs import trees
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.envs.answers import as_numbers
from rl_lightning.envs.base import check_arrival
from rl_lightning.envs.images import with_resized
from rl_lightning.envs.masks import given_mask
from rl_lightning.envs.observations import Columns, Entry
from rl_lightning.envs.spaces import Spaces
from rl_lightning.envs.team import Team
from rl_lightning.errors import ConfigError, EnvError, NonFiniteError

NEEDS_MASK = (
    "This policy was trained with action masks, and would choose illegal actions without one. "
    "Pass action_mask to act(), or evaluate on an env that gives masks."
)


def is_batch(spaces: Spaces, observation: Any) -> bool:
    """Whether it is a list of observations, or a vector env's, with one more axis than a single one has."""
    entry = _telling_entry(spaces)
    if spaces.team or (entry.path and isinstance(observation, list)):
        return isinstance(observation, list)
    try:
        value = trees.at(observation, entry.path)
        return np.ndim(value if entry.kind == "text" else as_numbers(entry.name, value)) == len(entry.shape) + 1
    except (EnvError, LookupError, TypeError, ValueError):
        return False


def _telling_entry(spaces: Spaces) -> Entry:
    """The one that shows a batch's size. A text does not, since one may stand for every env's."""
    return min(spaces.observation.entries, key=lambda entry: entry.kind == "text")


def read_one(spaces: Spaces, observation: Any, mask: Any) -> Columns:
    """Columns [1, ...]."""
    columns = spaces.observation.allocate(1)
    try:
        _write(spaces, columns, 0, observation, mask)
        if spaces.takes_turns and "action_mask" in columns and spaces.action.is_stuck(columns["action_mask"]).any():
            raise EnvError(
                f"{next(iter(observation))} has no legal move. Ask only for the agent whose turn it is, and step a "
                "finished one with None"
            )
        check_arrival(spaces, columns, None)
    except (EnvError, NonFiniteError) as error:
        is_answer = isinstance(observation, tuple) and len(observation) in (2, 5) and isinstance(observation[-1], dict)
        hint = " If this is all that reset() or step() returned, info and all, pass just the observation." * is_answer
        hint = hint or " For a batch of envs, use act_batch." * is_batch(spaces, observation)
        raise ConfigError(f"Cannot act: {str(error).removeprefix('Env 0: ')}.{hint}") from None
    return columns


def read_batch(spaces: Spaces, observations: Any, masks: Any) -> Columns:
    """Columns [env, ...]. An env whose mask allows nothing is taken to be at its episode's end."""
    if not is_batch(spaces, observations):
        form = "a list of" if spaces.team else "a vector env's observation, or a list of"
        raise ConfigError(f"A batch is {form} single observations. For one of those, use act.")
    is_list = isinstance(observations, list)
    count = len(observations if is_list else trees.at(observations, _telling_entry(spaces).path))
    columns, masks = spaces.observation.allocate(count), given_mask(observations, {}) if masks is None else masks
    if masks is not None and len(masks) != count:
        raise ConfigError(f"action_mask has {len(masks)} rows for {count} observations. Give one for each env.")
    try:
        if is_list or spaces.image_size:
            for row in range(count):
                own = observations[row] if is_list else row_of(spaces.observation.space, observations, row)
                _write(spaces, columns, row, own, None if masks is None else masks[row])
        else:
            spaces.observation.write(columns, slice(None), observations)
            if masks is not None and spaces.action.sizes:
                columns["action_mask"] = np.stack([spaces.action.flatten_mask(mask) for mask in masks])
        check_arrival(spaces, columns, np.ones(count, bool))
    except (EnvError, NonFiniteError) as error:
        raise ConfigError(f"Cannot act: {error}.") from None
    return columns


def row_of(space: Any, batch: Any, row: int) -> Any:
    """One env's share of a batched value of the space."""
    values = (trees.at(batch, path) for path, _ in trees.leaves(space))
    return trees.assemble(space, (value if isinstance(value, str | bytes) else value[row] for value in values))


def _write(spaces: Spaces, columns: Columns, row: int, observation: Any, mask: Any) -> None:
    if team := spaces.team:
        observation, mask = _joined(spaces, team, observation, mask), None
    if spaces.image_size:
        observation = with_resized(observation, spaces.observation.entries, spaces.image_size)
    mask = given_mask(observation, {}) if mask is None else mask
    spaces.observation.write(columns, row, observation)
    if mask is not None and spaces.action.sizes:
        if "action_mask" not in columns:
            count = len(next(iter(columns.values())))
            columns["action_mask"] = np.ones((count, spaces.action.mask_size), bool)
        columns["action_mask"][row] = spaces.action.flatten_mask(mask)


def _joined(spaces: Spaces, team: Team, observation: Any, mask: Any) -> dict[str, Any]:
    if team.rules and not team.as_tuples:
        _require_names(team, observation, team.rules.takes_turns)
        if len(observation) == 1 and not isinstance(mask, Mapping):
            mask = dict.fromkeys(observation, mask)
    playing = team.by_agent(observation)
    given = {agent: each for agent, each in ({} if mask is None else team.by_agent(mask)).items() if each is not None}
    masks = {agent: given.get(agent, given_mask(seen, {})) for agent, seen in playing.items()}
    joint = team.join(playing, masks)
    # In a batch, the other rows' masks would hide that this one has none.
    if team.rules and spaces.masked and playing and "action_mask" not in joint:
        raise ConfigError(NEEDS_MASK)
    return joint


def _require_names(team: Team, observation: Any, takes_turns: bool) -> None:
    try:
        seats = [team.slots[agent] for agent in observation] if isinstance(observation, Mapping) else None
    except EnvError:
        seats = None
    if seats is None:
        raise ConfigError(
            f"A game's policy must be told who observes, as in act({{{team.agents[0]!r}: observation}}). Its agents "
            f"are {str(team.agents)[1:-1]:.200}."
        )
    if takes_turns and len(seats) > 1:
        raise ConfigError(f"These agents take turns, and {len(seats)} were given. Give only the one that is to move.")


def read_actions(spaces: Spaces, actions: Sequence[Any]) -> np.ndarray:
    """Actions as an env takes them, to vectors [env, size], or for a team [env, agents, size]."""
    if not (team := spaces.team):
        return np.stack([_encode(spaces.env_action, action) for action in actions])
    vectors = np.zeros((len(actions), len(team), spaces.agent.action.size), np.float32)
    for row, joint in zip(vectors, actions, strict=True):
        try:
            by_slot = {team.slots[agent]: action for agent, action in team.by_agent(joint).items()}
        except EnvError as error:
            raise ConfigError(f"A team's action is a dict by agent, or a tuple: {error}.") from None
        for slot, action in by_slot.items():
            choices, values = np.split(_encode(team.actions[slot], action), [len(team.actions[slot].sizes)])
            row[slot, : len(choices)], row[slot, len(team.sizes) :][: len(values)] = choices, values
    return vectors


def _encode(codec: ActionCodec, action: Any) -> np.ndarray:
    try:
        leaves = [
            as_numbers("", trees.at(action, path)).reshape(1, *leaf.shape) for path, leaf in trees.leaves(codec.space)
        ]
        choices = (vector := codec.encode(leaves)[0])[: len(codec.sizes)]
        if np.isfinite(vector).all() and ((choices >= 0) & (choices < codec.sizes) & (choices % 1 == 0)).all():
            return vector
    except (EnvError, LookupError, TypeError, ValueError):
        pass
    raise ConfigError(f"{action!r:.80} is no action of {codec.space}. Give just the action, as env.step takes it.")
