"""Replay buffers. They need no Trainer, and every off-policy algorithm is fed from one."""

from rl_lightning.data.buffers.hindsight import HindsightReplayBuffer
from rl_lightning.data.buffers.prioritized import PrioritizedReplayBuffer
from rl_lightning.data.buffers.replay import ReplayBuffer
from rl_lightning.data.buffers.reservoir import ReservoirReplayBuffer

__all__ = ["HindsightReplayBuffer", "PrioritizedReplayBuffer", "ReplayBuffer", "ReservoirReplayBuffer"]
