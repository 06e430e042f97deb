# DQN with quantiles on MinAtar Breakout, from its 10×10×4 grid. Needs the minatar extra.
model:
  class_path: DQN
  init_args:
    num_quantiles: 10
    lr: 2e-3
    lr_schedule: linear
    batch_size: 128
    channels: [16]
    image_features: 64
    warmup_steps: 5000
    round_steps: 64
    replay_ratio: 0.025
    target_update_every: 4000
    epsilon_fraction: 0.2
    n_step: 3
data:
  env: MinAtar/Breakout-v1
  num_envs: 32
  total_steps: 5e5
  eval_max_steps: 5000
  buffer:
    class_path: ReplayBuffer
    init_args:
      capacity: 1e5
