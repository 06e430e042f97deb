# Diffusion Policy at the paper's size on PushT's keypoints. Needs a GPU, and --data.demonstrations. Never run to its end.
monitor: val/score
model:
  class_path: DiffusionPolicy
data:
  env: pusht
  env_kwargs: {stop_on_success: true}
  demo_episodes: 90
  total_steps: 2e5
  num_eval_envs: 50
  val_episodes: 50
  test_episodes: 200
  info_metrics: {score: max}
