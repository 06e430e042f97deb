"""What every library is asked to do, and the stopwatch that times them all alike. It needs only Gymnasium."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
from speed.turns import end_turn

RECENT_EPISODES = 10
TURNS = 10


@dataclass(frozen=True)
class Work:
    """Whatever it does not name is Stable-Baselines3's default, which is ours too.

    Attributes:
        round_steps: Steps per env between updates.
        rounds: The run's length.
        warm_rounds: Those before the clock starts, which take in the warm-up and any compiling.
        updates: Epochs for PPO, and otherwise updates in a round.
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

    @property
    def total_steps(self) -> int:
        return self.num_envs * self.round_steps * self.rounds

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
    "dqn": Work("DQN CartPole", "dqn", "CartPole-v1", 1, 4, 5000, 300, 64, 1, 1e-3),
    "sac": Work("SAC Pendulum", "sac", "Pendulum-v1", 1, 1, 3000, 120, 256, 1, 3e-4, width=256),
    "td3": Work("TD3 Pendulum", "td3", "Pendulum-v1", 1, 1, 3000, 120, 256, 1, 1e-3, width=256),
    "tqc": Work("TQC Pendulum", "tqc", "Pendulum-v1", 1, 1, 3000, 120, 256, 1, 3e-4, width=256),
    "halfcheetah": Work("PPO HalfCheetah, 8 × 256", "ppo", "HalfCheetah-v5", 8, 256, 5, 1, 64, 10, 3e-4, cores=2),
    "pong": Work("PPO Pong, 8 × 128", "ppo", "ALE/Pong-v5", 8, 128, 3, 1, 256, 4, 2.5e-4, cores=2),
}
WARMUP_STEPS = 100
DQN_TARGET_UPDATE_STEPS = 500
TD3_NOISE = 0.1
BUFFER_CAPACITY = 100_000


class Stopwatch(gym.Wrapper):
    """Ends a turn at each of the work's marks, and at the last appends its env's latest returns to a file.

    The env that creates the file ends the turns for all, so this works in the worker processes of any library.
    """

    def __init__(self, env: gym.Env, work: Work, path: Path) -> None:
        super().__init__(env)
        self._marks = {rounds * work.round_steps for rounds in work.marks}
        self._path, self._steps, self._leads = path, 0, False
        self._returns = [0.0]

    def step(self, action: Any) -> Any:
        if self._steps in self._marks:
            self._mark()
        self._steps += 1
        result = self.env.step(action)
        self._returns[-1] += result[1]
        if result[2] or result[3]:
            self._returns.append(0.0)
        return result

    def _mark(self) -> None:
        with suppress(FileExistsError):
            self._path.touch(exist_ok=False)
            self._leads = True
        if self._leads:
            end_turn()
        if self._steps == max(self._marks) and (returns := self._returns[-RECENT_EPISODES - 1 : -1]):
            with self._path.open("a") as file:
                print(fmean(returns), file=file)


def make_env(work: Work, path: Path) -> gym.Env:
    if not work.is_atari:
        return Stopwatch(gym.make(work.env, disable_env_checker=True), work, path)
    import ale_py

    gym.register_envs(ale_py)
    env = gym.make(work.env, frameskip=1, disable_env_checker=True)
    return Stopwatch(gym.wrappers.AtariPreprocessing(env), work, path)
