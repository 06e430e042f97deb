# A tiny DreamerV3 on the DeepMind Control Suite's cartpole-balance, from states. Needs the dmc extra.
model:
  class_path: DreamerV3
  init_args:
    size: tiny
    lr: 1e-3
    lr_warmup_updates: 100
    gamma: 0.99
    batch_size: 16
    sequence_length: 16
    bins: 63
    replay_ratio: 0.15
    round_steps: 20
    warmup_steps: 2000
data:
  env: dm_control/cartpole-balance-v0
  action_repeat: 2
  num_envs: 4
  total_steps: 5e4
  num_eval_envs: 10
