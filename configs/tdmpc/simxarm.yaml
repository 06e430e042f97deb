# A small TD-MPC on the xArm's states, offline and then online. Needs the simxarm extra, and --data.demonstrations.
monitor: val/success
model:
  class_path: TDMPC
  init_args:
    lr: 1e-3
    batch_size: 128
    replay_ratio: 0.5
    round_steps: 4
    horizon: 3
    latent_size: 32
    hidden_sizes: [128, 128]
    encoder_size: 128
    num_critics: 3
    predict_termination: false
    tau: 0.01
    iterations: 3
    num_samples: 64
    num_policy_samples: 16
    num_elites: 8
data:
  env: simxarm
  num_envs: 4
  offline_steps: 4000
  total_steps: 8000
  normalize_observations: true
  num_eval_envs: 10
  val_every: 2000
  val_episodes: 20
  test_episodes: 50
