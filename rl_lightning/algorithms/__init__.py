"""One LightningModule per algorithm, their base class and the update mechanism."""

# By public path, so that saved configs do not depend on which file a class lives in.
ALGORITHMS = {
    "a2c": "rl_lightning.A2C",
    "diffusion": "rl_lightning.DiffusionPolicy",
    "dqn": "rl_lightning.DQN",
    "dreamerv3": "rl_lightning.DreamerV3",
    "ppo": "rl_lightning.PPO",
    "qmix": "rl_lightning.QMIX",
    "sac": "rl_lightning.SAC",
    "tdmpc": "rl_lightning.TDMPC",
    "tdmpc2": "rl_lightning.TDMPC2",
    "wqmix": "rl_lightning.WQMIX",
}
