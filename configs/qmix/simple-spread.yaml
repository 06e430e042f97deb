# QMIX on MPE's simple_spread. Needs the multiagent extra.
model:
  class_path: QMIX
  init_args:
    lr: 1e-3
    optimizer: adam
    gamma: 0.9
    round_steps: 48
    target_update_every: 2000
    td_lambda: 0.6
    epsilon_fraction: 0.2
data:
  env: mpe2.simple_spread_v4:parallel_env
  num_envs: 8
  total_steps: 2e5
  normalize_rewards: true
  val_episodes: 32
