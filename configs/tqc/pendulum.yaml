# TQC on Pendulum-v1.
model:
  class_path: TQC
  init_args:
    lr: 1e-3
    hidden_sizes: [64, 64]
    batch_size: 128
data:
  env: Pendulum-v1
  total_steps: 2e4
