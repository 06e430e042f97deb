# XQC on HalfCheetah-v5, at the paper's size and budget, for a GPU. Needs the mujoco extra.
model:
  class_path: XQC
  init_args:
    gamma: 0.995
    bound_returns: false
    lr_schedule: linear
data:
  env: HalfCheetah-v5
  total_steps: 1e6
