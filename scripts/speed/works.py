"""What every library is asked to do."""

from dataclasses import dataclass

TURNS = 10


@dataclass(frozen=True)
class Work:
    """Whatever it does not name is Stable-Baselines3's default, which is ours too.

    Attributes:
        round_steps: Steps per env between updates.
        rounds: The run's length.
        warm_rounds: Those before the clock starts, which take in the warm-up and any compiling.
        updates: Epochs for PPO, and otherwise updates in a round.
        is_vector: The envs step as one array, in Gymnasium's native vector env.
    """

    title: str
    algorithm: str
    env: str
    num_envs: int
    round_steps: int
    rounds: int
    warm_rounds: int
    batch_size: int
    updates: int
    lr: float
    width: int = 64
    cores: int = 1
    is_vector: bool = False

    @property
    def steps_per_round(self) -> int:
        return self.num_envs * self.round_steps

    @property
    def total_steps(self) -> int:
        return self.steps_per_round * self.rounds

    @property
    def marks(self) -> list[int]:
        """The rounds whose start ends a turn: the first, the first warm one, and so on evenly up to the last."""
        timed = self.rounds - 1 - self.warm_rounds
        return sorted({0, *(self.warm_rounds + timed * turn // TURNS for turn in range(TURNS + 1))})

    @property
    def is_atari(self) -> bool:
        return self.env.startswith("ALE/")


WORKS = {
    "a2c": Work("A2C CartPole, 8 × 5", "a2c", "CartPole-v1", 8, 5, 2500, 100, 40, 1, 7e-4),
    "ppo": Work("PPO CartPole, 8 × 32", "ppo", "CartPole-v1", 8, 32, 160, 10, 256, 20, 1e-3),
    "ppo-long": Work("PPO CartPole, 1 × 2048", "ppo", "CartPole-v1", 1, 2048, 9, 1, 64, 10, 3e-4),
    "ppo-vector": Work("PPO CartPole, 512 × 32", "ppo", "CartPole-v1", 512, 32, 17, 2, 4096, 4, 1e-3, is_vector=True),
    "dqn": Work("DQN CartPole, 1 env", "dqn", "CartPole-v1", 1, 4, 5000, 300, 64, 1, 1e-3),
    "dqn-4": Work("DQN CartPole, 4 envs", "dqn", "CartPole-v1", 4, 1, 5000, 300, 64, 1, 1e-3),
    "sac-small": Work("SAC Pendulum, 64 × 64", "sac", "Pendulum-v1", 1, 1, 2420, 120, 100, 1, 3e-4),
    "sac": Work("SAC Pendulum, 256 × 256", "sac", "Pendulum-v1", 1, 1, 720, 120, 256, 1, 3e-4, width=256),
    "td3": Work("TD3 Pendulum", "td3", "Pendulum-v1", 1, 1, 420, 120, 256, 1, 1e-3, width=256),
    "tqc": Work("TQC Pendulum", "tqc", "Pendulum-v1", 1, 1, 240, 120, 256, 1, 3e-4, width=256),
    "halfcheetah": Work("PPO HalfCheetah, 8 × 256", "ppo", "HalfCheetah-v5", 8, 256, 7, 1, 64, 10, 3e-4, cores=2),
    "pong": Work("PPO Pong, 8 × 128", "ppo", "ALE/Pong-v5", 8, 128, 6, 1, 256, 4, 2.5e-4, cores=2),
}
WARMUP_STEPS = 100
DQN_TARGET_UPDATE_STEPS = 500
TD3_NOISE = 0.1
BUFFER_CAPACITY = 100_000
