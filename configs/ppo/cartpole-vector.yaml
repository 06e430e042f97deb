# PPO on 512 CartPoles that step as one array, with a small network and large batches.
model:
  class_path: PPO
  init_args:
    lr: 5e-3
    lr_schedule: linear
    gamma: 0.98
    gae_lambda: 0.8
    hidden_sizes: [32, 32]
    activation: relu
    rollout_steps: 16
    batch_size: 2048
    epochs: 2
data:
  env: CartPole-v1
  native_vector: true
  num_envs: 512
  total_steps: 2e6
  val_every: 5e5
  val_episodes: 50
