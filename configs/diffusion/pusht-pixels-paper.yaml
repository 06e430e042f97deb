# Diffusion Policy at the paper's size on PushT's images. Needs a GPU, and --data.demonstrations. Never run to its end.
monitor: val/score
model:
  class_path: DiffusionPolicy
  init_args:
    batch_size: 64
    hidden_sizes: [512, 1024, 2048]
    level_size: 128
data:
  env: pusht
  env_kwargs: {obs_type: pixels, stop_on_success: true}
  total_steps: 2e5
  num_eval_envs: 50
  val_episodes: 50
  test_episodes: 200
  info_metrics: {score: max}
