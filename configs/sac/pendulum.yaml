# SAC on Pendulum-v1.
model:
  class_path: SAC
  init_args:
    lr: 1e-3
    hidden_sizes: [128, 128]
    batch_size: 128
data:
  env: Pendulum-v1
  total_steps: 1.5e4
