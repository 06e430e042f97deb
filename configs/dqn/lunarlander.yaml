# DQN on LunarLander-v3. Needs the box2d extra.
model:
  class_path: DQN
  init_args:
    lr: 1e-3
    lr_schedule: linear
    batch_size: 128
    hidden_sizes: [128, 128]
    warmup_steps: 1000
    round_steps: 16
    replay_ratio: 0.5
    target_update_every: 400
    epsilon_fraction: 0.12
    n_step: 5
    gamma: 0.995
    double: true
    dueling: true
data:
  env: LunarLander-v3
  num_envs: 4
  total_steps: 1e5
  val_episodes: 10
  buffer:
    class_path: ReplayBuffer
    init_args:
      capacity: 5e4
