# Weighted QMIX on the matrix game whose best payoff, 8, is surrounded by its worst. Needs the multiagent extra.
model:
  class_path: WQMIX
  init_args:
    lr: 3e-3
    optimizer: adam
    batch_size: 128
    replay_ratio: 0.25
    round_steps: 16
    warmup_steps: 128
    target_update_every: 64
    star_size: 64
    epsilon_end: 1.0
data:
  env: matrix-game
  num_envs: 16
  total_steps: 6400
  val_episodes: 1
  test_episodes: 1
