"""A game's policy: an ordinary one for each side, which plays each of that side's seats by itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.envs.observations import Columns
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.networks.distributions import ActionDistribution, Categoricals, Gaussian
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Appraisal, Policy, choose
from rl_lightning.policies.games.draws import NOISE, NoiseStreams, drawn
from rl_lightning.policies.games.side import Side
from rl_lightning.policies.normalizers import ObservationNormalizer
from rl_lightning.tracing import traceable

# In the memory: 1 for the agents that are within a trajectory of their own.
STARTED = "seated"


@traceable
class Lineup(Policy):
    """An agent's memory, stacked frames included, moves on only when that agent decides.

    The memory of side i is named `i.NAME`, and is [env, the side's seats, ...].

    Args:
        spaces: The game's.
        make: Makes a policy for one agent with a side's spaces.

    Attributes:
        noise_shape: Of one env's `normal_noise`, which replaces the global generator where an observation has it.
    """

    sides: Any
    tells_chances = True

    def __init__(self, spaces: Spaces, make: Callable[[Spaces], Policy]) -> None:
        super().__init__(spaces)
        assert spaces.team is not None
        assert spaces.team.rules is not None
        self._team, self._takes_turns = spaces.team, spaces.team.rules.takes_turns
        # Each side has its own.
        self.normalizer = ObservationNormalizer(replace(spaces, normalize_observations=False))
        self.sides = nn.ModuleList(Side(spaces, name, make) for name in spaces.sides)
        self.exploration_memory = tuple(
            f"{index}.{name}" for index, side in enumerate(self.sides) for name in side.policy.exploration_memory
        )
        order = np.argsort([seat for side in self.sides for seat in side.seats])
        self._is_in_order = bool((np.diff(order) == 1).all())
        self.order = nn.Buffer(torch.from_numpy(order), persistent=False)
        self._remembers = any(side.policy.initial_memory(1) for side in self.sides)
        self.noise_shape = (*(() if self._takes_turns else spaces.agent_axes), spaces.agent.action.size)
        self.reset()

    def reset(self, seed: int | Sequence[int] | None = None) -> None:
        super().reset(seed)
        self._streams = None if seed is None else NoiseStreams(np.ravel(seed).tolist(), self.noise_shape)
        # [env, agents]: who has been asked for a move in each env's episode.
        self._asked: Tensor | None = None

    @property
    def unlearned_seats(self) -> list[int]:
        learned = set().union(*(side.learned for side in self.sides))
        return [seat for seat in range(len(self._team)) if learned and seat not in learned]

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(value.shape[1:]) for name, value in self.initial_memory(1).items()}

    def initial_memory(self, count: int) -> Tensors:
        memory = {
            f"{index}.{name}": value.unflatten(0, (count, -1))
            for index, side in enumerate(self.sides)
            for name, value in side.policy.initial_memory(count * len(side.seats)).items()
        }
        return memory | ({STARTED: self.like.new_zeros(count, len(self._team))} if memory else {})

    def prepare(self, columns: Tensors, for_training: bool = False) -> Tensors:
        return columns

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        actions, kept, alive = [], {}, observation["observation.alive"]
        noise = None if deterministic else observation.get(NOISE)
        for index, side in enumerate(self.sides):
            seen, own = self._share(index, observation, memory)
            action, moved = side.policy.forward(seen, own, deterministic or noise is not None)
            actions.append(side.widened(action))
            for name, value in moved.items():
                moves = side.pick(alive).view(-1, *[1] * (value.ndim - 1))
                kept[f"{index}.{name}"] = choose(moves, value, own[name]).unflatten(0, (-1, len(side.seats)))
        if self._remembers:
            started = alive.to(self.like.dtype)
            # In a parallel env, an agent that comes back starts anew.
            kept[STARTED] = torch.maximum(started, memory[STARTED]) if self._takes_turns else started
        if noise is None:
            return self._by_agent(actions), kept
        return self.draw(self.appraise(observation, memory).distribution, noise), kept

    def draw(self, distribution: ActionDistribution, noise: Tensor) -> Tensor:
        """Action vectors [env, agents, size], from what `appraise` gave and noise [env, *noise_shape]."""
        return drawn(distribution, noise[:, None] if self._takes_turns else noise)

    def _share(self, index: int, joint: Tensors, memory: Tensors) -> tuple[Tensors, Tensors]:
        """A side's raw columns and its memory: [env × its seats, ...]."""
        side, prefix = self.sides[index], f"{index}."
        slots = {name: joint[name] for name in side.slot_columns}
        if "action_mask" in joint:
            slots["action_mask"] = joint["action_mask"].unflatten(-1, (len(self._team), -1))
        alive = joint["observation.alive"]
        slots["first"] = memory[STARTED] == 0 if self._remembers else alive
        slots["observation.agent"] = side.places.expand(alive.shape)
        own = {
            name.removeprefix(prefix): each.flatten(0, 1) for name, each in memory.items() if name.startswith(prefix)
        }
        return side.read({name: side.pick(column) for name, column in slots.items()}), own

    def _by_agent(self, parts: Sequence[Tensor]) -> Tensor:
        """Each side's [env × its seats, ...] to [env, agents, ...]."""
        shaped = [part.unflatten(0, (-1, len(side.seats))) for part, side in zip(parts, self.sides, strict=True)]
        joined = shaped[0] if len(shaped) == 1 else torch.cat(shaped, 1)
        return joined if self._is_in_order else joined.index_select(1, self.order)

    def appraise(self, observation: Tensors, memory: Tensors) -> Appraisal:
        team, logits, gaussians, values = self._team, [], [], []
        for index, side in enumerate(self.sides):
            seen, own, _ = side.policy.recall(*self._share(index, observation, memory))
            distribution, value, _ = side.policy.appraise(side.policy.prepare(seen), own)
            assert value is not None
            blank = value.new_zeros(value.shape[0], 0)
            # A variable that the side lacks has one certain choice.
            variables = [*(distribution.discrete.logits if distribution.discrete else ())]
            variables += [value.new_zeros(value.shape[0], 1)] * (len(team.sizes) - len(variables))
            padded = [_padded(each, size, -torch.inf) for each, size in zip(variables, team.sizes, strict=True)]
            logits.append(torch.cat([blank, *padded], -1))
            flat = distribution.continuous.flat().chunk(2, -1) if distribution.continuous else (blank, blank)
            gaussians.append(torch.stack([_padded(each, team.num_continuous, 0) for each in flat], 1))
            values.append(value)
        joined = self._by_agent(logits)
        discrete = Categoricals(joined, team.sizes, joined > torch.finfo(joined.dtype).min) if team.sizes else None
        continuous = Gaussian(*self._by_agent(gaussians).unbind(2)) if team.num_continuous else None
        return Appraisal(ActionDistribution(discrete, continuous), self._by_agent(values))

    def _with_memory(self, columns: Columns, first: Any = None) -> tuple[Tensors, Tensors]:
        self.require_learned(np.flatnonzero(columns["observation.alive"].any(0)).tolist())
        return super()._with_memory(columns, first)

    def _act(self, observation: Tensors, memory: Tensors, deterministic: bool | None) -> np.ndarray:
        if self._remembers and not self._takes_turns:
            self._refuse_turns(observation, memory[STARTED] > 0)
        if self._streams:
            observation = observation | self.as_tensors({NOISE: self._streams.draw(len(observation["first"]))})
        return super()._act(observation, memory, deterministic)

    def _refuse_turns(self, observation: Tensors, latest: Tensor) -> None:
        """Agents that are asked in turn would each seem to leave, and so lose their memory at every step."""
        alive, goes_on = observation["observation.alive"], ~observation["first"][:, None]
        asked = goes_on & (False if self._asked is None else self._asked)
        if ((alive & asked).any(1) & latest.any(1) & ~(alive & latest).any(1)).any():
            raise ConfigError(
                "This policy remembers, and its agents learned to move at once. Give act all their observations "
                "together, as the parallel env returns them."
            )
        self._asked = asked | alive


def _padded(values: Tensor, size: int, filling: float) -> Tensor:
    return F.pad(values, (0, size - values.shape[-1]), value=filling)
