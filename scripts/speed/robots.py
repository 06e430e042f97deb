"""PPO on a simulator, by us or by rsl_rl, in a process of its own: `python -m speed.robots LIBRARY WORK SEED`."""

import sys
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from speed.idle import Idle
from speed.turns import end_turn

ROLLOUT_STEPS, WARM_ROUNDS, TURNS = 24, 2, 5


@dataclass(frozen=True)
class Robot:
    """On the CPU, `task` is EnvPool's. On a GPU it is only a title, since the env is `Idle`."""

    task: str
    num_envs: int
    widths: list[int]
    rounds_per_turn: int
    device: str = "cpu"
    compile: bool | str = "auto"

    @property
    def rounds(self) -> int:
        """The last turn ends as one more begins."""
        return WARM_ROUNDS + TURNS * self.rounds_per_turn + 1

    @property
    def timed_steps(self) -> int:
        return TURNS * self.rounds_per_turn * ROLLOUT_STEPS * self.num_envs


ROBOTS = {
    "cartpole": Robot("CartpoleBalance-v1", 32, [64] * 2, 12),
    "halfcheetah": Robot("HalfCheetah-v5", 256, [128] * 3, 1),
    "go1": Robot("Go1JoystickFlatTerrain-v1", 32, [128] * 3, 3),
    "idle": Robot("Idle", 4096, [512, 256, 128], 6, "cuda"),
    "idle-compiled": Robot("Idle, with ours compiled", 4096, [512, 256, 128], 6, "cuda", compile=True),
}


def make_pool(work: Robot, seed: int) -> Any:
    if work.device == "cuda":
        return Idle(work.num_envs, work.device)
    import envpool

    return envpool.make_gymnasium(work.task, num_envs=work.num_envs, num_threads=1, seed=seed)


def timed_pool(work: Robot, seed: int) -> Any:
    """Its class ends the turns, and so does any pool that is made anew from it."""
    pool = make_pool(work, seed)
    step, steps = type(pool).step, count()
    marks = {ROLLOUT_STEPS * (WARM_ROUNDS + turn * work.rounds_per_turn) for turn in range(TURNS + 1)}

    def timed_step(self: Any, actions: Any) -> Any:
        if next(steps) in marks:
            if work.device == "cuda":
                # Or the GPU would go on with this turn's work while the clock is stopped.
                torch.cuda.synchronize()
            end_turn()
        return step(self, actions)

    type(pool).step = timed_step
    return pool


def recipe(widths: list[int], compile: bool | str = "auto") -> Any:
    import rl_lightning as rl
    from rl_lightning.cli.presets import find_config
    from rl_lightning.cli.yaml_io import read_config

    arguments = read_config(find_config("ppo/simulator"), "The preset").plain()["model"]["init_args"]
    return rl.PPO(**arguments | {"hidden_sizes": widths, "compile": compile})


def ours(work: Robot, seed: int) -> None:
    import lightning as L

    import rl_lightning as rl

    L.seed_everything(seed)
    steps = work.rounds * ROLLOUT_STEPS * work.num_envs
    data = rl.EnvDataModule(
        lambda: timed_pool(work, seed), total_steps=steps, val_every=0, normalize_observations="unclipped"
    )
    trainer: Any = rl.make_trainer(accelerator=work.device, devices=1)
    # MLflow would be imported by a thread during the first seconds of training.
    trainer.logger.store.connect()
    trainer.fit(recipe(work.widths, work.compile), data)


class ForRslRl:
    """Resets ended envs within the step, and counts steps itself so that random first lengths apply."""

    device, cfg = "cpu", None

    def __init__(self, pool: Any) -> None:
        self._pool, self.num_envs, self.num_actions = pool, pool.num_envs, pool.action_space.shape[0]
        self.max_episode_length = pool.config["max_episode_steps"]
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        self._seen = self._groups(pool.reset()[0])

    @staticmethod
    def _groups(observation: Any) -> dict[str, torch.Tensor]:
        groups = observation if isinstance(observation, dict) else {"all": observation}
        return {key: torch.tensor(value, dtype=torch.float32) for key, value in groups.items()}

    def get_observations(self) -> Any:
        from tensordict import TensorDict

        return TensorDict(self._seen, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, _, _ = self._pool.step(actions.numpy().astype(self._pool.action_space.dtype))
        self._seen, terminated = self._groups(observation), torch.from_numpy(terminated)
        done = terminated | (self.episode_length_buf.add_(1) >= self.max_episode_length)
        if done.any():
            observation, info = self._pool.reset(np.flatnonzero(done).astype(np.int32))
            for key, rows in self._groups(observation).items():
                self._seen[key][info["env_id"]] = rows
            self.episode_length_buf[done] = 0
        return self.get_observations(), torch.from_numpy(reward), done.long(), {"time_outs": done & ~terminated}


class IdleForRslRl:
    cfg = None

    def __init__(self, env: Idle) -> None:
        self._env, self.num_envs, self.device = env, env.num_envs, env.device
        self.max_episode_length, self.episode_length_buf = env.max_episode_length, env.episode_length_buf
        self.num_actions, self._seen = env.single_action_space.shape[0], env.reset()[0]

    def get_observations(self) -> Any:
        from tensordict import TensorDict

        return TensorDict({"all": self._seen}, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[Any, Any, Any, dict[str, Any]]:
        self._env.episode_length_buf = self.episode_length_buf
        self._seen, reward, terminated, truncated, info = self._env.step(actions)
        extras = {"time_outs": truncated, "log": info["log"]}
        return self.get_observations(), reward, (terminated | truncated).long(), extras


def rsl_rl(work: Robot, seed: int) -> None:
    """It logs and saves nothing, where we do both."""
    from rsl_rl.runners import OnPolicyRunner

    torch.manual_seed(seed)
    env = (IdleForRslRl if work.device == "cuda" else ForRslRl)(timed_pool(work, seed))
    keys = list(env.get_observations().keys())
    network = {"class_name": "MLPModel", "hidden_dims": work.widths, "obs_normalization": True}
    settings = {
        "num_steps_per_env": ROLLOUT_STEPS,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["state"], "critic": ["privileged_state"]}
        if "state" in keys
        else {"actor": keys, "critic": keys},
        "algorithm": {"class_name": "PPO"},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
    OnPolicyRunner(env, settings, device=work.device).learn(work.rounds, init_at_random_ep_len=True)


if __name__ == "__main__":
    library, name, seed = sys.argv[1:]
    {"ours": ours, "rsl_rl": rsl_rl}[library](ROBOTS[name], int(seed))
