# IQL on logs of Pendulum-v1. Needs --data.demonstrations. To go on online, add --data.env and --data.offline_steps.
model:
  class_path: IQL
  init_args:
    lr: 1e-3
    gamma: 0.95
    hidden_sizes: [64, 64]
    tau: 0.02
data:
  eval_env: Pendulum-v1
  total_steps: 12000
  num_eval_envs: 10
  val_every: 0
