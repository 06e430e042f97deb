# PPO on LunarLander-v3. Needs the box2d extra.
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    lr_schedule: linear
    gamma: 0.999
    gae_lambda: 0.98
    entropy_coef: 0.01
    rollout_steps: 256
    batch_size: 256
    epochs: 6
data:
  env: LunarLander-v3
  num_envs: 16
  total_steps: 7e5
  normalize_observations: true
  normalize_rewards: true
