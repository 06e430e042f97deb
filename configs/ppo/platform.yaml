# PPO on Platform-v0, whose action is a choice of move and that move's argument. Needs the platform extra.
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    lr_schedule: linear
    entropy_coef: 0.01
    rollout_steps: 64
    batch_size: 128
    initial_std: 0.6
data:
  env: Platform-v0
  num_envs: 8
  total_steps: 4e4
  normalize_observations: true
