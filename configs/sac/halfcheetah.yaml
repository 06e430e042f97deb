# SAC on HalfCheetah-v5, for 100,000 steps. Needs the mujoco extra.
model:
  class_path: SAC
  init_args:
    lr: 1e-3
    warmup_steps: 5000
    initial_entropy_coef: 0.2
data:
  env: HalfCheetah-v5
  total_steps: 1e5
  val_episodes: 3
