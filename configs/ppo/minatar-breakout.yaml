# PPO on MinAtar Breakout, from its 10×10×4 grid. Needs the minatar extra.
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    lr_schedule: linear
    entropy_coef: 0.01
    rollout_steps: 64
    batch_size: 512
    epochs: 3
    channels: [16]
    image_features: 128
data:
  env: MinAtar/Breakout-v1
  num_envs: 32
  total_steps: 5e5
  eval_max_steps: 5000
