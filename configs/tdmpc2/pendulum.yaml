# A small TD-MPC2 on Pendulum.
model:
  class_path: TDMPC2
  init_args:
    lr: 1e-3
    gamma: 0.975
    batch_size: 128
    replay_ratio: 0.5
    round_steps: 4
    warmup_steps: 1000
    latent_size: 32
    hidden_sizes: [96, 96]
    encoder_size: 96
    num_critics: 2
    predict_termination: false
    iterations: 3
    num_samples: 64
    num_policy_samples: 8
    num_elites: 8
data:
  env: Pendulum-v1
  num_envs: 4
  total_steps: 1e4
  num_eval_envs: 10
  val_every: 2000
