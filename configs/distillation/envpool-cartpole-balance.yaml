# A recurrent student that sees no velocities. Give --model.teacher a checkpoint of ppo/envpool-cartpole-balance.
model:
  class_path: Distillation
  init_args:
    lr: 3e-3
    lr_schedule: linear
    epochs: 2
    activation: elu
    recurrent: true
    recurrent_size: 32
    actor_observations: [position]
data:
  env: envpool/CartpoleBalance-v1
  # A fall ends no episode here, so in long ones a young student would see little but a swinging pole.
  env_kwargs: {max_episode_steps: 100}
  eval_env_kwargs: {max_episode_steps: 1000}
  num_envs: 32
  total_steps: 2e5
  normalize_observations: unclipped
  normalize_rewards: false
  val_every: 2.5e4
  val_episodes: 8
