# PPO on CartPole-v1: solves it in under a minute.
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    lr_schedule: linear
    clip_range_schedule: linear
    gamma: 0.98
    gae_lambda: 0.8
    rollout_steps: 32
    batch_size: 256
    epochs: 20
data:
  env: CartPole-v1
  num_envs: 8
  total_steps: 65536
