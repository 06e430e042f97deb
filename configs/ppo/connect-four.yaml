# Self-play on PettingZoo's Connect Four, until it beats uniform play from both seats. Needs the multiagent extra.
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    gamma: 0.95
    encoder: mlp
    activation: relu
    hidden_sizes: [128, 128]
    entropy_coef: 0.05
    rollout_steps: 64
    num_minibatches: 8
    epochs: 4
data:
  env: pettingzoo.classic.connect_four_v3:env
  num_envs: 64
  total_steps: 900_000
  val_episodes: 128
  test_episodes: 1000
