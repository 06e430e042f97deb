"""Add the checkpoints that tests/frozen lacks for the current format. Existing ones are never rewritten."""

import json
import shlex
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning import cli, load_policy
from rl_lightning.runtime.checkpoint import FORMAT

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "frozen" / f"format{FORMAT}"
COMMON = (
    "--model.hidden_sizes [4] --model.lr 0.02 --data.num_envs 2 --data.total_steps 128 --trainer.max_steps 64 "
    "--data.val_every 64 --data.val_episodes 1 --trainer.accelerator cpu"
)
REPLAY = "--model.warmup_steps 16 --model.batch_size 8"
HUNT = "--data.env predator-prey --data.env_kwargs '{size: 3, predators: 2, prey: 1, sight: 0, max_steps: 5}'"
TEAM = f"{REPLAY} --model.round_steps 4 --model.replay_ratio 0.25 --model.mixer_size 2 {HUNT}"
# The tests make this link too.
SHOWN = "--data.env Pendulum-v1 --data.demonstrations recorded/pendulum-v0"
PLANS = (
    f"{REPLAY} --model.horizon 2 --model.iterations 1 --model.num_samples 4 --model.num_policy_samples 2 "
    "--model.num_elites 2 --model.latent_size 8 --model.encoder_size 4 --model.num_critics 2 --data.buffer.capacity 50"
)
DREAMS = (
    f"--model dreamerv3 {REPLAY} --model.replay_ratio 0.5 --model.sequence_length 4 --model.horizon 2 "
    "--model.recurrent_size 8 --model.num_latents 2 --model.num_classes 2 --model.bins 21 "
    "--model.lr_warmup_updates 0 --data.buffer.capacity 50"
)
RUNS = {
    "a2c": "--model a2c --model.rollout_steps 4 --data.env Pendulum-v1 --data.normalize_rewards true "
    "--data.normalize_observations true",
    "ppo": "--model ppo --model.rollout_steps 16 --model.recurrent true --model.recurrent_size 4 "
    "--data.env Pendulum-v1 --data.frame_stack 2",
    "dqn": f"--model dqn {REPLAY} --model.dueling true --model.n_step 2 --data.env CartPole-v1 --data.frame_stack 2 "
    "--data.buffer PrioritizedReplayBuffer --data.buffer.capacity 50",
    "dqn-reservoir": f"--model dqn {REPLAY} --data.env Acrobot-v1 --data.buffer ReservoirReplayBuffer "
    "--data.buffer.capacity 50",
    "sac": f"--model sac {REPLAY} --data.env Pendulum-v1 --data.buffer.capacity 50",
    "sac-hindsight": f"--model sac {REPLAY} --model.sde_period 3 --data.env FetchReach-v4 --data.buffer "
    "HindsightReplayBuffer --data.buffer.capacity 50 --data.env_kwargs.max_episode_steps 7",
    "sac-discrete": f"--model sac {REPLAY} --data.env CartPole-v1 --data.buffer.capacity 50",
    "td3": f"--model td3 {REPLAY} --model.noise_type ou --data.env Pendulum-v1 --data.buffer.capacity 50",
    "ddpg": f"--model ddpg {REPLAY} --data.env Pendulum-v1 --data.buffer.capacity 50",
    "tqc": f"--model tqc {REPLAY} --model.num_quantiles 3 --data.env Pendulum-v1 --data.buffer.capacity 50",
    "xqc": f"--model xqc {REPLAY} --model.critic_hidden_sizes [2] --data.env Pendulum-v1 --data.buffer.capacity 50",
    "mappo": f"--model ppo --model.rollout_steps 16 --model.central_critic true {HUNT}",
    "qmix": f"--model qmix {TEAM}",
    "wqmix": f"--model wqmix --model.star_size 4 {TEAM}",
    "ppo-game": "--model ppo --model.rollout_steps 8 --model.recurrent true --model.recurrent_size 2 "
    "--model.reference_every 3 --data.env openspiel/kuhn_poker --data.frame_stack 2 "
    "--data.game '{sides: [player_0, player_1], pool_size: 1, pool_every: 32, pool_share: 0.5}'",
    "act": f"--model act {SHOWN} --model.horizon 4 --model.temporal_ensembling true --model.token_size 4 "
    "--model.num_heads 2 --model.encoder_layers 1 --model.posterior_layers 1 --model.latent_size 2 --model.lr 1e-3",
    "diffusion": f"--model diffusion {SHOWN} --model.batch_size 8 --model.horizon 4 --model.n_action_steps 3 "
    "--model.level_size 4 --model.noise_levels 4 --model.prediction velocity --model.lr_warmup_steps 0",
    "bc": "--model bc --model.batch_size 8 --data.demonstrations recorded/pendulum-v0 --data.eval_env Pendulum-v1",
    "iql": f"--model iql --model.batch_size 8 {SHOWN} --data.offline_steps 16 --data.buffer.capacity 50",
    "distillation": "--model distillation --model.teacher recorded/../frozen/format2/ppo.ckpt --model.rollout_steps 8 "
    "--data.env Pendulum-v1",
    "dreamerv3": f"{DREAMS} --data.env Pendulum-v1",
    "dreamerv3-pixels": f"{DREAMS} --model.channel_multiplier 1 --data.env pusht "
    "--data.env_kwargs '{obs_type: pixels, observation_width: 6, observation_height: 6, max_steps: 10}'",
    "tdmpc": f"--model tdmpc {PLANS} {SHOWN} --data.offline_steps 16",
    "tdmpc2": f"--model tdmpc2 {PLANS} --model.bins 5 --data.env Pendulum-v1",
}


def freeze(name: str, arguments: str) -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("recorded").symlink_to(FOLDER.parent.parent / "recorded")
        cli.main(shlex.split(f"fit {arguments} {COMMON} --run_dir run"))
        shutil.copy("run/last.ckpt", FOLDER / f"{name}.ckpt")
    policy = load_policy(FOLDER / f"{name}.ckpt")
    rng = np.random.default_rng(0)

    def observe() -> Any:
        if (team := policy.spaces.team) and policy.spaces.takes_turns:
            return {str(rng.choice(team.agents)): {"observation": rng.integers(2, size=11), "action_mask": [1, 1]}}
        if team:
            return {agent: {"observation": rng.integers(2, size=3), "action_mask": [1] * 6} for agent in team.agents}
        if (space := policy.spaces.observation.space).shape is None:
            return {key: rng.integers(256, size=entry.shape) for key, entry in space.items()}
        return rng.normal(size=space.shape).round(2)

    def step() -> dict[str, Any]:
        seen = {"observation": (observation := observe())}
        if policy.spaces.sides:
            seen["probabilities"] = np.nansum(policy.probabilities_of(observation), 0)
        return seen | {"action": policy.act(observation, deterministic=True)}

    steps = [step() for _ in range(8)]
    (FOLDER / f"{name}.json").write_text(json.dumps(steps, default=lambda array: array.tolist()) + "\n")


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, arguments in RUNS.items():
        if not (FOLDER / f"{name}.ckpt").exists():
            freeze(name, arguments)
