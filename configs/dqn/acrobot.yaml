# DQN on Acrobot-v1.
model:
  class_path: DQN
  init_args:
    lr: 1e-3
    lr_schedule: linear
    batch_size: 128
    hidden_sizes: [128]
    warmup_steps: 1000
    round_steps: 16
    target_update_every: 400
    epsilon_fraction: 0.12
    n_step: 3
    double: true
    dueling: true
data:
  env: Acrobot-v1
  num_envs: 4
  total_steps: 1e5
  val_episodes: 20
  buffer:
    class_path: ReplayBuffer
    init_args:
      capacity: 5e4
