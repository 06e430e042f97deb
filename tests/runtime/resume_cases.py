"""The runs that must resume exactly. As a script, it takes each of them up to a given step in this process."""

import sys
from pathlib import Path

import lightning as L

from rl_lightning import HindsightReplayBuffer, PrioritizedReplayBuffer, ReservoirReplayBuffer, make_trainer
from tests.games.probes import UNLIKE_SIDES, Secrets, coin, unlike
from tests.goals import Costly
from tests.probes import Drift, Masked, Recall
from tests.support import RECIPE, RECORDED, SMALL, small, small_data

NORMALISED = {"normalize_observations": True, "normalize_rewards": True}
POOL = {"pool_size": 2, "pool_every": 32, "pool_share": 0.7, "pool_rule": "hardest"}
# These take most of the time, and run apart from the others.
SLOW = {"act", "sac-compiled", "cameras", "curriculum-workers"}
SLOW |= {"ddpg", "tqc", "wqmix", "quantiles", "sde-ppo", "tdmpc", "iql", "xqc", "diffusion", "prefilled"}
SLOW |= {"atari", "dmc", "foraging", "halfcheetah", "lunarlander", "pusht", "simxarm", "spread"}
SLOW |= {"game-sides", "game-scripted", "game-leduc", "bc", "distillation", "td3", "tdmpc2", "discrete-sac", "sde"}
SLOW |= {"reservoir", "native", "qmix"}


class Curriculum(L.Callback):
    """Changes the envs in the middle of episodes, and never again after a stop."""

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step in (16, 64):
            trainer.datamodule.set_attr("wind", trainer.global_step / 100)
        if trainer.global_step in (32, 112):
            trainer.datamodule.call("promote")


def cases():
    """By name: the algorithm, its arguments, and the data's."""
    return {
        **{name: (name, {}, NORMALISED) for name in SMALL},
        "sac-compiled": ("sac", {"compile": True}, {}),
        "cameras": (
            "diffusion",
            {},
            {"env": None, "demonstrations": RECORDED / "lerobot-v3.0-video", "demo_shift": 2, "image_size": [16, 16]},
        ),
        "prefilled": ("sac", {}, {"demonstrations": RECORDED / "pendulum-v0", "demo_prefill": True}),
        "pusht": ("tdmpc2", {"n_action_steps": 2}, {"env": "pusht", "val_every": 0}),
        "simxarm": ("tdmpc", {}, {"env": "simxarm", "val_every": 0}),
        "dmc": ("dreamerv3", {}, {"env": "dm_control/cartpole-balance-v0", "action_repeat": 2, "val_every": 0}),
        "lunarlander": ("ppo", {}, {"env": "LunarLander-v3"}),
        "halfcheetah": ("sac", {}, {"env": "HalfCheetah-v5", "val_every": 0}),
        "atari": (
            "dqn",
            {"channels": [2], "image_features": 4, "batch_size": 2},
            {"env": "ALE/Pong-v5", "atari": True, "val_every": 0, "buffer": PrioritizedReplayBuffer(300)},
        ),
        "curriculum": ("ppo", {}, {"env": Drift}),
        "curriculum-workers": ("ppo", {}, {"env": Drift, "num_env_workers": 2, "val_every": 0}),
        "memory": ("ppo", {"recurrent": True}, {"env": Recall, "frame_stack": 3}),
        "foraging": ("ppo", {"central_critic": True, "recurrent": True}, {"env": "Foraging-5x5-2p-1f-v3"}),
        "spread": ("qmix", {"max_episode_steps": None}, {"env": "mpe2.simple_spread_v4:parallel_env"}),
        "game": (
            "ppo",
            {"recurrent": True, "reference_every": 5},
            NORMALISED | {"env": Secrets, "frame_stack": 2, "game": POOL, "val_every": 0},
        ),
        "game-sides": ("ppo", {"reference_every": 5}, {"env": unlike, "game": POOL | {"sides": UNLIKE_SIDES}}),
        "game-scripted": ("ppo", {}, {"env": Secrets, "game": {"frozen": {"player_0": coin}}, "num_env_workers": 2}),
        "game-leduc": ("ppo", {"reference_every": 5}, {"env": "openspiel/leduc_poker"}),
        "recipe": ("ppo", RECIPE, {"normalize_observations": "unclipped"}),
        "native": ("a2c", {}, {"native_vector": True}),
        "prioritised": ("sac", {"n_step": 2}, {"buffer": PrioritizedReplayBuffer(60), "frame_stack": 2}),
        "hindsight": ("dqn", {}, NORMALISED | {"env": Costly, "buffer": HindsightReplayBuffer(60), "frame_stack": 2}),
        "sde": ("tqc", {"sde_period": 7}, {}),
        "sde-ppo": ("ppo", {"sde_period": 7}, {"env": "Pendulum-v1"}),
        "quantiles": ("dqn", {"num_quantiles": 3}, {}),
        "discrete-sac": ("sac", {"actor_delay": 2}, {"env": Masked}),
        "reservoir": ("dqn", {}, {"buffer": ReservoirReplayBuffer(80)}),
    }


def advance(root, case, max_steps, accelerator="cpu", **trainer_arguments):
    name, model_arguments, data_arguments = cases()[case]
    last = root / case / "last.ckpt"
    # A resumed process must not depend on its own seed.
    L.seed_everything(99 if last.exists() else 0, verbose=False)
    trainer_arguments["callbacks"] = [Curriculum()] if case.startswith("curriculum") else []
    trainer = make_trainer(last.parent, logger=False, max_steps=max_steps, accelerator=accelerator, **trainer_arguments)
    data = small_data(name, **{"total_steps": 200, "val_every": 70, "val_episodes": 1} | data_arguments)
    trainer.fit(small(name, **model_arguments), data, ckpt_path=last if last.exists() else None)
    return last


if __name__ == "__main__":
    for folder, max_steps in (leg.split("=") for leg in sys.argv[2:]):
        for case in cases():
            if (case in SLOW) == (sys.argv[1] == "slow"):
                advance(Path(folder), case, int(max_steps))
