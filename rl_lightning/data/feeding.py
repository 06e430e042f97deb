"""Chooses the feed that suits what an algorithm declared and what the user gave."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from rl_lightning import randomness, room
from rl_lightning.data.buffers import ReplayBuffer
from rl_lightning.data.demonstrations.feeds import MixedFeed, OfflineFeed
from rl_lightning.data.demonstrations.source import Demonstrations
from rl_lightning.data.feeds import Feed, ReplayFeed, RolloutFeed
from rl_lightning.data.games.feed import GameFeed
from rl_lightning.data.layout import Experience, Imitation, Replay, Rollouts
from rl_lightning.data.sizing import feeding_needs, filling_need, within_budget
from rl_lightning.data.training_collector import TrainingCollector
from rl_lightning.envs.games.settings import Game
from rl_lightning.errors import ConfigError
from rl_lightning.policies.base import Policy
from rl_lightning.policies.reward_scaling import RewardNormalizer


@dataclass
class FeedFactory:
    """`EnvDataModule` documents the arguments."""

    total_steps: int
    demonstrations: Demonstrations
    buffer: ReplayBuffer | None
    normalize_rewards: bool | Literal["auto"]
    clip_rewards: bool
    game: Game
    _last_policy: Policy | None = None

    def check(self, algorithm: str, experience: Experience, has_env: bool) -> None:
        collects = has_env and not isinstance(experience, Imitation)
        self.demonstrations.check_use(algorithm, experience, collects, self.total_steps)
        if self.buffer is not None and not (collects and isinstance(experience, Replay)):
            source = "its latest steps" if collects else "demonstrations"
            raise ConfigError(
                f"{algorithm} learns only from {source}, so it cannot use a replay buffer. "
                "Remove the buffer, or choose an off-policy algorithm such as DQN or SAC."
            )

    def make_room(
        self,
        policy: Policy,
        experience: Experience,
        collector: TrainingCollector | None,
        model_needs: Callable[[Experience, int], list[room.Need]],
        device: torch.device,
        local_ranks: int,
    ) -> Experience:
        """The experience within the run's budget. A run that cannot fit is refused, before anything is allocated."""
        num_envs = collector.envs.num_envs if collector else 1
        experience = within_budget(experience, num_envs, self.total_steps) if collector else experience
        needs, own = feeding_needs(policy, experience, num_envs), model_needs(experience, num_envs)
        if collector and isinstance(experience, Replay):
            buffer = experience.default_buffer()
            if self.buffer is not None:
                self.buffer.take_defaults(buffer)
                buffer = self.buffer
            self._place(buffer, collector)
            # A second fit's buffer has its memory already.
            if policy is not self._last_policy:
                needs.append(filling_need(policy, experience, buffer, self.total_steps))
        if device.type == "cuda":
            room.require_cuda_memory(own, device)
        room.require_memory(needs if device.type == "cuda" else needs + own, local_ranks)
        self._last_policy = policy
        return experience

    def make(
        self,
        policy: Policy,
        experience: Experience,
        gamma: Callable[[], float],
        collector: TrainingCollector | None,
        earlier: Feed | None,
        seed: int,
        rank: int,
    ) -> Feed:
        """`collector` is None if there is no env, and `earlier` is the feed of the DataModule's last fit."""
        demos, num_envs = self.demonstrations, collector.envs.num_envs if collector else 1
        mode, limit = self.normalize_rewards, None
        if isinstance(experience, Replay) and experience.normalizes_rewards:
            mode, limit = mode is not False, experience.return_limit
        if mode != "auto" or (collector and collector.scales_rewards):
            policy.reward_unit.fix()
        scales = mode is True and not isinstance(experience, Imitation)
        # In a game, each seat's return is its own.
        streams = num_envs * (sum(map(len, policy.spaces.sides.values())) or 1)
        rewards = RewardNormalizer(streams, gamma, limit) if scales else None
        if rewards and limit and (learned_with := policy.reward_unit.deviation) not in (None, 1):
            rewards.inherited = learned_with
        shared = policy, rewards, self.clip_rewards
        if isinstance(experience, Rollouts):
            assert collector is not None
            if policy.spaces.sides:
                return GameFeed(self.game, self.total_steps, experience, collector, *shared)
            collector.attach(policy, experience.recorded)
            return RolloutFeed(experience, collector, *shared)
        loader = demos.loader(policy, experience, self.clip_rewards, seed, rank) if demos.path else None
        if isinstance(experience, Imitation) or collector is None:
            assert loader is not None
            return OfflineFeed(loader, experience.batch_size, *shared)
        collector.attach(policy, experience.recorded)
        buffer = self._choose_buffer(policy, experience, earlier)
        self._place(buffer, collector)
        replay = experience, buffer, randomness.derive_seed(seed, "buffer", rank), collector, *shared
        return MixedFeed(loader, demos, *replay) if loader else ReplayFeed(*replay)

    @staticmethod
    def _place(buffer: ReplayBuffer, collector: TrainingCollector) -> None:
        device = collector.envs.device
        buffer.env_device = str(device) if device and device.type != "cpu" and not buffer.directory else None

    def _choose_buffer(self, policy: Policy, experience: Replay, earlier: Feed | None) -> ReplayBuffer:
        if self.buffer is None:
            if isinstance(earlier, ReplayFeed) and earlier.policy is policy:
                return earlier.buffer
            # Settled as a given one is, since a resume from the config gives it.
            (buffer := experience.default_buffer()).take_defaults(buffer)
            return buffer
        if self.buffer.num_timesteps and earlier is None:
            raise ConfigError("The buffer already holds rows, and a new run would empty it. Pass an empty one.")
        return self.buffer
