# The simulators' recipe on EnvPool's CartpoleBalance-v1. Needs the envpool extra.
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
    hidden_sizes: [64, 64]
data:
  env: envpool/CartpoleBalance-v1
  num_envs: 32
  total_steps: 2e5
  normalize_observations: unclipped
  normalize_rewards: false
  val_every: 2.5e4
  val_episodes: 8
