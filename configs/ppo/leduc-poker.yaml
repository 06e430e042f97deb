# Self-play on Leduc poker, to an exploitability below 0.5. Needs the openspiel extra.
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    gamma: 1.0
    rollout_steps: 128
    num_minibatches: 4
    epochs: 4
data:
  env: openspiel/leduc_poker
  num_envs: 32
  total_steps: 2_000_000
