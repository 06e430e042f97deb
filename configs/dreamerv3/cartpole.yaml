# A tiny DreamerV3 on CartPole.
model:
  class_path: DreamerV3
  init_args:
    size: tiny
    lr: 6e-4
    lr_warmup_updates: 100
    gamma: 0.99
    batch_size: 16
    sequence_length: 16
    replay_ratio: 0.1
    round_steps: 16
    warmup_steps: 512
data:
  env: CartPole-v1
  num_envs: 4
  total_steps: 3e4
  num_eval_envs: 10
