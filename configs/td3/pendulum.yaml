# TD3 on Pendulum-v1.
model:
  class_path: TD3
  init_args:
    gamma: 0.98
    hidden_sizes: [128, 128]
    batch_size: 128
    warmup_steps: 2000
data:
  env: Pendulum-v1
  total_steps: 2e4
