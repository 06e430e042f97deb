# Weighted QMIX on predator-prey with a penalty for hunting alone. Needs the multiagent extra.
model:
  class_path: WQMIX
  init_args:
    lr: 1e-3
    optimizer: adam
    batch_size: 4
    replay_ratio: 0.0025
    round_steps: 400
    warmup_steps: 6400
    target_update_every: 1e4
    star_size: 128
data:
  env: predator-prey
  num_envs: 16
  total_steps: 1e6
  val_every: 5e4
  val_episodes: 16
  buffer:
    class_path: ReplayBuffer
    init_args:
      capacity: 1e6
      storage_unit: episodes
