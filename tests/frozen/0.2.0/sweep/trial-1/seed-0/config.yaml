# rl-lightning run f1f657781c1d46a4821f6e55e56ead77
seed_everything: 0
name: sweep-1-seed0
experiment: rl-lightning
tags: null
monitor: null
monitor_mode: null
checkpoint_every: null
checkpoint_minutes: 10.0
video: false
trainer:
  accelerator: cpu
  logger: false
  callbacks:
  - class_path: lightning.pytorch.callbacks.early_stopping.EarlyStopping
    init_args:
      monitor: val/return
      patience: 100
model:
  class_path: rl_lightning.DQN
  init_args:
    lr: 0.01
    lr_schedule: constant
    lr_warmup_steps: 0
    weight_decay: 0.0
    gamma: 0.99
    max_grad_norm: 10.0
    compile: auto
    pretrained: null
    pretrained_lr_scale: null
    text_encoder: null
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
    orthogonal_init: false
    target_update_every: null
    tau: 1.0
    epsilon_start: 1.0
    epsilon_end: 0.05
    epsilon_fraction: 0.1
    double: false
    dueling: false
    num_quantiles: null
data:
  env: CartPole-v1
  total_steps: 8000
  num_envs: null
  num_env_workers: 0
  env_timeout: 300.0
  env_kwargs: null
  wrappers:
  - gymnasium.wrappers.RecordEpisodeStatistics
  native_vector: false
  multi_agent: null
  team_reward: null
  game: null
  use_global_state: true
  atari: false
  action_repeat: 1
  frame_stack: null
  image_size: null
  drop_observations: null
  relative: null
  normalize_observations: auto
  normalize_rewards: auto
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
  demo_test_fraction: null
  demo_shift: 0
  demo_jitter: 0.0
  demo_cache_gb: 2.0
  num_workers: null
  eval_env: null
  eval_env_kwargs: null
  eval_wrappers: null
  num_eval_envs: null
  eval_deterministic: null
  eval_max_steps: 30000
  val_every: null
  val_episodes: 1
  test_episodes: 2
  info_metrics: null
  seed: null
