# PPO on Atari (Pong unless --data.env says otherwise). Needs the atari extra. Never run to its end.
model:
  class_path: PPO
  init_args:
    lr: 2.5e-4
    lr_schedule: linear
    clip_range: 0.1
    clip_range_schedule: linear
    entropy_coef: 0.01
    rollout_steps: 128
    batch_size: 256
    epochs: 4
data:
  env: ALE/Pong-v5
  atari: true
  num_envs: 8
  total_steps: 1e7
  val_every: 2.5e5
  test_episodes: 30
