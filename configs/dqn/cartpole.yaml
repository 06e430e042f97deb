# DQN on CartPole-v1.
model:
  class_path: DQN
  init_args:
    lr: 2.3e-3
    lr_schedule: linear
    batch_size: 64
    hidden_sizes: [128, 128]
    warmup_steps: 1000
    round_steps: 256
    replay_ratio: 0.5
    target_update_every: 256
    epsilon_end: 0.04
    epsilon_fraction: 0.16
    n_step: 3
    double: true
data:
  env: CartPole-v1
  num_envs: 4
  total_steps: 49920
  buffer:
    class_path: ReplayBuffer
    init_args:
      capacity: 1e5
