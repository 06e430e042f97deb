# Self-play on Kuhn poker, to an exploitability below 0.05. Needs the openspiel extra.
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    gamma: 1.0
    rollout_steps: 64
    num_minibatches: 4
    epochs: 4
data:
  env: openspiel/kuhn_poker
  num_envs: 32
  total_steps: 1_000_000
