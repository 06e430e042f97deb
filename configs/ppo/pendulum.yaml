# PPO on Pendulum-v1.
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.93
    rollout_steps: 256
    batch_size: 256
    initial_std: 0.6
data:
  env: Pendulum-v1
  num_envs: 8
  total_steps: 98304
  normalize_observations: true
  normalize_rewards: true
