"""One side of a game: its seats, its policy, and how its own spaces lie within the joint ones."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.envs.observations import Entry
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy
from rl_lightning.tracing import traceable


@traceable
class Side(nn.Module):
    """The joint columns pad every agent to the widest. A side's policy gets its own shapes back.

    Attributes:
        slot_columns: The joint columns that hold what the agents observe.
        learned: The seats that it has learned from.
        places: [agents]: each agent's place within this side, which the policy observes.
    """

    places: Tensor
    indices: Tensor
    choices: Tensor
    legal: Tensor

    def __init__(self, spaces: Spaces, name: str, make: Callable[[Spaces], Policy]) -> None:
        super().__init__()
        assert spaces.team is not None
        self.name, self.seats = name, spaces.sides[name]
        self.learned: set[int] = set()
        self._whole, self._own = whole, own = spaces.team, spaces.team.part(self.seats)
        self.policy = make(spaces.of_side(own))
        self.slot_columns = [f"observation.{whole.key(entry)}" for entry in whole.own.entries]
        self._is_one_run = self.seats[-1] - self.seats[0] == len(self.seats) - 1
        self._is_padded = not own.legal.all()
        places = np.zeros(len(whole), np.int64)
        places[list(self.seats)] = range(len(self.seats))
        starts = np.cumsum([0, *whole.sizes])
        choices = [start + choice for start, size in zip(starts, own.sizes, strict=False) for choice in range(size)]
        # A slice can be replayed in NumPy.
        self._choices_lead = choices == list(range(len(choices)))
        tables = {"places": places, "indices": self.seats, "choices": choices, "legal": own.legal}
        for key, table in tables.items():
            self.register_buffer(key, torch.tensor(np.array(table, bool if key == "legal" else int)), persistent=False)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([seat in self.learned for seat in self.seats])

    def set_extra_state(self, state: Tensor) -> None:
        self.learned = {seat for seat, is_learned in zip(self.seats, state.tolist(), strict=True) if is_learned}

    def pick(self, column: Tensor) -> Tensor:
        """[env, agents, ...] to [env × seats, ...]."""
        first, last = self.seats[0], self.seats[-1]
        return (column[:, first : last + 1] if self._is_one_run else column.index_select(1, self.indices)).flatten(0, 1)

    def read(self, slots: Tensors) -> Tensors:
        """Columns [..., *one slot's shape], with `observation.agent`, as the side's policy takes them.

        They stay on their device, which for a rollout's is the CPU wherever the policy is.
        """
        columns, whole, own = dict(slots), self._whole, self._own
        if not whole.is_alike:
            flat, start = columns.pop("observation.own"), 0
            for entry in own.own.entries:
                size = sum(entry.sizes) or math.prod(entry.shape)
                columns[f"observation.{own.key(entry)}"] = _unflattened(flat[..., start : start + size], entry)
                start += size
        if (mask := columns.pop("action_mask", None)) is not None and own.sizes:
            if self._choices_lead:
                columns["action_mask"] = mask[..., : sum(own.sizes)]
            else:
                columns["action_mask"] = mask.index_select(-1, self.choices.to(mask.device))
        elif self._is_padded:
            agent = columns["observation.agent"]
            columns["action_mask"] = self.legal.to(agent.device)[agent]
        if (action := columns.get("action")) is not None:
            values = action[..., len(whole.sizes) :][..., : own.num_continuous]
            columns["action"] = torch.cat([action[..., : len(own.sizes)], values], -1)
        return columns

    def widened(self, action: Tensor) -> Tensor:
        """The policy's action vectors [rows, size], as a slot holds them."""
        whole, own, choices = self._whole, self._own, len(self._own.sizes)
        if (choices, own.num_continuous) == (len(whole.sizes), whole.num_continuous):
            return action
        gaps = len(whole.sizes) - choices, whole.num_continuous - own.num_continuous
        middle, end = (action.new_zeros(action.shape[0], gap) for gap in gaps)
        return torch.cat([action[:, :choices], middle, action[:, choices:], end], -1)


def _unflattened(flat: Tensor, entry: Entry) -> Tensor:
    """Undoes `Team.join` for agents that observe unlike spaces."""
    if entry.sizes:
        flat = torch.stack([part.argmax(-1) for part in flat.split(list(entry.sizes), -1)], -1)
    shaped = flat.reshape((*flat.shape[:-1], *entry.shape))
    return shaped if entry.dtype.kind == "f" else shaped.to(getattr(torch, entry.dtype.name))
