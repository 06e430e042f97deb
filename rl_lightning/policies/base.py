"""The one object that acts: while collecting, evaluating and deployed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.envs.base import check_arrival
from rl_lightning.envs.images import with_resized
from rl_lightning.envs.masks import given_mask
from rl_lightning.envs.observations import Columns
from rl_lightning.envs.setup import EnvSetup
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError, EnvError, NonFiniteError
from rl_lightning.networks.distributions import Categoricals, masked
from rl_lightning.networks.encoders import Tensors
from rl_lightning.policies.agents import AgentView
from rl_lightning.policies.noise import NoiseSource, noise_column
from rl_lightning.policies.normalizers import ObservationNormalizer
from rl_lightning.policies.reward_scaling import RewardUnit

_FRAMES = "frames."


class Policy(nn.Module):
    """Raw observations in, valid actions out. A subclass writes `decide`, and `memory_shapes` if it remembers.

    Memory is explicit: a dict of tensors with one row per env, cleared for just the envs whose episode starts.
    """

    # Whether a run may act through a replay in NumPy.
    may_replay: bool = True

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        if not isinstance(spaces, Spaces):
            raise ConfigError(f"A policy takes Spaces.of(observation_space, action_space), not {spaces!r:.80}.")
        self.spaces = spaces
        self.normalizer = ObservationNormalizer(spaces)
        self.reward_unit = RewardUnit()
        self.agents = None if spaces.team is None else AgentView(spaces)
        self.like = nn.Buffer(torch.zeros(()), persistent=False)
        self.env_setup = EnvSetup()
        # The frames that a stack starts with, by column, if not copies of the first. Only a converted policy has any.
        self.padding: Tensors = {}
        self._own_memory: Tensors | None = None
        self._own_noise: Columns = {}

    @property
    def draws_noise(self) -> bool:
        """Whether even its best actions take noise, which an episode's seed then chooses."""
        return any(isinstance(module, NoiseSource) for module in self.modules())

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        """What `decide` carries from step to step, per env. It is zero when an episode starts."""
        return {}

    def decide(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        """Return action vectors [env, size] and the new memory.

        `observation` holds the stacked and normalised columns [env, ...], `first`, and any `action_mask`.
        With several agents, they and the actions have an agent axis after the env's; see `AgentView`.
        """
        raise NotImplementedError

    def reset(self, seed: int | None = None) -> None:
        """Forget the past. Call it at the start of each episode. `seed` chooses the noise of diffusion and planning."""
        self._own_memory = None
        self._own_noise = noise_column([seed]) if seed is not None and self.draws_noise else {}

    def act(self, observation: Any, action_mask: Any = None, deterministic: bool = True) -> Any:
        """The action for one raw observation, ready for `env.step`.

        Args:
            observation: As the env returned it. An `action_mask` entry in it is used. For a team, a dict with
                each playing agent's own, or a tuple; the actions and any masks are then by agent too.
            action_mask: The legal choices, if the env gives them elsewhere.
            deterministic: Take the best action, rather than explore as in training.
        """
        team = self.spaces.team
        with torch.inference_mode(), acting(self.modules()):
            action, self._own_memory = self(*self._read(observation, action_mask), deterministic)
        decoded = self.spaces.action.decode(action.float().cpu().numpy())[0]
        return team.split(decoded, team.by_agent(observation)) if team else decoded

    def _read(self, observation: Any, action_mask: Any = None) -> tuple[Tensors, Tensors]:
        """One raw observation as a batch of one, and the memory that goes with it."""
        spaces, team = self.spaces, self.spaces.team
        is_answer = isinstance(observation, tuple) and len(observation) in (2, 5) and isinstance(observation[-1], dict)
        columns = spaces.observation.allocate(1)
        try:
            if team:
                playing = team.by_agent(observation)
                given = {} if action_mask is None else team.by_agent(action_mask)
                masks = {agent: given.get(agent, given_mask(seen, {})) for agent, seen in playing.items()}
                observation, action_mask = team.join(playing, masks), None
            if spaces.image_size:
                observation = with_resized(observation, spaces.observation.entries, spaces.image_size)
            mask = given_mask(observation, {}) if action_mask is None else action_mask
            spaces.observation.write(columns, 0, observation)
            if mask is not None and spaces.action.sizes:
                columns["action_mask"] = spaces.action.flatten_mask(mask)[None]
            check_arrival(spaces, columns, None)
        except (EnvError, NonFiniteError) as error:
            hint = (
                " If this is all that reset() or step() returned, info and all, pass just the observation." * is_answer
            )
            raise ConfigError(f"Cannot act: {str(error).removeprefix('Env 0: ')}.{hint}") from None
        columns |= self._own_noise | {"first": np.array([self._own_memory is None])}
        return self.as_tensors(columns), self.initial_memory(1) if self._own_memory is None else self._own_memory

    def initial_memory(self, count: int) -> Tensors:
        memory = {name: self.like.new_zeros(count, *shape) for name, shape in self.memory_shapes().items()}
        if self.spaces.frame_stack > 1:
            for name, frame in self.as_tensors(self.spaces.observation.allocate(count)).items():
                memory[_FRAMES + name] = torch.stack([frame] * (self.spaces.frame_stack - 1), 1)
        return memory

    def forward(self, observation: Tensors, memory: Tensors, deterministic: bool) -> tuple[Tensor, Tensors]:
        """One step for a batch of envs, from raw columns [env, ...] that include `first`."""
        if self.spaces.masked and "action_mask" not in observation:
            raise ConfigError(
                "This policy was trained with action masks, and would choose illegal actions without one. "
                "Pass action_mask to act(), or evaluate on an env that gives masks."
            )
        observation, own, frames = self._recall(observation, memory)
        action, own = self.decide(self.prepare(observation), own, deterministic)
        return action if self.agents is None else self.agents.join_actions(action), own | frames

    def _recall(self, observation: Tensors, memory: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        """The stacked observation, the memory that is `decide`'s own, and the frames to keep."""
        observation, own, frames = dict(observation), {}, {}
        for name, past in memory.items():
            first = observation["first"].view(-1, *[1] * (past.ndim - 1))
            if name.startswith(_FRAMES):
                column = name.removeprefix(_FRAMES)
                frame = observation[column].unsqueeze(1)
                start = self.padding[column].to(frame) if self.padding else frame
                # ONNX Runtime has no `Where` for booleans.
                is_bool = frame.dtype == torch.bool
                past = (first & start) | (~first & past) if is_bool else torch.where(first, start, past)
                observation[column] = torch.cat([past, frame], 1)
                frames[name] = observation[column][:, 1:]
            else:
                own[name] = past.masked_fill(first, 0)
        return observation, own, frames

    def prepare(self, columns: Tensors, for_training: bool = False) -> Tensors:
        """Stacked columns as networks take them: normalised, and by agent if there are several."""
        columns = self.normalizer.forward(columns)
        return columns if self.agents is None else self.agents.forward(columns, for_training)

    def prepare_batch(self, columns: Columns | Tensors) -> Tensors:
        """Stored columns as a loss takes them."""
        batch, unit = self.prepare(self.as_tensors(columns), for_training=True), self.reward_unit.unit
        return batch if unit == 1 or "reward" not in batch else batch | {"reward": batch["reward"] / unit}

    def wander(self, observation: Tensors, memory: Tensors) -> tuple[Tensor, Tensors]:
        """As `forward`, but the actions are random. The memory keeps up."""
        _, memory = self.forward(observation, memory, deterministic=False)
        return self.random_action(observation), memory

    def random_action(self, observation: Tensors) -> Tensor:
        """Uniform over the legal choices and the bounded ranges: [env, size]."""
        actions, count = self.spaces.action, len(observation["first"])
        values = 2 * torch.rand(count, actions.num_continuous, device=self.like.device, dtype=self.like.dtype) - 1
        if not actions.sizes:
            return values
        logits = self.like.new_zeros(count, actions.mask_size)
        if self.agents is not None:
            logits = masked(logits, self.agents.legal.flatten())
        return torch.cat([Categoricals(logits, actions.sizes, observation.get("action_mask")).sample(), values], -1)

    def as_tensors(self, columns: Columns | Tensors) -> Tensors:
        """Columns on the policy's device, with floats in its precision."""
        like, tensors = self.like, {}
        for name, column in columns.items():
            tensor = torch.from_numpy(column) if isinstance(column, np.ndarray) else column
            dtype = like.dtype if tensor.dtype.is_floating_point else tensor.dtype
            # Even a `to` that changes nothing costs more than these comparisons.
            is_ready = tensor.dtype is dtype and tensor.is_cpu and like.is_cpu
            tensors[name] = tensor if is_ready else tensor.to(like.device, dtype)
        return tensors


@contextmanager
def acting(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Switch dropout and batch statistics off, and leave a layer that the user froze as it was."""
    training = [vars(module) for module in modules if module.training]
    # `Module.train` costs as much per call as a whole step of a small policy.
    for attributes in training:
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in training:
            attributes["training"] = True
