# Behaviour cloning, tested on Pendulum-v1. Needs --data.demonstrations.
model: BC
data:
  eval_env: Pendulum-v1
  total_steps: 5000
  num_eval_envs: 10
  val_every: 0
