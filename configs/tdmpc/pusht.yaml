# A small TD-MPC on PushT's keypoints, offline and then online. Needs the pusht extra, and --data.demonstrations.
monitor: val/score
model:
  class_path: TDMPC
  init_args:
    lr: 1e-3
    gamma: 0.97
    batch_size: 128
    replay_ratio: 0.25
    round_steps: 8
    horizon: 3
    latent_size: 48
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
  env: pusht
  num_envs: 8
  offline_steps: 4000
  total_steps: 1e4
  normalize_observations: true
  num_eval_envs: 25
  val_every: 0
  val_episodes: 25
  test_episodes: 50
  info_metrics: {score: max, success: max}
