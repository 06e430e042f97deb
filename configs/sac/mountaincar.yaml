# SAC with state-dependent exploration on MountainCarContinuous-v0, with the settings of RL Baselines3 Zoo.
model:
  class_path: SAC
  init_args:
    sde_period: 32
    initial_std: 0.0255
    hidden_sizes: [64, 64]
    entropy_coef: 0.1
    gamma: 0.9999
    tau: 0.01
    batch_size: 512
    round_steps: 32
    warmup_steps: 0
data:
  env: MountainCarContinuous-v0
  total_steps: 5e4
  val_episodes: 3
  normalize_observations: false
  normalize_rewards: false
