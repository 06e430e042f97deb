"""Policies that predict several actions at once."""

from typing import Any

import torch
from torch import Tensor

from rl_lightning import checks
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.base import Policy, acting

_QUEUE = ("chunk", "queued")


def pick(values: Tensor, places: Tensor) -> Tensor:
    """Each env's entries [env, n, ...] at `places` [env, n]. `take_along_dim` would fix an export's batch size."""
    return values[torch.arange(places.shape[0], device=places.device)[:, None], places]


class ChunkPolicy(Policy):
    """Predicts `n_action_steps` actions, and hands them out one by one. A subclass writes `predict`.

    Each env has its own queue, which is cleared when its episode starts. A subclass that remembers more adds to
    `super().memory_shapes()`.
    """

    def __init__(self, spaces: Spaces, n_action_steps: int) -> None:
        super().__init__(spaces)
        if spaces.team or spaces.masked:
            raise ConfigError("Action chunks are for one agent with no action masks, which they could not foresee.")
        self.n_action_steps = checks.count("n_action_steps", n_action_steps)

    def predict(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        """Return action vectors [env, n_action_steps, size] and the new memory, for the envs whose queue is empty.

        `observation` is as in `Policy.decide`. A choice goes by its index, and a bounded value spans -1 to 1.
        """
        raise NotImplementedError

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"chunk": (self.n_action_steps, self.spaces.action.size), "queued": ()}

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        is_empty = memory["queued"] == 0
        if torch.compiler.is_exporting():
            # An exported graph has one path: it predicts for every env, and keeps what the empty ones need.
            new = self._refill(observation, memory, deterministic)
            memory = memory | {
                name: torch.where(is_empty.view(-1, *[1] * (value.ndim - 1)), value, memory[name])
                for name, value in new.items()
            }
        elif len(empty := is_empty.nonzero()[:, 0]):
            seen, own = ({name: value[empty] for name, value in each.items()} for each in (observation, memory))
            new = self._refill(seen, own, deterministic)
            memory = memory | {name: memory[name].index_copy(0, empty, value) for name, value in new.items()}
        place = (self.n_action_steps - memory["queued"]).long()
        action = pick(memory["chunk"], place[:, None])[:, 0]
        return action, memory | {"queued": memory["queued"] - 1}

    def _refill(self, observation: Tensors, memory: Tensors, deterministic: bool) -> Tensors:
        own = {name: value for name, value in memory.items() if name not in _QUEUE}
        match self.predict(observation, own, deterministic):
            case Tensor() as chunk, dict() as kept if kept.keys() <= own.keys():
                own = kept
            case _:
                raise ConfigError("predict must return `chunk, memory`: a tensor, and what memory_shapes names.")
        if chunk.shape != (wanted := memory["chunk"].shape):
            raise ConfigError(f"{type(self).__name__}.predict must return {list(wanted)}, not {list(chunk.shape)}.")
        new = own | {"chunk": chunk, "queued": torch.full_like(memory["queued"], self.n_action_steps)}
        return {name: value.to(self.like) for name, value in new.items()}

    def wander(self, observation: Tensors, memory: Tensors) -> tuple[Tensor, Tensors]:
        _, own, frames = self._recall(observation, memory)
        return self.random_action(observation), own | frames | {"queued": torch.zeros_like(own["queued"])}

    def act_chunk(self, observation: Any, deterministic: bool = True) -> Any:
        """Predict afresh, and return the whole chunk: a sequence of actions, each ready for the robot.

        If the policy sees several frames, show it the observations between two calls with `observe`.
        """
        self._empty_queue()
        self.act(observation, deterministic=deterministic)
        self._empty_queue()
        assert self._own_memory is not None
        return self.spaces.action.decode(self._own_memory["chunk"][0].float().cpu().numpy())

    def observe(self, observation: Any) -> None:
        """Add a raw observation to the history, and predict nothing."""
        with torch.inference_mode(), acting(self.modules()):
            _, own, frames = self._recall(*self._read(observation))
        self._own_memory = own | frames

    def _empty_queue(self) -> None:
        if self._own_memory is not None:
            self._own_memory["queued"] = self.like.new_zeros(1)
