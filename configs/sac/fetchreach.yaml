# SAC with hindsight replay on FetchReach-v4. Needs the robotics extra.
model:
  class_path: SAC
  init_args:
    lr: 1e-3
    gamma: 0.95
    hidden_sizes: [64, 64]
    warmup_steps: 1000
data:
  env: FetchReach-v4
  total_steps: 2e4
  normalize_observations: true
  buffer:
    class_path: HindsightReplayBuffer
