# Recurrent PPO on POPGym's RepeatPreviousEasy, which asks for an earlier observation. Needs the popgym extra.
model:
  class_path: PPO
  init_args:
    lr: 3e-3
    lr_schedule: linear
    gamma: 0.5
    recurrent: true
    share_encoder: true
    hidden_sizes: [32]
    rollout_steps: 64
    batch_size: 256
    epochs: 4
data:
  env: popgym-RepeatPreviousEasy-v0
  num_envs: 16
  total_steps: 1e5
  normalize_rewards: true
