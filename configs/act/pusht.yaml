# A small ACT on PushT's keypoints. Needs the pusht extra, and --data.demonstrations.
monitor: val/score
model:
  class_path: ACT
  init_args:
    lr: 1e-3
    lr_schedule: cosine
    lr_warmup_steps: 200
    batch_size: 64
    n_obs_steps: 2
    horizon: 16
    n_action_steps: 8
    token_size: 96
    hidden_sizes: [256]
    dropout: 0
    encoder_layers: 2
    posterior_layers: 1
    action_origin: agent_pos
    relative_observations: [environment_state]
    frame_differences: true
data:
  env: pusht
  env_kwargs: {stop_on_success: true}
  total_steps: 12000
  num_eval_envs: 50
  val_every: 0
  val_episodes: 50
  test_episodes: 200
  info_metrics: {score: max}
