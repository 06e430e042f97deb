# PPO on Acrobot-v1.
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    lr_schedule: linear
    gae_lambda: 0.94
    rollout_steps: 256
    batch_size: 256
    epochs: 4
data:
  env: Acrobot-v1
  num_envs: 16
  total_steps: 1e6
  normalize_observations: true
  normalize_rewards: true
