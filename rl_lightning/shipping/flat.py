"""A policy as a pure function between named tensors, which is the form that other runtimes take."""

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
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy

MEMORY, NEXT_MEMORY = "memory.", "next_memory."
_STARTED = "started"


class Agent(NamedTuple):
    """One agent of a team, or the only one. `suffix` follows `observation`, `action` or `action_mask` in its names."""

    suffix: str
    observation: ObservationCodec
    action: ActionCodec

    def observation_name(self, entry: Entry) -> str:
        return trees.dotted(f"observation{self.suffix}", entry.path)

    def action_names(self) -> list[str]:
        return [trees.dotted(f"action{self.suffix}", path) for path, _ in trees.leaves(self.action.space)]


class FlatPolicy(nn.Module):
    """What `Policy.act` does with its best actions, for a batch. docs/shipping.md lists the inputs and outputs."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.spaces = policy, policy.spaces
        if team := self.spaces.team:
            self.agents = [*map(Agent, [f".{name}" for name in team.agents], team.observed, team.actions)]
        else:
            self.agents = [Agent("", self.spaces.actor.observation, self.spaces.env_action)]
        named = (
            (agent.observation_name(e), e, slot)
            for slot, agent in enumerate(self.agents)
            for e in agent.observation.entries
        )
        # With the agent's slot.
        self.text_inputs = {name: slot for name, entry, slot in named if entry.kind == "text"}

    def with_vectors(self, inputs: Columns) -> Columns:
        """`forward` takes each text as its vector, since a graph can hold no tokenizer."""
        vectors = {}
        for name, slot in self.text_inputs.items():
            vectors[name] = np.zeros((len(inputs[name]), TEXT_FEATURES), np.float32)
            for row in np.flatnonzero(inputs["alive"][:, slot]) if "alive" in inputs else range(len(inputs[name])):
                vectors[name][row] = self.policy.texts.vector(inputs[name][row])
        return inputs | vectors

    def blank_inputs(self, count: int) -> Columns:
        """Every input in order, with its shape and dtype. The memory is that of an episode's start."""
        inputs = {}
        for agent in self.agents:
            for entry in agent.observation.entries:
                lowest = entry.start if entry.sizes else 0
                inputs[agent.observation_name(entry)] = np.full((count, *entry.shape), lowest, _narrowed(entry.dtype))
        inputs |= {name: np.full(count, min(self.policy.texts.known or [""]), object) for name in self.text_inputs}
        for agent in self.agents:
            if self.spaces.masked and agent.action.sizes:
                inputs[f"action_mask{agent.suffix}"] = np.ones((count, agent.action.mask_size), bool)
        if self.spaces.team:
            inputs["alive"] = np.ones((count, len(self.agents)), bool)
        memory = {name: value.cpu().numpy() for name, value in self.policy.deployed_memory(count).items()}
        memory |= {_STARTED: np.zeros(count, bool)} if memory else {}
        return inputs | {MEMORY + name: value.astype(_narrowed(value.dtype)) for name, value in memory.items()}

    def forward(self, inputs: Tensors) -> Tensors:
        inputs = self.policy.as_tensors(inputs)
        memory = {name.removeprefix(MEMORY): value for name, value in inputs.items() if name.startswith(MEMORY)}
        columns = self._join(inputs) if self.spaces.team else self._read(self.agents[0], inputs)
        like = next(iter(columns.values()))
        columns["first"] = ~memory.pop(_STARTED, like.new_zeros(like.shape[0], dtype=torch.bool))
        action, kept = self.policy(columns, memory, deterministic=True)
        outputs: Tensors = {}
        for agent, vector in zip(self.agents, self._split(self.policy.for_env(action, columns)), strict=True):
            outputs |= dict(
                zip(agent.action_names(), TensorActions(agent.action, vector.device).leaves(vector), strict=True)
            )
        outputs |= {NEXT_MEMORY + name: kept[name] for name in memory}
        return outputs | ({NEXT_MEMORY + _STARTED: torch.ones_like(columns["first"])} if memory else {})

    @staticmethod
    def _read(agent: Agent, inputs: Tensors) -> Tensors:
        columns = {}
        for entry in agent.observation.entries:
            value = inputs[agent.observation_name(entry)]
            columns[entry.name] = value if entry.start is None else value - _constant(entry.start, value)
        mask = inputs.get(f"action_mask{agent.suffix}")
        return columns if mask is None else columns | {"action_mask": mask}

    def _join(self, inputs: Tensors) -> Tensors:
        """As `Team.join` does."""
        team, alive = self.spaces.team, inputs["alive"]
        assert team is not None
        seen, masks = [], []
        for slot, agent in enumerate(self.agents):
            columns = self._read(agent, inputs)
            # Whatever is given for an agent that is not playing, it must not be taken for an index.
            columns |= {
                entry.name: _unless_absent(columns[entry.name], alive[:, slot]) for entry in agent.observation.entries
            }
            masks.append(_widened(columns.pop("action_mask", None), team.legal[slot], agent, alive[:, slot]))
            if not team.is_alike:
                parts = [part for entry in agent.observation.entries for part in _flattened(columns[entry.name], entry)]
                flat = torch.cat([part.to(self.policy.like) for part in parts], 1)
                columns = {"observation": F.pad(flat, (0, team.own.entries[0].shape[0] - flat.shape[1]))}
            seen.append(columns)
        joint = {"observation.alive": alive}
        for entry in team.own.entries:
            stacked = torch.stack([columns[entry.name] for columns in seen], 1)
            joint[f"observation.{team.key(entry)}"] = _unless_absent(stacked, alive)
        if team.state_size:
            joint["observation.global_state"] = self.policy.like.new_zeros(alive.shape[0], team.state_size)
        return joint | ({"action_mask": torch.cat(masks, 1)} if self.spaces.masked else {})

    def _split(self, action: Tensor) -> list[Tensor]:
        """Each agent's own action vectors [batch, size]."""
        if (team := self.spaces.team) is None:
            return [action]
        choices, vectors = len(team.sizes), []
        for slot, agent in enumerate(self.agents):
            start, values = slot * choices, len(team) * choices + slot * team.num_continuous
            own = action[:, start : start + len(agent.action.sizes)]
            vectors.append(torch.cat([own, action[:, values : values + agent.action.num_continuous]], 1))
        return vectors


def _narrowed(dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if np.dtype(dtype).kind == "f" else dtype)


def _constant(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.tensor(values.tolist(), dtype=like.dtype, device=like.device)


def _unless_absent(value: Tensor, alive: Tensor) -> Tensor:
    return value.masked_fill(~alive.view(*alive.shape, *[1] * (value.ndim - alive.ndim)), 0)


def _flattened(value: Tensor, entry: Entry) -> Iterator[Tensor]:
    value = value.reshape(value.shape[0], -1)
    if entry.sizes:
        yield from (F.one_hot(value[:, index], size) for index, size in enumerate(entry.sizes))
    else:
        yield value


def _widened(mask: Tensor | None, legal: np.ndarray, agent: Agent, alive: Tensor) -> Tensor:
    """An agent's own mask [batch, its choices] in the team's layout."""
    everything = _constant(legal, alive).expand(alive.shape[0], -1)
    if mask is None:
        return everything
    # An agent's own choices are the first legal ones. What follows pads the variables that it lacks.
    rank = np.maximum(legal.cumsum() - 1, 0)
    is_own = legal & (rank < agent.action.mask_size)
    own = mask[:, np.where(is_own, rank, 0).tolist()]
    return everything & (own | ~(_constant(is_own, alive) & alive[:, None]))
