# Three predators and their prey, each side with its own network and its own rewards. Needs the multiagent extra.
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    gamma: 0.95
    entropy_coef: 0.02
    rollout_steps: 50
    num_minibatches: 4
    epochs: 4
data:
  env: mpe2.simple_tag_v4:parallel_env
  game:
    sides: [adversary, agent]
  num_envs: 16
  total_steps: 200_000
  val_episodes: 32
  test_episodes: 500
