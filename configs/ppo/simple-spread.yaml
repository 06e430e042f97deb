# MAPPO on MPE's simple_spread. Needs the multiagent extra.
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.9
    gae_lambda: 0.8
    entropy_coef: 0.01
    rollout_steps: 100
    batch_size: 600
    epochs: 8
    central_critic: true
data:
  env: mpe2.simple_spread_v4:parallel_env
  num_envs: 16
  total_steps: 2e5
  normalize_observations: true
  normalize_rewards: true
  val_episodes: 32
