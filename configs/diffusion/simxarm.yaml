# A small Diffusion Policy on the xArm's states. Needs the simxarm extra, and --data.demonstrations.
monitor: val/success
model:
  class_path: DiffusionPolicy
  init_args:
    lr: 2e-3
    lr_warmup_steps: 200
    batch_size: 64
    n_obs_steps: 1
    horizon: 4
    n_action_steps: 1
    max_padding: 3
    hidden_sizes: [32, 64]
    level_size: 32
    kernel_size: 3
    activation: silu
    prediction: velocity
    sampler: ddim
    sampling_steps: 10
    scaling: standard
data:
  env: simxarm
  total_steps: 5000
  num_eval_envs: 10
  val_every: 2500
  val_episodes: 20
  test_episodes: 50
