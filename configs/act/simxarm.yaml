# A small ACT on the xArm's states. Needs the simxarm extra, and --data.demonstrations.
monitor: val/success
model:
  class_path: ACT
  init_args:
    lr: 1e-3
    lr_schedule: cosine
    lr_warmup_steps: 200
    batch_size: 64
    horizon: 4
    n_action_steps: 1
    token_size: 64
    num_heads: 4
    hidden_sizes: [128]
    dropout: 0
    encoder_layers: 2
    posterior_layers: 1
data:
  env: simxarm
  total_steps: 5000
  num_eval_envs: 10
  val_every: 2500
  val_episodes: 20
  test_episodes: 50
