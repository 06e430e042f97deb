"""A policy as a pure function between named tensors, which is the form that other runtimes take."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.envs import trees
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.envs.observations import TEXT_FEATURES, Columns, Entry, ObservationCodec
from rl_lightning.envs.tensor_codecs import TensorActions
from rl_lightning.errors import ConfigError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy, cleared
from rl_lightning.policies.games.draws import NOISE
from rl_lightning.policies.games.lineup import Lineup

MEMORY, NEXT_MEMORY = "memory.", "next_memory."
# Where agents take turns, the slot of the one to move.
MOVER = "agent"
_STARTED = "started"


class Agent(NamedTuple):
    """One agent of a team, or the only one. `suffix` follows `observation`, `action` or `action_mask` in its names."""

    suffix: str
    observation: ObservationCodec
    action: ActionCodec

    def observation_name(self, entry: Entry) -> str:
        return trees.dotted(f"observation{self.suffix}", entry.path)

    def probabilities_name(self) -> str:
        return f"probabilities{self.suffix}"

    def action_names(self) -> list[str]:
        return [trees.dotted(f"action{self.suffix}", path) for path, _ in trees.leaves(self.action.space)]


class FlatPolicy(nn.Module):
    """What `Policy.act` does by default, for a batch. docs/shipping.md lists the inputs and outputs.

    Attributes:
        agents: By slot, those that it has learned to play.
        is_merged: They take turns and have like spaces, so the mover's inputs and outputs need no name.
        draws: It samples its actions, since a rival could exploit the best ones.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.spaces = policy, policy.spaces
        self.is_game = isinstance(policy, Lineup)
        self.draws, self.is_merged = self.is_game and not self.spaces.takes_best(None), False
        self._unmasked: tuple[int, ...] = ()
        if team := self.spaces.team:
            absent, self._unmasked = policy.unlearned_seats, team.rules.unmasked if team.rules else ()
            are_alike = team.is_alike and team.acts_alike and not (absent or self._unmasked)
            self.is_merged = self.spaces.takes_turns and are_alike
            suffixes = ["" if self.is_merged else f".{name}" for name in team.agents]
            agents = enumerate(map(Agent, suffixes, team.observed, team.actions))
            self.agents = {slot: agent for slot, agent in agents if slot not in absent}
        else:
            self.agents = {0: Agent("", self.spaces.actor.observation, self.spaces.env_action)}
        named = (
            (agent.observation_name(e), e, slot)
            for slot, agent in self.agents.items()
            for e in agent.observation.entries
        )
        self._owners = {name: (entry, slot) for name, entry, slot in named}
        self.text_inputs = [name for name, (entry, _) in self._owners.items() if entry.kind == "text"]

    def metadata(self) -> dict[str, str]:
        """What a caller must know beside the names of the inputs."""
        lists = {"agents": self.spaces.team and list(self.spaces.team.slots), "labels": self.labels()}
        return self.policy.env_setup.metadata() | {name: json.dumps(each) for name, each in lists.items() if each}

    def labels(self) -> dict[str, list[str]]:
        """The words that an output's indices stand for, where a log recorded words."""
        return {
            name: leaf.labels
            for agent in self.agents.values()
            for name, (_, leaf) in zip(agent.action_names(), trees.leaves(agent.action.space), strict=True)
            if isinstance(leaf, trees.Labels)
        }

    def alive(self, inputs: Any) -> Any:
        """[batch, agents], from arrays or from tensors."""
        if not self.spaces.takes_turns:
            return inputs["alive"]
        mover, table = inputs[MOVER], np.eye(self.spaces.agent_axes[0], dtype=np.bool_)
        return (torch.tensor(table.tolist(), device=mover.device) if isinstance(mover, Tensor) else table)[mover]

    def rows_read(self, name: str, inputs: Columns) -> np.ndarray:
        """Of an input: [batch]. Anything may stand for the observation of an agent that is not playing."""
        if self.spaces.team and not self.is_merged and name in self._owners:
            return self.alive(inputs)[:, self._owners[name][1]]
        return np.ones(len(inputs[name]), bool)

    def refuse_unknown_choices(self, inputs: Columns) -> None:
        for name, (entry, _) in self._owners.items():
            if entry.sizes:
                values, start = inputs[name][self.rows_read(name, inputs)], entry.start
                last = start + np.reshape(entry.sizes, entry.shape) - 1
                for value in values[(values < start) | (values > last)][:1]:
                    raise ConfigError(f"{name} holds {value}, outside its space. Send values from {start} to {last}.")

    def with_vectors(self, inputs: Columns) -> Columns:
        """`forward` takes each text as its vector, since a graph can hold no tokenizer."""
        vectors = {}
        for name in self.text_inputs:
            vectors[name] = np.zeros((len(inputs[name]), TEXT_FEATURES), np.float32)
            for row in np.flatnonzero(self.rows_read(name, inputs)):
                vectors[name][row] = self.policy.texts.vector(inputs[name][row])
        return inputs | vectors

    def blank_inputs(self, count: int) -> Columns:
        """Every input in order, with its shape and dtype. The memory is that of an episode's start."""
        inputs = {}
        for agent in self.agents.values():
            for entry in agent.observation.entries:
                lowest = entry.start if entry.sizes else 0
                inputs[agent.observation_name(entry)] = np.full((count, *entry.shape), lowest, _narrowed(entry.dtype))
        inputs |= {name: np.full(count, min(self.policy.texts.known or [""]), object) for name in self.text_inputs}
        for slot, agent in self.agents.items():
            if self.spaces.masked and agent.action.sizes and slot not in self._unmasked:
                inputs[f"action_mask{agent.suffix}"] = np.ones((count, agent.action.mask_size), bool)
        if self.spaces.takes_turns:
            inputs[MOVER] = np.full(count, min(self.agents), np.int64)
        elif team := self.spaces.team:
            inputs["alive"] = np.tile([slot in self.agents for slot in range(len(team))], (count, 1))
        if self.draws:
            inputs[NOISE] = np.zeros((count, *self.policy.noise_shape), np.float32)
        memory = {name: value.cpu().numpy() for name, value in self.policy.deployed_memory(count).items()}
        memory |= {_STARTED: np.zeros(count, bool)} if memory else {}
        return inputs | {MEMORY + name: value.astype(_narrowed(value.dtype)) for name, value in memory.items()}

    def forward(self, inputs: Tensors) -> Tensors:
        inputs = self.policy.as_tensors(inputs)
        if self.spaces.takes_turns:
            inputs[MOVER] = guarded_index(inputs[MOVER], self.spaces.agent_axes)
        memory = {name.removeprefix(MEMORY): value for name, value in inputs.items() if name.startswith(MEMORY)}
        columns = self._join(inputs) if self.spaces.team else self._read(self.agents[0], inputs)
        like = next(iter(columns.values()))
        columns["first"] = ~memory.pop(_STARTED, like.new_zeros(like.shape[0], dtype=torch.bool))
        if isinstance(self.policy, Lineup):
            outputs = self._play(self.policy, columns, memory, inputs)
            kept = self.policy(columns, memory, deterministic=True)[1] if memory else {}
        else:
            action, kept = self.policy(columns, memory, deterministic=True)
            action, view = self.policy.for_env(action, columns), self.policy.agents
            outputs = self._actions(action[:, None] if view is None else view.split_actions(action), inputs)
        outputs |= {NEXT_MEMORY + name: kept[name] for name in memory}
        return outputs | ({NEXT_MEMORY + _STARTED: torch.ones_like(columns["first"])} if memory else {})

    @staticmethod
    def _read(agent: Agent, inputs: Tensors, alive: Tensor | None = None) -> Tensors:
        columns = {}
        for entry in agent.observation.entries:
            value = inputs[agent.observation_name(entry)]
            value = value if entry.start is None else value - _constant(entry.start, value)
            # Whatever is given for an agent that is not playing, it must not be taken for an index.
            value = value if alive is None else _unless_absent(value, alive)
            columns[entry.name] = guarded_index(value, entry.sizes) if entry.sizes else value
        mask = inputs.get(f"action_mask{agent.suffix}")
        return columns if mask is None else columns | {"action_mask": mask}

    def _join(self, inputs: Tensors) -> Tensors:
        """As `Team.join` does."""
        team, alive = self.spaces.team, self.alive(inputs)
        assert team is not None
        seen, masks = {}, [_constant(legal, alive).expand(alive.shape[0], -1) for legal in team.legal]
        for slot, agent in self.agents.items():
            columns = self._read(agent, inputs, alive[:, slot])
            if (mask := columns.pop("action_mask", None)) is not None:
                masks[slot] = masks[slot] & _widened(mask, team.legal[slot], agent, alive[:, slot])
            if not team.is_alike:
                parts = [part for entry in agent.observation.entries for part in _flattened(columns[entry.name], entry)]
                flat = torch.cat([part.to(self.policy.like) for part in parts], 1)
                columns = {"observation": F.pad(flat, (0, team.own.entries[0].shape[0] - flat.shape[1]))}
            seen[slot] = columns
        joint = {"observation.alive": alive}
        for entry in team.own.entries:
            # Any observation can stand in for that of an agent that it never plays.
            stacked = torch.stack([seen.get(slot, columns)[entry.name] for slot in range(len(team))], 1)
            joint[f"observation.{team.key(entry)}"] = _unless_absent(stacked, alive)
        if team.state_size:
            joint["observation.global_state"] = self.policy.like.new_zeros(alive.shape[0], team.state_size)
        return joint | ({"action_mask": torch.cat(masks, 1)} if self.spaces.masked else {})

    def _shares(self, values: Tensor, inputs: Tensors) -> list[tuple[Agent, Tensor]]:
        """Of [batch, agents, size], the [batch, size] that goes out under each name."""
        if self.is_merged:
            return [(self.agents[0], _unless_absent(values, self.alive(inputs)).sum(1))]
        return [(agent, values[:, slot]) for slot, agent in self.agents.items()]

    def _actions(self, vectors: Tensor, inputs: Tensors) -> Tensors:
        """From [batch, agents, one slot's size]."""
        outputs: Tensors = {}
        start = len(self.spaces.agent.action.sizes)
        for agent, vector in self._shares(vectors, inputs):
            if vector.shape[1] != (own := agent.action).size:
                vector = torch.cat([vector[:, : len(own.sizes)], vector[:, start : start + own.num_continuous]], 1)
            outputs.update(zip(agent.action_names(), TensorActions(own, vector.device).leaves(vector), strict=True))
        return outputs

    def _play(self, policy: Lineup, columns: Tensors, memory: Tensors, inputs: Tensors) -> Tensors:
        """A game's actions, and the chances of each agent that has choices, laid out like its mask."""
        team, distribution = self.spaces.team, policy.appraise(*policy.recall(columns, memory)[:2]).distribution
        assert team is not None
        if self.draws:
            # Blank noise would give the same move every time.
            noise = torch.where(inputs[NOISE] == 0, torch.randn_like(inputs[NOISE]), inputs[NOISE])
        outputs = self._actions(policy.draw(distribution, noise) if self.draws else distribution.mode(), inputs)
        shares = self._shares(distribution.discrete.probabilities(), inputs) if team.sizes else []
        for slot, (agent, chances) in zip(self.agents, shares, strict=False):
            if agent.action.sizes:
                own = np.arange(sum(team.sizes))[team.offered[slot]]
                outputs[agent.probabilities_name()] = chances[:, own.tolist()]
        return outputs


def guarded_index(index: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """The indices [batch, ...] of variables with these sizes, or a failure if any is out of range.

    Unchecked, -1 would pass for the last choice, and one too many for the next variable's first. A graph has no way to
    raise but a lookup past a table's end.
    """
    is_outside = (index < 0) | (index >= _constant(np.reshape(sizes, index.shape[1:]), index))
    return index + index.new_zeros(1).index_select(0, is_outside.flatten().long()).view_as(index)


def _narrowed(dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if np.dtype(dtype).kind == "f" else dtype)


def _constant(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.tensor(values.tolist(), dtype=like.dtype, device=like.device)


def _unless_absent(value: Tensor, alive: Tensor) -> Tensor:
    return cleared(value, ~alive.view(*alive.shape, *[1] * (value.ndim - alive.ndim)))


def _flattened(value: Tensor, entry: Entry) -> Iterator[Tensor]:
    value = value.reshape(value.shape[0], -1)
    if entry.sizes:
        yield from (F.one_hot(value[:, index], size) for index, size in enumerate(entry.sizes))
    else:
        yield value


def _widened(mask: Tensor, legal: np.ndarray, agent: Agent, alive: Tensor) -> Tensor:
    """An agent's own mask [batch, its choices] in the team's layout. It forbids only what it has a flag for."""
    # An agent's own choices are the first legal ones. What follows pads the variables that it lacks.
    rank = np.maximum(legal.cumsum() - 1, 0)
    is_own = legal & (rank < agent.action.mask_size)
    own = mask[:, np.where(is_own, rank, 0).tolist()]
    return own | ~(_constant(is_own, alive) & alive[:, None])
