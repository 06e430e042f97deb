# Self-play on OpenSpiel's tic-tac-toe. Needs the openspiel extra.
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    gamma: 1.0
    entropy_coef: 0.2
    rollout_steps: 64
    num_minibatches: 4
    epochs: 4
data:
  env: openspiel/tic_tac_toe
  num_envs: 32
  total_steps: 1_000_000
  val_episodes: 96
  test_episodes: 1000
