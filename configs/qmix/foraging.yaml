# QMIX on level-based foraging, 2s-8x8-2p-2f-coop. Needs the multiagent extra.
model:
  class_path: QMIX
  init_args:
    lr: 1e-3
    optimizer: adam
    replay_ratio: 0.01
    round_steps: 96
    warmup_steps: 3200
    gamma: 0.9
    target_update_every: 2000
    td_lambda: 0.6
    epsilon_fraction: 0.2
data:
  env: Foraging-2s-8x8-2p-2f-coop-v3
  num_envs: 16
  total_steps: 6e5
  normalize_rewards: true
  val_every: 4e4
  val_episodes: 32
