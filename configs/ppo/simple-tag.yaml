# Three predators and their prey, each side with its own network and its own rewards. Needs the multiagent extra.
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    gamma: 0.95
    gae_lambda: 0.8
    entropy_coef: 0.01
    reference_every: 10
    rollout_steps: 50
    num_minibatches: 4
    epochs: 8
data:
  env: mpe2.simple_tag_v4:parallel_env
  game:
    sides: [adversary, agent]
    pool_size: 3
    pool_share: 0.7
  normalize_observations: true
  normalize_rewards: true
  num_envs: 16
  total_steps: 180_000
  val_every: 45_000
  val_episodes: 64
  test_episodes: 400
