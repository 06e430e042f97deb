# The simulators' recipe on EnvPool's Go1, with a privileged critic. Needs the envpool extra. Too short to walk.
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
    hidden_sizes: [128, 128, 128]
    # Rewards are floored at 0, where a deviation of 1 keeps nearly all of them.
    initial_std: 0.2
data:
  env: envpool/Go1JoystickFlatTerrain-v1
  num_envs: 32
  total_steps: 5e5
  normalize_observations: unclipped
  normalize_rewards: false
  val_episodes: 4
  test_episodes: 32
  num_eval_envs: 4
  info_metrics:
    reward_tracking_lin_vel: mean
