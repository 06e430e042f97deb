# rl-lightning run 9562c01f28dc497983e4b0644dc97d1d
seed_everything: 0
name: null
experiment: rl-lightning
tags: null
monitor: null
monitor_mode: null
checkpoint_every: null
checkpoint_minutes: 10.0
video: false
trainer:
  accelerator: cpu
  callbacks:
  - class_path: lightning.pytorch.callbacks.early_stopping.EarlyStopping
    init_args:
      monitor: val/return
      patience: 100
resources: null
model:
  class_path: rl_lightning.DQN
  init_args:
    lr: 0.0001
    lr_schedule: constant
    lr_warmup_steps: 0
    gamma: 0.99
    max_grad_norm: 10.0
    compile: auto
    batch_size: 8
    replay_ratio: 0.25
    round_steps: 4
    warmup_steps: 16
    hidden_sizes:
    - 4
    encoder: auto
    channels: null
    image_features: null
    activation: relu
    n_step: 1
    target_update_every: 10000
    epsilon_start: 1.0
    epsilon_end: 0.05
    epsilon_fraction: 0.1
    double: false
    dueling: false
data:
  env: CartPole-v1
  total_steps: 64
  num_envs: null
  num_env_workers: 0
  env_timeout: 300.0
  env_kwargs: null
  wrappers:
  - gymnasium.wrappers.RecordEpisodeStatistics
  native_vector: false
  multi_agent: null
  team_reward: sum
  use_global_state: true
  atari: false
  action_repeat: 1
  frame_stack: null
  image_size: null
  drop_observations: null
  normalize_observations: false
  normalize_rewards: false
  clip_rewards: null
  buffer:
    class_path: rl_lightning.ReplayBuffer
    init_args:
      capacity: 50
      storage_unit: timesteps
      seed: 0
      directory: null
      device: null
  replay_on_resume: true
  demonstrations: null
  offline_steps: 0
  demo_ratio: null
  demo_prefill: false
  demo_episodes: null
  demo_columns: null
  demo_val_fraction: null
  demo_test_fraction: 0.0
  demo_shift: 0
  demo_jitter: 0.0
  demo_cache_gb: 2.0
  num_workers: null
  eval_env: null
  eval_env_kwargs: null
  eval_wrappers: null
  num_eval_envs: null
  eval_deterministic: true
  eval_max_steps: 30000
  val_every: 32
  val_episodes: 1
  test_episodes: 2
  info_metrics: null
  seed: null
