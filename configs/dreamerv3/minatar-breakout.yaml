# A small DreamerV3 on MinAtar Breakout's grid. Needs the minatar extra.
model:
  class_path: DreamerV3
  init_args:
    size: tiny
    recurrent_size: 256
    hidden_sizes: [128, 128]
    num_classes: 8
    lr: 1e-3
    lr_warmup_updates: 100
    gamma: 0.99
    batch_size: 16
    sequence_length: 16
    replay_ratio: 0.0625
    round_steps: 16
    warmup_steps: 2000
data:
  env: MinAtar/Breakout-v1
  num_envs: 16
  total_steps: 4e4
  eval_max_steps: 2000
