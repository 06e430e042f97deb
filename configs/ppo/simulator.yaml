# PPO as robot simulators' users run it, for 4,096 envs. Name yours with --data.env. Never run to its end.
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    adaptive_kl: 0.01
    rollout_steps: 24
    epochs: 5
    num_minibatches: 4
    entropy_coef: 0.01
    value_coef: 1.0
    value_clip_range: 0.2
    normalize_advantages: rollout
    max_grad_norm: 1.0
    clip_gradients_apart: true
    random_first_lengths: true
    activation: elu
    orthogonal_init: false
    hidden_sizes: [512, 256, 128]
data:
  num_envs: 4096
  total_steps: 1.5e8
  normalize_observations: unclipped
  normalize_rewards: false
