# diffusion/pusht with flow matching, in four steps. Needs the pusht extra, and --data.demonstrations.
monitor: val/score
model:
  class_path: DiffusionPolicy
  init_args:
    lr: 2e-3
    lr_warmup_steps: 200
    batch_size: 64
    max_padding: 15
    hidden_sizes: [32, 64, 128]
    level_size: 32
    activation: silu
    objective: flow
    sampling_steps: 4
    scaling: standard
    action_origin: agent_pos
    relative_observations: [environment_state]
    frame_differences: true
data:
  env: pusht
  env_kwargs: {stop_on_success: true}
  total_steps: 8000
  num_eval_envs: 50
  val_every: 0
  val_episodes: 50
  test_episodes: 200
  info_metrics: {score: max}
