# SAC on CartPole-v1, whose action is Discrete.
model:
  class_path: SAC
  init_args:
    lr: 2e-3
    lr_schedule: linear
    hidden_sizes: [64, 64]
    batch_size: 128
    warmup_steps: 1000
    round_steps: 16
    replay_ratio: 0.125
    tau: 0.03
    n_step: 3
    initial_entropy_coef: 0.1
    target_entropy_scale: 0.15
data:
  env: CartPole-v1
  num_envs: 8
  total_steps: 1e5
  val_episodes: 20
  normalize_observations: true
  buffer: {class_path: ReplayBuffer, init_args: {capacity: 20000}}
