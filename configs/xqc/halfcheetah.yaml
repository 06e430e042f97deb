# XQC on HalfCheetah-v5, at a size for one CPU core. Needs the mujoco extra.
model:
  class_path: XQC
  init_args:
    lr: 2e-3
    lr_schedule: linear
    hidden_sizes: [128, 128]
    critic_hidden_sizes: [128, 128, 128]
    batch_size: 128
    replay_ratio: 1
    actor_delay: 2
    tau: 0.01
    bound_returns: false
    warmup_steps: 2000
data:
  env: HalfCheetah-v5
  total_steps: 5e4
  val_episodes: 3
